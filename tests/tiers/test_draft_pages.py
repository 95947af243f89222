"""A restored prefix has its draft's KV and hidden states, so drafting goes on as it would have."""

import numpy as np
import pytest

from ferrule.planning.tiers import DRAFT_MARK_BYTES
from ferrule.protocol.executor import PageBytes
from ferrule.protocol.request import Logprobs, Request
from tests.support.driver import Driver
from tests.support.random_drafts import write_draft

REQUEST = Request(list(range(5, 55)), 4, logprobs=Logprobs())


def draft_pages(driver):
    """Of the last sequence's first three pages."""
    tiers, draft = driver.executor.plan.tiers, driver.executor.speculator.proposer
    step = next(step for step in reversed(driver.steps) if step.new_sequences)
    sizes = tiers.draft_bytes - DRAFT_MARK_BYTES, driver.executor.plan.page_hidden_bytes
    pages = [
        (page, PageBytes(*(np.zeros(size, np.uint8) for size in sizes), 0))
        for page in step.scheduled[0].pages[:6:2]  # The model has a window group too.
    ]
    assert all(draft.filled[page] for page, _ in pages)
    draft.backend.read_pages(pages)
    return [(held.kv.tobytes(), held.states.tobytes()) for _, held in pages]


@pytest.mark.parametrize("layout", [{}, {"tp_size": 2}, {"executor": "torch"}], ids=str)
def test_a_draft_s_pages_are_copied_and_not_computed_again(saved, tmp_path, layout):
    folder = saved("qwen3")
    options = {"speculative_algorithm": "EAGLE", "speculative_num_steps": 2, "cpu_threads": 1}
    options |= {"speculative_draft_model_path": write_draft(tmp_path / "draft", folder, "EAGLE")}
    options |= {"enable_hierarchical_cache": True, "hicache_ratio": 4, "max_total_tokens": 64}
    with Driver(folder, **options, **layout) as driver:
        (first,) = driver.run(REQUEST)
        computed = draft_pages(driver)
        driver.run(Request(list(range(60, 2, -1)), 4))
        draft, rows = driver.executor.speculator.proposer.backend, []
        forward = draft.forward
        draft.forward = lambda step: (rows.extend(s.rows for s in step.scheduled), forward(step))

        (again,) = driver.run(REQUEST)

        assert sum(len(step.restores.pages) for step in driver.steps) == 6
        assert draft_pages(driver) == computed
    assert (again.tokens, again.cached_tokens) == (first.tokens, 48)
    assert 0 < sum(rows) < 16
