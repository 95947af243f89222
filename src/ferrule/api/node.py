"""What a host other than the first serves: health checks, and nothing else."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ferrule.core.settings import Settings
from ferrule.frontend.node import keep_ranks


class _Health(BaseHTTPRequestHandler):
    timeout = 10

    def do_GET(self) -> None:
        self.send_response(200 if self.path in ("/health", "/health_generate") else 404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def serve_node(settings: Settings, listener: socket.socket) -> None:
    server = ThreadingHTTPServer(listener.getsockname()[:2], _Health, bind_and_activate=False)
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=[60], daemon=True).start()
    keep_ranks(settings)
