"""A draft model runs in graphs where it can, and drafts what it would without them."""

import pytest

from tests.backends.torch.rig import ON_GPU, TRITON

# isort: split
from ferrule.backends.torch.device import Cpu
from ferrule.protocol.request import Request
from tests.backends.torch.test_graphs import Recording
from tests.support.driver import Driver


@pytest.mark.full
@pytest.mark.parametrize("kind", ["eagle", "standalone"])
def test_a_draft_gives_the_same_logits_in_graphs(pairs, monkeypatch, kind):
    pair, graphs = pairs(kind), []
    options = pair.options | {"speculative_num_steps": 2, "max_total_tokens": 64}

    def capture(_, work):
        graphs.append(Recording(work))
        return graphs[-1]

    def drafted(**more):
        with Driver(pair.folder, **TRITON | options | more) as driver:
            draft, rows = driver.executor.speculator.proposer.backend, []
            top_logits = draft.top_logits
            draft.top_logits = lambda top: rows.append(top_logits(top)) or rows[-1]
            (answer,) = driver.run(Request([1, 2, 3], 5))
        return answer.tokens, [logprob for _, each in rows for row in each for logprob in row]

    if not ON_GPU:
        monkeypatch.setattr(Cpu, "capture", capture)
    tokens, logprobs = drafted(attention_backend="torch_native")

    assert drafted(cuda_graph_max_bs=4) == (tokens, pytest.approx(logprobs, abs=1e-3))
    assert ON_GPU or sum(hasattr(graph, "replayed") for graph in graphs[3:]) >= 2  # the draft's
