"""Which hosts a client may send a decode server to."""

import ipaddress
from contextlib import suppress

from ferrule.utils.listening import is_loopback

NO_TRANSFER = "2.2.2.2"  # SGLang's health checks name this host, which is never called


def is_allowed(host: str, allowed: tuple[str, ...]) -> bool:
    """Loopback, or a listed name, address or network. No name is looked up to decide."""
    host = host.strip("[]").lower()
    if is_loopback(host) or host in (entry.strip("[]").lower() for entry in allowed):
        return True
    if "%" in host:  # A zone may be any text.
        return False
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    for entry in allowed:
        with suppress(ValueError):
            if address in ipaddress.ip_network(entry, strict=False):
                return True
    return False
