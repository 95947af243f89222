"""What a host other than the first serves: health checks, and nothing else."""

import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ferrule.api.sites import Sites
from ferrule.config.settings import Settings
from ferrule.engine.node import keep_ranks


class _Health(BaseHTTPRequestHandler):
    timeout = 10

    def __init__(self, sites: Sites, prefix: str, *connection: Any) -> None:
        self._sites = sites
        self._paths = [p + path for p in ("", prefix) for path in ("/health", "/health_generate")]
        super().__init__(*connection)

    def do_GET(self) -> None:
        refusal = self._sites.refusal({k.lower(): v for k, v in self.headers.items()})
        body = (refusal or "").encode()
        known = self.path.partition("?")[0] in self._paths
        self.send_response(403 if refusal else 200 if known else 404)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def serve_node(settings: Settings, listener: socket.socket) -> None:
    address = listener.getsockname()[:2]
    handler = partial(_Health, Sites(settings, address[0]), settings.fastapi_root_path)
    server = ThreadingHTTPServer(address, handler, bind_and_activate=False)
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=[60], daemon=True).start()
    keep_ranks(settings)
