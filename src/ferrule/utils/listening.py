"""Opens a port, or says why not."""

import ipaddress
import os
import socket

from ferrule.utils.errors import StartError

BACKLOG = 65535  # connections not yet accepted; the system lowers this to its own limit


def is_loopback(host: str) -> bool:
    """No name is looked up to decide."""
    host = host.strip("[]").lower()
    try:
        return "%" not in host and ipaddress.ip_address(host).is_loopback  # A zone may be any text.
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int, host_flag: str, port_flag: str) -> socket.socket:
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (socket.gaierror, UnicodeError):
        raise StartError(f"{host_flag} {host!r:.80} is not an address or a known name.") from None
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        flags = " or ".join(dict.fromkeys([port_flag, host_flag]))
        raise StartError(
            f"Cannot listen on {host}:{port} ({reason}); choose another {flags}."
        ) from None
