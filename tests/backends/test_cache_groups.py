"""Cache groups on both executors: a window's freed pages are never read, and no bit changes."""

import numpy as np
import pytest
import torch

from ferrule.backends.cpu.executor import CpuExecutor
from ferrule.backends.devices import open_device
from ferrule.backends.torch.executor import start
from ferrule.config.options import settings_from
from ferrule.models import build_program, llama
from ferrule.program.cache import cache_specs
from ferrule.protocol.executor import PageBytes
from ferrule.protocol.plan import CacheGroup, KvLayout, Plan, Vocab
from ferrule.protocol.request import Logprobs, Request, Sampling
from ferrule.protocol.step import NULL_PAGE, NewSequence, ScheduledSequence, Step
from ferrule.weights.config import read_config
from ferrule.weights.dummy import DummyCheckpoint
from tests.support.checkpoints import write_llama

# By layer: window, query heads, KV heads.
ALIKE = [(20, 2, 2), (0, 2, 2), (20, 2, 2), (3, 2, 2)]
UNLIKE = [(20, 2, 2), (0, 12, 1), (20, 3, 1), (3, 4, 2)]
GROUPS = {0: [1], 3: [3], 20: [0, 2]}  # layers by window
VOCAB, PAGES = 512, 64
# The path through nodes 1 and 3 is accepted, so both nodes' KV must move.
TREE, PATH = [(11, -1), (12, -1), (13, 0), (14, 1)], [1, 3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("groups"), num_hidden_layers=4)


@pytest.fixture
def load(folder, monkeypatch):
    def load(backend, layers, grouped):
        shapes = iter(layers)

        def own_shape(b, c, x, rope):
            window, c.heads, c.kv_heads = next(shapes)
            return attention(b, c, x, rope, window)

        attention = llama.attention
        with monkeypatch.context() as patch:
            patch.setattr(llama, "attention", own_shape)
            program = build_program(read_config(folder), "float32")
        specs = cache_specs(program)
        windows = GROUPS if grouped else {0: range(len(layers))}
        groups = tuple(CacheGroup(tuple(specs[i] for i in own), w) for w, own in windows.items())
        element = backend if backend in ("bfloat16", "fp8_e4m3") else "float32"
        plan = Plan(KvLayout(groups, element), Vocab(VOCAB, VOCAB), PAGES, 512, 2, 256, 256, 8)
        checkpoint, heartbeat = DummyCheckpoint(program), np.zeros(1, np.uint64)
        if element != "float32":
            settings = settings_from({"model_path": "model"})
            return CpuExecutor(program, checkpoint, plan, settings, (0, 1), heartbeat)
        options = {"model_path": "model", "executor": "torch", "attention_backend": backend}
        settings = settings_from(options)
        return start(program, checkpoint, plan, settings, open_device(settings)[0], heartbeat)

    return load


def poison(executor, pages):
    """These bytes are NaN in each type."""
    if isinstance(executor, CpuExecutor):
        executor.cpu_model.pool()[pages] = 0xFF
    else:
        executor.cache.pool.view(torch.uint8)[pages] = 0xFF


def only(token):
    return np.packbits(np.arange(VOCAB) == token, bitorder="little").view(np.int32)


def admission(length, cached=0):
    prompt = np.random.default_rng(0).integers(VOCAB, size=length).tolist()
    return NewSequence(0, Request(prompt, 9, Sampling(), logprobs=Logprobs(3)), 0, [], cached)


def tables_for(executor, length):
    """[entry, cache group]"""
    size = executor.plan.kv.pages_for(length + len(TREE) + 1), len(executor.plan.caches)
    return np.random.default_rng(1).permutation(PAGES)[: np.prod(size)].reshape(size)


def behind_windows(executor, tables, position):
    windows = np.array([group.window for group in executor.plan.caches])
    return (windows > 0) & (np.arange(len(tables))[:, None] < (position + 1 - windows) // 16)


def step(executor, new_sequences, seq, masks=None):
    executor.forward(Step(new_sequences, [seq]))
    (result,) = executor.sample(masks or {})().results
    assert result.fault is None
    return result


def generate(executor, chunks):
    """A prompt, a tree and one more token. Pages get NaN as soon as they are behind a window."""
    length = sum(chunks)
    tables, computed, freed = tables_for(executor, length), 0, 0
    poison(executor, list(range(PAGES)))
    new_sequences, pages = [admission(length)], tables.ravel().tolist()
    for rows in chunks:
        last = computed + rows == length
        seq = ScheduledSequence(0, 0, rows, pages, last, tree=TREE * last)
        results = [step(executor, new_sequences, seq, {0: only(TREE[PATH[0]][0])})]
        new_sequences, pages, computed = [], [], computed + rows
        freed = tables[behind_windows(executor, tables, computed)].tolist()
        poison(executor, freed)
    results += executor.accept({0: PATH[0]}, {0: only(TREE[PATH[1]][0])})
    results += executor.accept({0: PATH[1]}, {})
    results.append(step(executor, [], ScheduledSequence(0, 0, 1, [], True)))
    return results, len(freed)


@pytest.mark.parametrize(
    ("backend", "chunks"),
    [
        ("bfloat16", [34, 1, 200, 40, 12]),  # The windows cross the end of a block of 256 keys.
        ("fp8_e4m3", [34, 1, 200, 40, 12]),
        ("torch_native", [34, 1, 12]),
        pytest.param("triton", [35, 12], marks=pytest.mark.full),  # The interpreter is slow.
    ],
)
def test_layers_of_any_shape_read_no_freed_page(load, backend, chunks):
    if backend == "triton":
        pytest.importorskip("triton", reason="Triton has no build for this system")
    expected, _ = generate(load(backend, UNLIKE, grouped=False), chunks)

    results, freed = generate(load(backend, UNLIKE, grouped=True), chunks)

    assert freed >= 3
    assert results == expected


@pytest.mark.parametrize("backend", ["bfloat16", "torch_native"])
@pytest.mark.parametrize("layers", [ALIKE, UNLIKE])
def test_a_sequence_resumes_from_copies_of_the_pages_that_it_sees(load, backend, layers):
    source, target = load(backend, layers, grouped=True), load(backend, layers, grouped=True)
    tables, kv = tables_for(source, 70), source.plan.kv
    step(source, [admission(70)], ScheduledSequence(0, 0, 64, tables.ravel().tolist()))
    expected = step(source, [], ScheduledSequence(0, 0, 6, [], True))
    moved = np.where(behind_windows(source, tables, 64), NULL_PAGE, PAGES - 1 - tables)
    poison(target, list(range(PAGES)))
    for entry, group in np.argwhere(moved[:4] != NULL_PAGE).tolist():
        page = int(moved[entry, group])
        copy = PageBytes(np.zeros(kv.page_bytes, np.uint8), np.zeros(0, np.uint8), group)
        source.read_pages([(PAGES - 1 - page, copy)])
        target.write_pages([(page, copy)])

    def resume(pages):
        return step(target, [admission(70, 64)], ScheduledSequence(0, 0, 6, pages, True))

    pages = moved.ravel().tolist()
    assert pages.count(NULL_PAGE) == 5
    for entry, group in [(0, 0), (3, 1), (2, 2)]:  # the oldest page that each group needs
        lacking = moved.copy()
        lacking[entry, group] = NULL_PAGE
        with pytest.raises(ValueError, match="a page that a row sees is missing"):
            resume(lacking.ravel().tolist())
    with pytest.raises(ValueError, match="each cache group"):
        resume(pages[:-1])
    assert resume(pages) == expected
