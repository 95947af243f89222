"""How ranks on other hosts find rank 0, and what they must have in common with it to be let in."""

import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec

from ferrule.config.flags import dashed
from ferrule.config.peer_keys import rank_key
from ferrule.config.settings import FLAGS, Settings
from ferrule.distributed.messages import Hello, ToFollower, ToLeader
from ferrule.protocol.messages import Failed
from ferrule.runner.model import Model
from ferrule.utils.channel import Channel, Refused, disagreement
from ferrule.utils.errors import StartError

logger = logging.getLogger("ferrule")

PURPOSE = "ferrule ranks"
GREETING_S = 5.0
# Flags that may differ between hosts, beside those of these topics and all paths and secrets.
OWN_TOPICS = ("Requests", "HTTP", "Logs", "Sharing memory")
OWN_FLAGS = (
    *("node_rank", "dist_init_addr", "dist_timeout", "base_gpu_id", "cpu_threads", "revision"),
    *("served_model_name", "random_seed", "watchdog_timeout"),
)


def need_cluster(*packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        advice = "run pip install '.[cluster]' in Ferrule's checkout"
        raise StartError(f"Ranks on several hosts need {missing[0]}: {advice}.")


def identity(model: Model) -> dict[str, str]:
    flags = (f for f in FLAGS.values() if f.fate == "used" and f.form not in ("path", "secret"))
    common = (f.name for f in flags if f.topic not in OWN_TOPICS and f.name not in OWN_FLAGS)
    return {dashed(name): str(getattr(model.settings, name)) for name in common} | model.identity()


def admit(
    listener: socket.socket, model: Model, ranks: range, beat: Callable[[], None]
) -> dict[int, tuple[Channel, Hello]]:
    """Waits for these ranks. Whoever else calls is turned away, and the wait goes on.

    `beat` is called several times a second, and may end the wait with a StartError.
    """
    ours, settings, refusal = identity(model), model.settings, ""
    deadline_s = time.monotonic() + settings.dist_timeout
    joined: dict[int, tuple[Channel, Hello]] = {}
    listener.settimeout(0.25)
    while missing := [rank for rank in ranks if rank not in joined]:
        beat()
        if time.monotonic() > deadline_s:
            raise StartError(
                f"Ranks {missing} did not join within --dist-timeout ({settings.dist_timeout:g} s)."
                + refusal
            )
        try:
            connection, (host, *_) = listener.accept()
        except TimeoutError:
            continue
        try:
            channel, hello = _greet(connection, settings, ours, ranks)
            joined[hello.rank] = channel, hello  # in place of any that has since died
        except OSError as error:
            logger.warning("%s", (refusal := f" {host} was turned away: {error}.").strip())
            connection.close()
    return joined


def call_leader(address: tuple[str, int], settings: Settings) -> Channel:
    """Tries until --dist-timeout, since host 0 may still be starting, or starting again."""
    deadline_s = time.monotonic() + settings.dist_timeout
    while time.monotonic() < deadline_s:
        with suppress(OSError):
            channel = Channel(socket.create_connection(address, GREETING_S), ToFollower)
            channel.socket.settimeout(None)
            try:
                channel.authenticate(rank_key(settings), PURPOSE, listening=False)
            except Refused:
                raise StartError(
                    "Host 0 has another --dist-key; give every host the same one, "
                    "or else the same --api-key."
                ) from None
            return channel
        time.sleep(0.2)
    raise StartError(
        f"Host 0 did not answer on {address[0]}:{address[1]} within --dist-timeout "
        f"({settings.dist_timeout:g} s)."
    )


def _greet(
    connection: socket.socket, settings: Settings, ours: dict[str, str], ranks: range
) -> tuple[Channel, Hello]:
    connection.settimeout(GREETING_S)
    greeting = Channel(connection, Hello, most_bytes=2**16)
    greeting.authenticate(rank_key(settings), PURPOSE, listening=True)
    hello = greeting.receive()
    fault = disagreement(ours, hello.identity)
    if fault or hello.rank not in ranks:
        fault = fault or f"no rank {hello.rank} is awaited"
        greeting.send(Failed(f"Host 0 turned this host away; seen from host 0, {fault}."))
        raise Refused(fault)
    connection.settimeout(None)
    return Channel(connection, ToLeader), hello
