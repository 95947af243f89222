"""The tenants of a server: who has which key."""

from ferrule.config.flags import dashed, quoted
from ferrule.config.settings import SECRETS, Settings
from ferrule.utils.errors import StartError

DEFAULT_TENANT = "default"  # whoever has --api-key, beside --tenant-keys


def keys_by_tenant(settings: Settings) -> dict[str, str]:
    """Empty without --tenant-keys: all clients are then the one tenant whose name is ""."""
    named = dict(entry.split("=", 1) for entry in settings.tenant_keys)
    return {DEFAULT_TENANT: settings.api_key} | named if named and settings.api_key else named


def check_tenants(settings: Settings) -> None:
    """A tenant's key may open nothing else."""
    if not settings.tenant_keys:
        return
    if settings.api_key and any(e.startswith(f"{DEFAULT_TENANT}=") for e in settings.tenant_keys):
        raise StartError(
            f"--api-key is the key of the tenant {DEFAULT_TENANT!r}, "
            "which --tenant-keys names too; remove one."
        )
    others = (flag.name for flag in SECRETS if flag.name not in ("api_key", "tenant_keys"))
    owners = {getattr(settings, name): dashed(name) for name in others}
    for name, key in keys_by_tenant(settings).items():
        tenant = f"tenant {quoted(name)}"
        if key in owners:
            raise StartError(f"The {tenant} has the same key as {owners[key]}; give each its own.")
        owners[key] = f"the {tenant}"
