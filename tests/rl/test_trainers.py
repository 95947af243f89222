"""The calls that slime (624b824) and verl (b178a3c) make to SGLang, in their order.

Each reply is read as that trainer reads it. docs/from-sglang.md lists the calls that differ.
"""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.checkpoints import with_tokenizer
from tests.support.families import write_family
from tests.support.server import Server, free_port, wait_until
from tests.support.updates import copy_with, push, tensors_of, trainer_group

LAYERS, TOP_K, PROMPT = 2, 2, [5, 6, 7] * 7
# What the two pass as server arguments, but for addresses and the layout.
FLAGS = """--trust-remote-code --random-seed 1 --enable-memory-saver --gpu-id-step 1 --base-gpu-id 0
    --pp-size 1 --skip-server-warmup --enable-draft-weights-cpu-backup --enable-weights-cpu-backup
    --enable-metrics --enable-return-routed-experts --attention-backend fa3 --disable-cuda-graph
    --mm-attention-backend fa3 --json-model-override-args {} --load-format auto"""
SLIME_SAMPLING = {"temperature": 0.8, "top_p": 1.0, "top_k": -1, "stop": None}
SLIME_SAMPLING |= {"stop_token_ids": None, "skip_special_tokens": False, "no_stop_trim": True}
SLIME_SAMPLING |= {"spaces_between_special_tokens": False, "sampling_seed": 42}
PICKLES = {"serialized_named_tensors": ["gASVAAAA"], "load_format": None, "flush_cache": False}


@pytest.fixture(scope="module")
def folder(smollm, tmp_path_factory):
    sizes = {"num_hidden_layers": LAYERS, "num_experts_per_tok": TOP_K, "vocab_size": 49152}
    folder = with_tokenizer(tmp_path_factory.mktemp("model"), smollm)
    return write_family(folder, "mixtral", max_position_embeddings=32768, **sizes)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, *FLAGS.split(), "--cpu-threads", 1, "--executor", "native") as server:
        yield server


def trained(folder, factor):
    return {"model.norm.weight": tensors_of(folder)["model.norm.weight"] * factor}


def get(server, route):
    return server.http.get(route).raise_for_status()


def read_rollout(reply, prompt):
    """Its tokens and logprobs. Both trainers need a row of experts for all tokens but the last."""
    meta = reply["meta_info"]
    scored = [(token, logprob) for logprob, token, _ in meta["output_token_logprobs"]]
    experts = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
    assert experts.size == (len(prompt) + len(scored) - 1) * LAYERS * TOP_K
    assert [token for token, _ in scored] == reply["output_ids"]
    assert meta["finish_reason"]["type"] in ("stop", "length", "abort")
    return scored


def slime_rollout(server, prompt=PROMPT, tokens=6, **sampling):
    sampling = SLIME_SAMPLING | {"max_new_tokens": tokens} | sampling
    asked = {"return_logprob": True, "return_routed_experts": True}
    reply = server.post("/generate", input_ids=prompt, sampling_params=sampling, **asked)
    assert {"cached_tokens", "prompt_tokens", "completion_tokens"} <= reply["meta_info"].keys()
    assert isinstance(reply["text"], str)
    return read_rollout(reply, prompt), reply["meta_info"]


def requests_left(server):
    return sum(rank["num_reqs"] for rank in get(server, "/v1/loads?include=core").json()["loads"])


def test_slime_takes_the_server_for_the_one_that_it_expects(server):
    get(server, "/health_generate")
    info = get(server, "/server_info").json()

    assert (info["tp_size"], info["disaggregation_mode"]) == (1, "null")
    assert info["enable_memory_saver"] is info["enable_return_routed_experts"] is True
    assert info.keys() == get(server, "/get_server_info").json().keys()


def test_slime_aborts_a_rollout_and_continues_it_later(server):
    def tokens_generated():
        return server.metric("generation_tokens_total")

    before = tokens_generated()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(slime_rollout, server, tokens=30000, ignore_eos=True)
        wait_until(lambda: tokens_generated() > before)
        server.http.post("/abort_request", json={"abort_all": True}).raise_for_status()
        assert requests_left(server) == 0
        begun, meta = running.result()
    rest, _ = slime_rollout(server, PROMPT + [token for token, _ in begun], ignore_eos=True)

    assert meta["finish_reason"]["type"] == "abort"
    assert begun + rest == slime_rollout(server, tokens=len(begun) + 6, ignore_eos=True)[0]


def slime_update(server, send, version):
    """With --offload-rollout, around a step of training."""
    get(server, "/flush_cache")
    server.post("/release_memory_occupation")
    server.post("/resume_memory_occupation", tags=["weights"])
    server.post("/pause_generation")
    get(server, "/flush_cache")
    assert send()["success"]
    assert get(server, "/get_weight_version").json()["weight_version"] == version
    server.post("/continue_generation")
    server.post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    rollout, meta = slime_rollout(server)
    assert meta["weight_version"] == version
    return rollout


def from_disk(server, path, version):
    body = {"model_path": str(path), "weight_version": version}
    return slime_update(server, lambda: server.post("/update_weights_from_disk", **body), version)


def test_slime_updates_from_disk(server, folder, tmp_path):
    before = from_disk(server, folder, "0")

    assert from_disk(server, copy_with(tmp_path, folder, trained(folder, 2)), "1") != before
    assert from_disk(server, folder, "2") == before


@pytest.mark.full
def test_slime_updates_by_broadcast(server, folder, tmp_path):
    tensors, port = trained(folder, 2), free_port()
    expected = from_disk(server, copy_with(tmp_path, folder, tensors), "1")
    assert from_disk(server, folder, "2") != expected
    group = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    group |= {"group_name": "slime-pp_0", "backend": "gloo"}  # slime's is nccl
    ((name, tensor),) = tensors.items()
    bucket = {"names": [name], "dtypes": [str(tensor.dtype).removeprefix("torch.")]}
    bucket |= {"shapes": [tensor.shape], "group_name": "slime-pp_0", "flush_cache": False}

    def broadcast():
        route = "/update_weights_from_distributed"
        reply = pool.submit(server.post, route, **bucket, weight_version="3")
        trainer.broadcast(tensor, 0).wait()
        return reply.result()

    with ThreadPoolExecutor() as pool:
        joined = pool.submit(server.post, "/init_weights_update_group", **group)
        trainer = trainer_group(port, 2, "slime-pp_0")
        assert joined.result()["success"]
        assert slime_update(server, broadcast, "3") == expected
    server.post("/destroy_weights_update_group", group_name="slime-pp_0")


def test_verl_sleeps_wakes_and_generates(server, folder):
    def rollout(rid):
        sampling = {"temperature": 1.0, "top_p": 1, "top_k": -1, "repetition_penalty": 1.0}
        sampling |= {"max_new_tokens": 6, "sampling_seed": 1}
        asked = {"return_logprob": True, "return_routed_experts": True, "image_data": None}
        reply = server.post(
            "/generate", rid=rid, input_ids=PROMPT, sampling_params=sampling, **asked
        )
        return read_rollout(reply, PROMPT)

    for route in ("/health", "/health_generate", "/flush_cache"):
        get(server, route)
    before = rollout("a")
    server.http.post("/abort_request", json={"rid": "", "abort_all": True}).raise_for_status()
    server.post("/release_memory_occupation", tags=["kv_cache", "weights"])
    server.post("/resume_memory_occupation", tags=["weights"])
    push(server, trained(folder, 3)).raise_for_status()  # in place of its pickles
    get(server, "/flush_cache")
    server.post("/resume_memory_occupation", tags=["kv_cache"])

    assert rollout("b") != before


@pytest.mark.parametrize(
    ("route", "body", "status", "reason"),
    [
        ("/update_weights_from_tensor", PICKLES, 400, "never unpickles"),
        ("/post_process_weights", {"post_process_quantization": True}, 404, ""),
        ("/pull_weights", {"target_version": 1}, 404, ""),
        ("/weights_checker", {"action": "snapshot"}, 404, ""),
        ("/start_profile", {}, 404, ""),
        (
            "/generate",
            {
                "input_ids": PROMPT,
                "sampling_params": {"custom_params": {"return_top_p_token_ids": True}},
            },
            400,
            "custom_params",
        ),
    ],
)
def test_the_calls_that_differ_are_refused_and_documented(
    server, pytestconfig, route, body, status, reason
):
    reply = server.http.post(route, json=body)

    assert reply.status_code == status
    assert reason in reply.text
    assert f"`{route}`" in (pytestconfig.rootpath / "docs/from-sglang.md").read_text()
