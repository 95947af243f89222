"""`ferrule route`, up to the router's command line."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ferrule.cli.route import router_arguments
from ferrule.utils.errors import StartError


class Keyed(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/moved/"):
            self.send_response(302)
            self.send_header("Location", self.path.removeprefix("/moved"))
            self.end_headers()
            return
        self.send_response(200 if self.headers["Authorization"] == "Bearer sesame" else 401)
        self.end_headers()
        self.wfile.write(b'{"disaggregation_mode": "null", "disaggregation_bootstrap_port": 1}')

    def log_message(self, *arguments):
        pass


@pytest.fixture
def address():
    with HTTPServer(("127.0.0.1", 0), Keyed) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_address_may_lack_its_scheme_and_end_in_a_slash(address):
    arguments = router_arguments([f"{address}/", "--api-key", "sesame"])

    assert arguments[:2] == ["--worker-urls", f"http://{address}"]


def test_no_redirect_is_followed(address):
    with pytest.raises(StartError, match="HTTP 302"):
        router_arguments([f"{address}/moved", "--api-key", "sesame"])


def test_an_empty_key_stops_the_router(address):
    with pytest.raises(StartError, match="--admin-api-key takes a key, but is empty"):
        router_arguments([address, "--api-key=sesame", "--admin-api-key="])


def test_a_server_that_wants_its_key_is_not_taken_for_one_that_is_down(address, refusal):
    assert refusal(f"route {address}").endswith("give its --api-key.")
