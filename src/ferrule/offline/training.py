"""The Engine's methods for trainers. docs/rl.md describes them beside the routes."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ferrule.engine.input.json_body import convert_body
from ferrule.engine.service import Service
from ferrule.engine.update_groups import DEFAULT_GROUP, BucketOptions, GroupOptions
from ferrule.engine.weights import PauseMode
from ferrule.offline.service_thread import ServiceThread
from ferrule.utils.errors import StartError

if TYPE_CHECKING:
    from ferrule.weights.stored import Stored

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
DONE = True, "Done."


class TrainerMethods:
    """A refused update raises BadRequest, so that no trainer goes on with old weights unawares.

    The cache is flushed whatever `flush_cache` says.
    """

    _service: Service
    _thread: ServiceThread

    def update_weights_from_disk(
        self,
        model_path: object,
        load_format: str | None = None,
        *,
        weight_version: object = None,
        abort_all_requests: bool = False,
        flush_cache: bool = True,
    ) -> tuple[bool, str, int]:
        """The last value is the number of requests that waited for it."""
        arguments = str(model_path), load_format, _name(weight_version), abort_all_requests
        return *DONE, self._thread.wait(self._service.weights.update_from_disk(*arguments))

    def update_weights_from_tensor(
        self,
        named_tensors: NamedTensors,
        *,
        weight_version: object = None,
        abort_all_requests: bool = False,
        flush_cache: bool = True,
    ) -> tuple[bool, str]:
        """Torch tensors or NumPy arrays, by the checkpoint's names. They are copied."""
        pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
        arguments = partial(_as_stored, list(pairs)), _name(weight_version), abort_all_requests
        self._thread.wait(self._service.weights.update_from_tensors(*arguments))
        return DONE

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int | str,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> tuple[bool, str]:
        values = master_address, master_port, rank_offset, world_size, group_name, backend
        body = dict(zip(GroupOptions.__struct_fields__, values, strict=True))
        self._thread.wait(self._service.update_groups.join(convert_body(body, GroupOptions)))
        return DONE

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> tuple[bool, str]:
        async def destroy() -> None:
            self._service.update_groups.destroy(group_name)

        self._thread.wait(destroy())
        return DONE

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[object],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        *,
        weight_version: object = None,
        abort_all_requests: bool = False,
        flush_cache: bool = True,
    ) -> tuple[bool, str]:
        values = list(names), list(map(str, dtypes)), list(map(list, shapes)), group_name
        body = dict(zip(BucketOptions.__struct_fields__, values, strict=True))
        arguments = convert_body(body, BucketOptions), _name(weight_version), abort_all_requests
        self._thread.wait(self._service.update_groups.update(*arguments))
        return DONE

    def begin_weight_update(self) -> tuple[bool, str]:
        """The buckets until `end_weight_update` apply together, or not at all."""
        self._thread.wait(self._service.weights.begin())
        return DONE

    def end_weight_update(self) -> tuple[bool, str]:
        self._thread.wait(self._service.weights.end())
        return DONE

    def update_weight_version(self, new_version: object, abort_all_requests: bool = True) -> None:
        self._thread.wait(self._service.weights.set_version(str(new_version), abort_all_requests))

    def pause_generation(self, mode: PauseMode = "abort") -> None:
        async def pause() -> None:
            self._service.weights.pause(mode)

        self._thread.wait(pause())

    def continue_generation(self) -> None:
        self._thread.wait(self._service.weights.continue_())

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._thread.wait(self._service.weights.release(tags))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._thread.wait(self._service.weights.resume(tags))


def _name(version: object) -> str | None:
    return None if version is None else str(version)


def _as_stored(pairs: list[Any]) -> dict[str, "Stored"]:
    from ferrule.weights.pushed import as_stored  # The front end starts without NumPy.

    if not all(isinstance(p, tuple | list) and len(p) == 2 and type(p[0]) is str for p in pairs):
        raise StartError("Give a dict of tensors by name, or (name, tensor) pairs.")
    if len(tensors := {name: as_stored(name, tensor) for name, tensor in pairs}) < len(pairs):
        raise StartError("Give each name once.")
    return tensors
