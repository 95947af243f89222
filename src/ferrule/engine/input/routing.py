"""The fields that a router adds to a request's body."""

from typing import Annotated, Any, Protocol

from msgspec import Meta

from ferrule.config.settings import Settings
from ferrule.engine.disagg.hosts import NO_TRANSFER, is_allowed
from ferrule.engine.input.sampling_options import Count, Name
from ferrule.engine.sequence import Bootstrap
from ferrule.utils.errors import BadRequest

_Port = Annotated[int, Meta(ge=1, le=65535)]
# A list has one entry for each prompt, or for each choice.
Hosts = Name | list[Name] | None
Ports = _Port | list[_Port | None] | None
RoomIds = Count | list[Count] | None


class Routed(Protocol):
    routed_dp_rank: int | None
    data_parallel_rank: int | None
    bootstrap_host: Hosts
    bootstrap_port: Ports
    bootstrap_room: RoomIds


def dp_rank_of(body: Routed, count: int) -> int | None:
    for field in ("routed_dp_rank", "data_parallel_rank"):
        dp_rank: int | None = getattr(body, field)
        if dp_rank is not None:
            if dp_rank >= count:
                message = f"{dp_rank} is no DP rank of this server. Use 0 to {count - 1}."
                raise BadRequest(message, field)
            return dp_rank
    return None


def bootstrap_of(body: Routed, prompt: int, settings: Settings) -> Bootstrap | None:
    def entry(field: str) -> Any:
        value = getattr(body, field)
        if isinstance(value, list) and len(value) <= prompt and value:
            raise BadRequest("Give one value for each prompt.", field)
        return (value[prompt] if value else None) if isinstance(value, list) else value

    host, port, room = map(entry, ("bootstrap_host", "bootstrap_port", "bootstrap_room"))
    if not host or host == NO_TRANSFER:
        return None
    if settings.disaggregation_mode == "null":
        raise BadRequest("This server has no --disaggregation-mode.", "bootstrap_host")
    if room is None:
        raise BadRequest("This field is required with bootstrap_host.", "bootstrap_room")
    allowed = is_allowed(host, settings.disaggregation_allowed_hosts)
    if settings.disaggregation_mode == "decode" and not allowed:
        message = f"{host!r:.80} is neither loopback nor among --disaggregation-allowed-hosts."
        raise BadRequest(message, "bootstrap_host")
    return Bootstrap(host, port or settings.disaggregation_bootstrap_port, room)
