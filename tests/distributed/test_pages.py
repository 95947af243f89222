"""A page that leaves a server has one layout, whatever the ranks and the layers' shapes."""

import numpy as np
import pytest

from ferrule.models import build_program
from ferrule.planning.caches import on_rank
from ferrule.protocol.executor import PageBytes
from ferrule.protocol.request import Request
from ferrule.weights.config import read_config
from tests.support.driver import Driver
from tests.support.families import each_family
from tests.support.judge import TOKENS


def first_pages(folder, **options):
    """Each cache group's KV of a prompt's first 16 tokens, and again after a round trip."""
    with Driver(folder, cpu_threads=1, **options) as driver:
        backend = driver.executor.target
        whole = on_rank(backend.plan.kv, build_program(read_config(folder)))
        driver.run(Request(TOKENS[:16], 1))

        def read(page, group):
            size = whole.page_size * whole.bytes_of(*whole.groups[group].specs)
            found = PageBytes(np.zeros(whole.page_bytes, np.uint8), np.zeros(0, np.uint8), group)
            backend.read_pages([(page, found)])
            return found, found.kv[:size]

        pages = driver.steps[0].scheduled[0].pages[: len(whole.groups)]
        contents = []
        for group, page in enumerate(pages):
            found, kv = read(page, group)
            backend.write_pages([(99, found)])
            assert (read(99, group)[1] == kv).all()
            contents.append(kv)
        return np.concatenate(contents)


@pytest.mark.parametrize("name", each_family("gemma4", among=["gemma4", "gemma4_small", "decilm"]))
@pytest.mark.parametrize("executor", ["native", pytest.param("torch", marks=pytest.mark.full)])
def test_ranks_join_their_heads_of_unlike_layers(saved, executor, name):
    def values(**layout):
        bits = first_pages(saved(name), executor=executor, **layout).view(np.uint16)
        return (bits.astype(np.uint32) << 16).view(np.float32)

    one, three = values(), values(tp_size=3)

    assert np.abs(one).mean() > 0.5
    assert np.abs(three - one).mean() < 0.02
