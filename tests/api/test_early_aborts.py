"""An abort or a hang-up reaches a request that is still being read, parsed or checked."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ferrule.engine.pending import PendingCall
from tests.support.server import is_gone, wait_until

SLOW = {"regex": "[pq]?" * 13_000, "max_new_tokens": 200}


def trials(server):
    """Stopped as they are found, so that none ends by itself."""
    found = []
    for child in psutil.Process(server.process.pid).children():
        try:
            if child.cmdline()[-1].endswith("trial.py"):
                child.suspend()
                found.append(child)
        except (psutil.NoSuchProcess, IndexError):
            continue
    return found


def test_a_hang_up_ends_its_grammars_trial(server):
    body = json.dumps({"text": "Hi", "sampling_params": SLOW})
    head = f"POST /generate HTTP/1.1\r\nHost: {server.host}\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((server.host, server.port)) as client:
        client.sendall((head + body).encode())
        (trial,) = wait_until(lambda: trials(server))
    wait_until(lambda: is_gone(trial), 30)


@pytest.mark.parametrize("stream", [False, True])
def test_an_abort_during_the_check_ends_that_request_and_no_other(server, stream):
    params = [SLOW, {"regex": "yes|no"}]
    body = {"text": ["Hi", "Ho"], "rid": ["slow", "quick"], "sampling_params": params}
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(server.post, "/generate", stream=stream, **body)
        (trial,) = wait_until(lambda: trials(server))
        assert server.http.post("/abort_request", json={"rid": "slow"}).status_code == 200
        last = {one["meta_info"]["id"]: one for one in reply.result()}
    assert last["slow"]["meta_info"]["finish_reason"]["type"] == "abort"
    assert last["slow"]["output_ids"] == []
    assert last["quick"]["text"] in ("yes", "no")
    wait_until(lambda: is_gone(trial), 30)
    server.wait_until_idle()


@pytest.mark.parametrize("parsed", [False, True])
@pytest.mark.parametrize(
    ("request_id", "tenant", "aborted"),
    [("x", "a", "x"), ("x", None, "x"), (None, "a", "xy"), ("z", "a", ""), ("x", "b", "")],
)
def test_an_abort_counts_for_its_tenants_ids_before_and_after_they_are_known(
    parsed, request_id, tenant, aborted
):
    pending = set()
    with PendingCall([pending], "a") as call:
        assert pending == {call}
        steps = [lambda: call.abort(request_id, tenant), lambda: call.identify({"x", "y"})]
        for step in reversed(steps) if parsed else steps:
            step()
    assert (call.aborted, pending) == (set(aborted), set())
