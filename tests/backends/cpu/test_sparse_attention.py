"""The indexer and sparse attention against NumPy, and their invariance, on every kernel set.

Queries and keys are small integers and turn by right angles. So every score is exact, many tie, and
there is one right choice.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from ferrule.backends.cpu import _native
from tests.backends.cpu.rig import Rig, every_kernel_set, run

LENGTH, ROTARY = 2100, 4  # It passes the end of the indexer's first task.
PAGES = np.random.default_rng(0).permutation(160).tolist()


@dataclass(frozen=True)
class Shape:
    heads: int = 5
    kv_heads: int = 1
    key_dim: int = 42
    value_dim: int = 34
    latent: bool = True
    index_heads: int = 14
    index_dim: int = 10
    top_k: int = 300
    block: int = 1
    local_blocks: int = 0
    skips_first: bool = False
    fp8: bool = False

    @property
    def widths(self):
        """Of q, k and v, and of the indexer's q, k and weights."""
        k, v = (self.kv_heads * dim for dim in (self.key_dim, self.value_dim))
        index = self.index_heads * self.index_dim, self.index_dim, self.index_heads
        return self.heads * self.key_dim, k, v, *index

    def split(self, x):
        return np.hsplit(x, np.cumsum(self.widths[:-1]))

    def draw(self, rows, seed=0):
        size = rows, sum(self.widths)
        return np.random.default_rng(seed).integers(-3, 4, size).astype(np.float32)


BLOCKS = {"latent": False, "heads": 6, "kv_heads": 3, "index_heads": 3, "value_dim": 37}
SHAPES = [
    Shape(),
    Shape(heads=53, top_k=7, skips_first=True, fp8=True),
    Shape(**BLOCKS, top_k=5, block=128, local_blocks=2, index_dim=34),
    Shape(**BLOCKS, top_k=3, block=4, local_blocks=1, fp8=True),
]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda s: str(SHAPES.index(s)))


def angles_at(positions):
    turns = np.outer(positions, [1, 3]) * np.pi / 2
    return np.hstack([np.cos(turns), np.sin(turns)]).round()


class Layer(Rig):
    def __init__(self, kernels, shape, threads=2, score_rows=100):
        s, choices = shape, shape.kv_heads
        offset = 32 * s.kv_heads * (s.key_dim + s.value_dim)
        super().__init__(kernels, 1024, threads, page_bytes=offset + 32 * s.index_dim, pages=160)
        self.x, self.angles = self.buffer(sum(s.widths)), self.buffer(ROTARY)
        self.chosen, self.out = self.buffer(choices * s.top_k), self.buffer(s.heads * s.value_dim)
        q, k, v, index_q, index_k, weights = s.split(self.x)
        self.cpu_model.indexer(
            self.chosen, index_q, index_k, weights if s.latent else None, self.angles,
            _native.Cache(0, offset, 1, s.index_dim, 0, True, s.fp8), s.index_heads, False, True,
            s.skips_first, s.block, s.local_blocks, score_rows * choices * (4096 // s.block + 16),
        )  # fmt: skip
        self.cpu_model.attention(
            self.out, q, k, None if s.latent else v, self.angles,
            _native.Cache(0, 0, s.kv_heads, s.key_dim, s.value_dim, s.latent, s.fp8), s.heads,
            0.05, 0, False, leading=True, chosen=self.chosen, block=s.block,
        )  # fmt: skip
        self.cpu_model.pool()[:] = 0xFF  # NaN, in the slots that nothing has written

    def feed(self, x, positions, *runs):
        """Each row's choices, and then its output."""
        self.x[: len(x)], self.angles[: len(x)] = x, angles_at(positions)
        self.results = self.step(*runs)
        return np.hstack([self.chosen[: len(x)], self.out[: len(x)]])

    def chain(self, x, cuts=()):
        self.admit(len(x))
        chunks = np.split(np.arange(len(x)), cuts)
        return np.vstack([self.feed(x[c], c, run(len(c), () if c[0] else PAGES)) for c in chunks])


def rotated(x, heads):
    x = x.astype(np.float64).reshape(len(x), heads, -1)
    cos, sin = np.split(angles_at(np.arange(len(x)))[:, None], 2, axis=2)
    a, b = x[..., :2], x[..., 2:4]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, x[..., 4:]], axis=2)


@cache
def reference(s):
    """For some rows, their choices and their output."""
    q, k, v, index_q, index_k, weights = s.split(s.draw(LENGTH))
    q, k = rotated(q, s.heads), rotated(k, s.kv_heads)
    v = k[..., : s.value_dim] if s.latent else v.reshape(LENGTH, s.kv_heads, -1)
    index_q, index_k = rotated(index_q, s.index_heads), rotated(index_k, 1)[:, 0]
    edge, expected = s.top_k * s.block, {}
    for row in {0, 1, edge - 1, edge, edge + 1, 2047, 2048, *range(5, LENGTH, 41), LENGTH - 1}:
        scores = index_q[row] @ index_k[: row + 1].T
        scores = weights[row, None] @ scores.clip(0) if s.latent else scores
        scores = np.maximum.reduceat(scores, range(0, row + 1, s.block), axis=1)
        scores[:, max(0, scores.shape[1] - s.local_blocks) :] = np.inf
        first = int(s.skips_first and row > 0)
        best = np.sort(first + np.argsort(-scores[:, first:], kind="stable")[:, : s.top_k])
        out = []
        for head, queries in enumerate(np.split(q[row], s.kv_heads)):
            seen = np.flatnonzero(np.isin(np.arange(row + 1) // s.block, best[head]))
            shares = np.exp(0.05 * queries @ k[seen, head].T)
            out.append(shares @ v[seen, head] / shares.sum(1, keepdims=True))
        padding = (0, 0), (0, s.top_k - best.shape[1])
        expected[row] = np.pad(best, padding, constant_values=-1).ravel(), np.ravel(out)
    return expected


@every_kernel_set
@every_shape
def test_rows_attend_to_the_best_blocks_and_ties_go_to_the_lower(kernels, shape):
    got = Layer(kernels, shape).chain(shape.draw(LENGTH), [1000, 2024, 2099])

    for row, (chosen, out) in reference(shape).items():
        assert got[row, : len(chosen)].tolist() == chosen.tolist(), row
        np.testing.assert_allclose(got[row, len(chosen) :], out, atol=0.03)


@every_shape
def test_neither_chunks_nor_threads_nor_scratch_memory_change_a_bit(shape):
    kernels = _native.kernel_sets()[0]
    x = shape.draw(700) + np.random.default_rng(1).normal(size=(700, 1)).astype(np.float32)

    whole = Layer(kernels, shape, threads=1).chain(x)
    pieces = Layer(kernels, shape, threads=5, score_rows=1).chain(x, [1, 3, 300, 690, 691, 699])

    assert np.array_equal(whole, pieces)


@every_shape
def test_a_node_and_what_follows_its_acceptance_have_the_bits_of_a_chain(shape):
    kernels, before = _native.kernel_sets()[0], 766
    parents, path = [-1, -1, 0, 1, 1, 4], [1, 4, 5]
    prompt, nodes, after = shape.draw(before), shape.draw(6, seed=1), shape.draw(1, seed=2)
    nodes[path, -shape.index_heads - shape.index_dim : -shape.index_heads] *= 4  # so it is chosen
    nodes[0] = np.nan
    layer = Layer(kernels, shape)
    layer.admit(before)
    positions = [*range(before), *before + np.array([0, 0, 1, 1, 1, 2])]
    tree = run(before, PAGES, sample=True, tree=[(0, parent) for parent in parents])

    got = layer.feed(np.vstack([prompt, nodes]), positions, tree)[before:][path]
    for node in path:
        layer.cpu_model.accept({0: node}, {})
    got = np.vstack([got, layer.feed(after, [before + 3], run(1))])

    chain = Layer(kernels, shape).chain(np.vstack([prompt, nodes[path], after]))
    assert np.array_equal(got, chain[before:])


def test_a_score_that_is_not_finite_is_a_fault_and_the_choice_is_still_valid():
    shape = Shape(top_k=7)
    layer, x = Layer(_native.kernel_sets()[0], shape), shape.draw(40)
    x[-1, -1] = np.nan

    chosen = layer.chain(x)[-1, :7]

    assert layer.results == [None]
    assert (np.diff([-1, *chosen, 40]) > 0).all()


@pytest.mark.parametrize(
    ("shape", "score_rows", "message"),
    [
        (Shape(), 0, "the scores of one row do not fit"),
        (Shape(block=3), 2, "blocks are out of range"),
        (Shape(top_k=2, local_blocks=3), 1, "blocks are out of range"),
        (Shape(latent=False, kv_heads=1, index_heads=7), 1, "widths do not agree"),
    ],
)
def test_sizes_that_would_overrun_memory_are_refused(shape, score_rows, message):
    with pytest.raises(ValueError, match=message):
        Layer("portable", shape, score_rows=score_rows)
