"""Ranks share out all of a model, rank 0 holds the most, and a layout that cannot is refused."""

import pytest

from ferrule.config.mesh import mesh_of
from ferrule.config.options import settings_from
from ferrule.models import build_program
from ferrule.planning.placement import place, share_heads, share_width
from ferrule.planning.planner import Hardware, make_plan
from ferrule.program.ops import Collective, Experts
from ferrule.utils.errors import StartError
from ferrule.weights.schemes import FLOAT
from ferrule.weights.sizes import weight_bytes

SMOL = {"architectures": ["LlamaForCausalLM"], "vocab_size": 49153, "num_hidden_layers": 2}
SMOL |= {"hidden_size": 576, "intermediate_size": 1536, "max_position_embeddings": 8192}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3}
MOE = SMOL | {"architectures": ["MixtralForCausalLM"], "num_local_experts": 6}
DEEPEP = {"moe_a2a_backend": "deepep"}


def settings(**flags):
    return settings_from({"model_path": "model"} | flags)


def plan(config, **flags):
    return make_plan(build_program(config), settings(**flags), Hardware(2**36))


@pytest.mark.parametrize(("queries", "keys"), [(9, 3), (15, 5), (28, 4), (16, 1), (8, 8), (14, 2)])
def test_each_query_head_is_on_one_rank_with_its_kv_head(queries, keys):
    for ranks in range(1, queries + 1):
        shares = [share_heads(queries, keys, ranks, rank) for rank in range(ranks)]

        assert [head for own, _ in shares for head in own] == list(range(queries))
        for own, kv in shares:
            assert sorted({head * keys // queries for head in own}) == list(kv)
            assert len(own) % len(kv) == 0
            assert 0 < len(own) <= len(shares[0][0])
            assert len(kv) <= len(shares[0][1])


@pytest.mark.parametrize(
    ("width", "ranks", "sizes"),
    [(768, 4, [192] * 4), (2560, 3, [864, 864, 832]), (2048, 8, [256] * 8), (40, 3, [14, 13, 13])],
)
def test_a_width_is_cut_at_the_coarsest_edge_that_is_fair(width, ranks, sizes):
    assert [len(share_width(width, ranks, rank)) for rank in range(ranks)] == sizes


@pytest.mark.parametrize("flags", [{"tp_size": 4}, {"tp_size": 4, "ep_size": 4}])
def test_no_rank_holds_more_than_the_plan_says(flags):
    program, mesh = build_program(MOE), mesh_of(settings(**flags))

    sizes = [weight_bytes(place(program, mesh, rank), FLOAT) for rank in range(4)]

    assert max(sizes) == plan(MOE, **flags).memory_bytes["weights"]
    assert sum(sizes) == pytest.approx(weight_bytes(program, FLOAT), rel=0.01)


def test_the_flags_count_over_all_groups():
    flags = {"max_running_requests": 1024, "chunked_prefill_size": 32768}

    made = plan(MOE, tp_size=8, dp_size=8, enable_dp_attention=True, **flags)

    assert (made.max_running_requests, made.max_prefill_tokens, made.gathered_rows) == (
        128,
        4096,
        8 * 4224,
    )


def test_the_dispatch_limit_bounds_a_step_with_its_drafts(monkeypatch):
    monkeypatch.setenv("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK", "48")
    flags = DEEPEP | {"tp_size": 4, "attn_dp_size": 2, "speculative_algorithm": "NGRAM"}

    capped, free = plan(MOE, deepep_mode="low_latency", **flags), plan(MOE, **flags)

    assert (
        capped.max_batch_tokens
        == 96
        == capped.max_running_requests + capped.draft_rows
        < free.max_batch_tokens
    )
    assert capped.set_by["max_running_requests"] == "--deepep-max-dispatch-tokens"


def test_a_draft_s_experts_count_for_the_dispatch_limit():
    flags = DEEPEP | {"tp_size": 2, "deepep_mode": "low_latency"}
    asked = settings(speculative_algorithm="STANDALONE", **flags)

    made = make_plan(build_program(SMOL), asked, Hardware(2**36), draft=(build_program(MOE), FLOAT))

    assert made.max_batch_tokens == 256


def test_under_overlap_each_micro_batch_is_sent_while_the_other_is_computed():
    mesh = mesh_of(settings(tp_size=2, enable_two_batch_overlap=True, **DEEPEP))

    ops = place(build_program(MOE | {"num_hidden_layers": 1}), mesh, 1).ops

    kinds = ("dispatch", "receive", "give_back", "collect")
    assert [
        "compute" if isinstance(op, Experts) else f"{op.kind} {op.micro_batch}"
        for op in ops
        if isinstance(op, Experts) or (isinstance(op, Collective) and op.kind in kinds)
    ] == [
        *("dispatch 0", "dispatch 1", "receive 0", "compute", "give_back 0"),
        *("receive 1", "compute", "give_back 1", "collect 0", "collect 1"),
    ]


@pytest.mark.parametrize(
    ("config", "flags", "complaint"),
    [
        (SMOL, {"tp_size": 16}, "16 ranks cannot share 9 attention heads; .* 16 --attn-dp-size 2"),
        (SMOL, {"tp_size": 32, "dp_size": 2, "enable_dp_attention": True}, "32 --dp-size 4"),
        (MOE, {"tp_size": 8, "ep_size": 8}, "share 6 experts; .* --tp-size 8 --ep-size 4"),
        (MOE, {"tp_size": 8} | DEEPEP, "share 6 experts; .* --tp-size 6 --ep-size 6"),
        (SMOL, {"tp_size": 8, "attn_dp_size": 3}, "use --attn-dp-size 2, or --tp-size 9"),
        (SMOL, {"dp_size": 2, "enable_dp_attention": True}, "--dp-size 2 must divide --tp-size 1"),
        (SMOL, {"tp_size": 2, "enable_two_batch_overlap": True}, "overlap needs rows that travel"),
        (SMOL, {"tp_size": 2, "nnodes": 2}, "HOST:PORT as --dist-init-addr"),
        (SMOL, {"tp_size": 2, "nnodes": 2, "dist_init_addr": "a:b"}, "not 'a:b'"),
        (SMOL, {"node_rank": 1}, "must be below --nnodes 1"),
        (SMOL, {"dp_size": 2, "use_ray": True}, "does not combine with --use-ray"),
    ],
)
def test_an_impossible_layout_is_refused_with_one_that_works(config, flags, complaint):
    with pytest.raises(StartError, match=complaint):
        plan(config, **flags)
