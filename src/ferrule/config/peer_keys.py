"""The keys of the ports on which servers and hosts call each other.

Whoever passes there sees every prompt or supplies KV, and all clients know --api-key. So that key
stands in only on the loopback, and a port that other machines reach needs a key of its own.
So does any such port of a server with tenants, where a tenant could pass for another.
"""

from ferrule.config.settings import Settings
from ferrule.utils.errors import StartError
from ferrule.utils.listening import is_loopback


def transfer_key(settings: Settings) -> str | None:
    return settings.disaggregation_key or settings.api_key


def rank_key(settings: Settings) -> str | None:
    return settings.dist_key or settings.api_key


def check_transfer_port(settings: Settings) -> None:
    listens = settings.disaggregation_mode == "prefill" and not settings.node_rank
    if listens and settings.tenant_keys and not settings.disaggregation_key:
        raise StartError(
            "With --tenant-keys, the transfer port needs a key that no tenant has; "
            "give both sides a --disaggregation-key."
        )
    if listens and not (settings.disaggregation_key or is_loopback(settings.host)):
        raise StartError(
            f"With --host {settings.host}, other machines could reach the transfer port; "
            "give both sides a --disaggregation-key."
        )


def check_rank_port(settings: Settings, host: str) -> None:
    if settings.tenant_keys and not settings.dist_key:
        raise StartError(
            "With --tenant-keys, the ranks' port needs a key that no tenant has; "
            "give every host the same --dist-key."
        )
    if not (settings.dist_key or is_loopback(host)):
        raise StartError(
            f"With --dist-init-addr {settings.dist_init_addr}, any machine with this model could "
            "join and see the prompts; give every host the same --dist-key."
        )
