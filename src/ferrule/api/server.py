"""Starts a server. The order makes it quick: the port, the worker, and then our own imports."""

import signal
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ferrule.config import logs
from ferrule.config.settings import Settings
from ferrule.utils.errors import StartError
from ferrule.utils.listening import listen
from ferrule.utils.system import raise_open_file_limit

if TYPE_CHECKING:
    import ssl


def serve(*models: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C. The port has the first model's settings."""
    settings = models[0]
    logs.configure(settings)
    raise_open_file_limit()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # there is nothing to drain yet
    tls = load_certificate(settings)
    with listen(settings.host, settings.port, "--host", "--port") as listener, ExitStack() as stack:
        if settings.node_rank:
            from ferrule.api.node import serve_node

            return serve_node(settings, listener)
        from ferrule.engine.service import Service

        services = []
        for model in models:
            services.append(Service(model))
            stack.callback(services[-1].shutdown)
        from ferrule.api.lifecycle import run

        return run(services, listener, tls)


def load_certificate(
    settings: Settings, cert_flag: str = "--ssl-certfile", key_flag: str = "--ssl-keyfile"
) -> "ssl.SSLContext | None":
    certfile, keyfile = settings.ssl_certfile, settings.ssl_keyfile
    if not certfile:
        return None
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With no password given, OpenSSL would wait for one on the terminal.
        context.load_cert_chain(certfile, keyfile, password="")
    except OSError as error:
        key = f" and {key_flag} {keyfile}" if keyfile else ""
        reason = error.strerror
        if isinstance(error, ssl.SSLError):
            reason = "expected a PEM certificate and its own key, without a password"
        raise StartError(f"Cannot use {cert_flag} {certfile}{key}: {reason}.") from None
    return context
