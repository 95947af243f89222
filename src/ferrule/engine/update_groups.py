"""The torch.distributed groups over which trainers broadcast weights."""

import asyncio
import json
import math
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct

from ferrule.config.flags import quoted
from ferrule.config.settings import Settings
from ferrule.engine.limits import MAX_NAME_CHARACTERS
from ferrule.engine.weights import WeightControls
from ferrule.protocol.plan import Plan
from ferrule.utils.errors import BadRequest

if TYPE_CHECKING:
    from ferrule.weights.stored import Stored

TIMEOUT_S = 600.0  # for the other members to join, and for each tensor; as in torch's NCCL
DEFAULT_GROUP = "weight_update_group"
COMMAND = [sys.executable, "-P", "-m", "ferrule.distributed.receiver"]

Size = Annotated[int, Meta(ge=0, le=2**40)]
Label = Annotated[str, Meta(max_length=MAX_NAME_CHARACTERS)]


class GroupOptions(Struct, kw_only=True):
    master_address: Annotated[str, Meta(pattern=r"\A[\w.:\[\]-]{1,255}\Z")]
    master_port: int | Label
    rank_offset: Size
    world_size: Annotated[int, Meta(ge=2, le=2**20)]
    group_name: Label = DEFAULT_GROUP
    backend: Literal["nccl", "gloo"] = "nccl"


class BucketOptions(Struct, kw_only=True):
    names: list[Label]
    dtypes: list[Label]
    shapes: list[Annotated[list[Size], Meta(max_length=32)]]
    group_name: Label = DEFAULT_GROUP


class _Members:
    """A process for each of the server's ranks, since that is how trainers count."""

    def __init__(self, count: int) -> None:
        self.turn = asyncio.Lock()
        self._threads = ThreadPoolExecutor(count, "receiver")
        pipe = subprocess.PIPE
        self._processes = [
            subprocess.Popen(COMMAND, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
            for _ in range(count)
        ]

    async def ask(self, commands: Sequence[dict[str, Any]]) -> None:
        """Raises BadRequest, after which the group is of no use."""
        loop, pairs = asyncio.get_running_loop(), zip(self._processes, commands, strict=True)
        answers = [loop.run_in_executor(self._threads, _ask, *pair) for pair in pairs]
        for answer in asyncio.as_completed(answers):
            if (reason := await answer) is not None:
                raise BadRequest(f"The group has failed, and is destroyed: {reason}.")

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            with suppress(OSError), process:
                pass


class UpdateGroups:
    def __init__(
        self, settings: Settings, weights: WeightControls, plan: Callable[[], Plan]
    ) -> None:
        self._settings, self._weights, self._plan = settings, weights, plan
        self._groups: dict[str, _Members] = {}

    async def join(self, options: GroupOptions) -> None:
        """Returns once every member has joined. Raises BadRequest."""
        name, first, port = options.group_name, options.rank_offset, str(options.master_port)
        mesh, host = self._plan().mesh, options.master_address.strip("[]")
        count = mesh.ranks
        if not find_spec("torch"):
            raise BadRequest("A broadcast needs torch: run pip install torch.")
        if not (port.isascii() and port.isdigit() and 0 < int(port) < 2**16):
            raise BadRequest(f"{quoted(port)} is not a port.", "master_port")
        if not 0 < first <= options.world_size - count:
            message = f"The trainer is rank 0, and this server takes {count} from {first} on."
            raise BadRequest(f"{message} Those must be below world_size.", "rank_offset")
        if name in self._groups:
            raise BadRequest(f"The group {quoted(name)} exists; destroy it first.", "group_name")
        url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        group = {"url": url, "size": options.world_size, "name": name, "backend": options.backend}
        commands = [
            group
            | {"rank": first + n, "gpu": self._settings.base_gpu_id + n, "timeout_s": TIMEOUT_S}
            for n in range(count)
        ]
        self._groups[name] = members = _Members(count)
        async with members.turn:
            await self._ask(name, members, commands)

    def destroy(self, name: str) -> None:
        self._find(name).close()
        del self._groups[name]

    async def update(self, bucket: BucketOptions, version: str | None, abort: bool) -> None:
        """Wrong names and shapes are refused after the broadcast, or the trainer would hang."""
        async with self._weights.bucket_file() as (path, most_bytes):
            members, tensors = self._find(bucket.group_name), _tensors(bucket, most_bytes)
            async with members.turn:
                if members is not self._groups.get(bucket.group_name):
                    raise BadRequest("The group was destroyed meanwhile.", "group_name")
                paths = [str(path), *[None] * (self._plan().mesh.ranks - 1)]
                commands = [{"tensors": tensors, "path": path} for path in paths]
                await self._ask(bucket.group_name, members, commands)
                await self._weights.update_from_tensors(partial(read_bucket, path), version, abort)

    def close(self) -> None:
        for name in list(self._groups):
            self.destroy(name)

    def _find(self, name: str) -> _Members:
        if name not in self._groups:
            raise BadRequest(f"There is no group {quoted(name)}; initialize it.", "group_name")
        return self._groups[name]

    async def _ask(self, name: str, members: _Members, commands: list[dict[str, Any]]) -> None:
        try:
            await members.ask(commands)
        except BaseException:  # Its members no longer agree on which tensor comes next.
            if self._groups.get(name) is members:
                self.destroy(name)
            raise


def read_bucket(path: Path) -> Mapping[str, "Stored"]:
    from ferrule.weights.tensors import list_file  # The front end starts without NumPy.

    return list_file(path)


def _ask(process: subprocess.Popen[str], command: dict[str, Any]) -> str | None:
    assert process.stdin
    assert process.stdout
    try:
        print(json.dumps(command), file=process.stdin, flush=True)
        reason: str | None = json.loads(process.stdout.readline())
    except (OSError, ValueError):
        return "its process has ended, as it does if a tensor is not of the stated size"
    return reason


def _tensors(bucket: BucketOptions, most_bytes: int) -> list[tuple[str, str, list[int]]]:
    from ferrule.weights.stored import TYPES

    names, dtypes = bucket.names, [dtype.removeprefix("torch.") for dtype in bucket.dtypes]
    if not len(set(names)) == len(names) == len(dtypes) == len(bucket.shapes):
        raise BadRequest("Give each name once, with one dtype and one shape.", "names")
    if unknown := set(dtypes) - TYPES.keys():
        raise BadRequest(f"{quoted(min(unknown))} is not a type of weights.", "dtypes")
    tensors = list(zip(names, dtypes, bucket.shapes, strict=True))
    if sum(TYPES[dtype].itemsize * math.prod(shape) for _, dtype, shape in tensors) > most_bytes:
        raise BadRequest("These tensors are larger than the whole model.", "shapes")
    return tensors
