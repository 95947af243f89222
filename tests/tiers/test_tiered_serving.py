"""A server's prefixes come back from host memory and from files, with the same bits."""

import os
import random

import pytest

from ferrule import Engine
from tests.support.crowd import outputs, seeded
from tests.support.server import EXECUTOR, Server, wait_until
from tests.support.tiers import in_folder, keep_only_files, sources, wait_until_saved
from tests.support.updates import push, tensors_of

POOL = "--max-total-tokens", 256, "--cpu-threads", 1


def body(seed, **fields):
    return seeded(random.Random(seed).choices(range(5, 999), k=200), 1, **fields)


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("storage")


@pytest.fixture(scope="module")
def shared_server(tiny_llama, storage):
    with Server(tiny_llama, *POOL, *in_folder(storage), "--hicache-ratio", 4) as server:
        yield server


@pytest.fixture
def server(shared_server):
    keep_only_files(shared_server)
    shared_server.http.post("/hicache/storage-backend/clear").raise_for_status()
    return shared_server


def ask(server, seed, **fields):
    reply = server.post("/generate", **body(seed, **fields))
    wait_until_saved(server)
    return reply


def test_each_tier_gives_the_same_bits_also_to_a_new_worker(server):
    replies = [ask(server, 1), ask(server, 1)]
    ask(server, 2)
    replies.append(ask(server, 1))
    server.worker.kill()
    replies.append(ask(server, 1))

    assert list(map(sources, replies)) == [(0, 0, 0), (192, 0, 0), (48, 144, 0), (0, 0, 192)]
    assert outputs(replies) == outputs(replies[:1]) * 4
    assert replies[-1]["meta_info"]["cached_tokens_details"]["storage_backend"] == "file"
    for source, tokens in {"host": 144, "storage_file": 192}.items():
        assert server.metric("cached_tokens_total", cache_source=source) >= tokens
    assert server.metric("hicache_host_total_tokens") == 1024
    assert server.metric("hicache_host_used_tokens") == 192


def test_a_damaged_file_is_a_miss_and_is_then_mended(server, storage):
    first, faults = ask(server, 3), server.metric("hicache_file_faults_total")
    keep_only_files(server)
    os.truncate(min(storage.glob("*/v1-*")), 100)

    damaged = ask(server, 3)
    keep_only_files(server)
    mended = ask(server, 3)

    assert damaged["meta_info"]["cached_tokens"] < 192 == sources(mended)[2]
    assert outputs([damaged, mended]) == outputs([first]) * 2
    assert server.metric("hicache_file_faults_total") == faults + 1


def test_a_salt_and_the_clearing_route_leave_nothing_to_find(server, storage):
    ask(server, 4)
    keep_only_files(server)
    assert sources(ask(server, 4, cache_salt="other")) == (0, 0, 0)

    keep_only_files(server)
    server.http.post("/hicache/storage-backend/clear").raise_for_status()

    assert list(storage.glob("*/v1-*")) == []
    assert sources(ask(server, 4)) == (0, 0, 0)


def test_a_folder_that_cannot_be_used_costs_one_line_in_the_log(server, storage):
    first, (folder,) = ask(server, 5), storage.iterdir()
    keep_only_files(server)
    folder.chmod(0o755)
    try:
        again = ask(server, 5)
        refusal = server.http.post("/hicache/storage-backend/clear")
    finally:
        folder.chmod(0o700)

    assert (sources(again), outputs([again])) == ((0, 0, 0), outputs([first]))
    assert refusal.status_code == 503
    assert wait_until(lambda: server.log.count("mode 700. Prompts are computed")) == 1


def test_files_follow_the_weights_by_their_content(server, tiny_llama):
    first = ask(server, 7)
    name, tensor = next((n, t) for n, t in tensors_of(tiny_llama).items() if "k_proj" in n)
    try:
        push(server, {name: -tensor}).raise_for_status()
        updated = ask(server, 7)
        server.worker.kill()
        restarted = ask(server, 7)
    finally:
        server.post("/update_weights_from_disk", model_path=str(tiny_llama))
    reverted = ask(server, 7)

    assert list(map(sources, (updated, restarted, reverted))) == [(0, 0, 0), *[(0, 0, 192)] * 2]
    assert outputs([reverted, restarted]) == outputs([first, updated])
    assert outputs([first]) != outputs([updated])


@pytest.mark.parametrize(
    ("options", "shares"),
    [({"chunked_prefill_size": 32}, True), ({"kv_cache_dtype": "fp8_e4m3"}, False)],
)
def test_another_server_finds_the_files_only_if_it_computes_the_same(
    server, tiny_llama, storage, options, shares
):
    first = ask(server, 6)
    options |= {"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}
    options |= {"hicache_storage_dir": storage, "executor": EXECUTOR, "device": "cpu"}
    with Engine(tiny_llama, cpu_threads=1, **options) as engine:
        reply = engine.generate(**body(6))

    assert sources(reply) == (0, 0, 192 * shares)
    assert (outputs([reply]) == outputs([first])) == shares
