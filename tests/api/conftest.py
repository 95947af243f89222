"""Servers that the HTTP tests share."""

import pytest

from tests.support.server import Server


@pytest.fixture(scope="session")
def server(tiny_llama):
    flags = ("--served-model-name", "acme/tiny", "--context-length", 256, "--cpu-threads", 1)
    with Server(tiny_llama, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def slow_server(tiny_llama):
    """Its requests can run for as long as a test needs: two at once, and two more may wait."""
    flags = ("--max-running-requests", 2, "--max-queued-requests", 2, "--cpu-threads", 1)
    positions = '{"max_position_embeddings": 131072}'
    with Server(tiny_llama, "--json-model-override-args", positions, *flags) as server:
        yield server
