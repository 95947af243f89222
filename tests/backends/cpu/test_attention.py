"""Paged attention against NumPy in float64, and its invariance, on every kernel set."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from ferrule.backends.cpu import _native
from tests.backends.cpu.rig import Rig, every_kernel_set, run


@dataclass(frozen=True)
class Shape:
    heads: int = 6
    kv_heads: int = 2
    key_dim: int = 32
    value_dim: int = 32
    rotary: int = 32
    window: int = 0
    interleaved: bool = False
    latent: bool = False
    fp8: bool = False
    leading: bool = False
    chunked: bool = False
    has_sinks: bool = False
    tuning: tuple = (0.0, 1)
    shared: bool = False  # the output is that of a second op, which stores nothing
    spans: tuple = ()  # if there are any, the mask is bidirectional

    @property
    def sinks(self):
        return np.linspace(-3, 9, self.heads, dtype=np.float32) if self.has_sinks else None

    @property
    def widths(self):
        return (
            self.heads * self.key_dim,
            self.kv_heads * self.key_dim,
            self.kv_heads * self.value_dim,
        )

    @property
    def frequencies(self):
        return (100.0 ** -np.linspace(0, 1, self.rotary // 2)).astype(np.float32)

    def split(self, qkv):
        q, k, v = np.hsplit(qkv, np.cumsum(self.widths[:2]))
        return q, k, k[:, : self.value_dim] if self.latent else v

    def draw(self, rows, seed=0):
        return np.random.default_rng(seed).normal(size=(rows, sum(self.widths))).astype(np.float32)


SHAPES = [
    Shape(),
    Shape(heads=1, kv_heads=1, key_dim=2, value_dim=1, rotary=2),
    Shape(heads=7, kv_heads=1, key_dim=50, value_dim=37, rotary=10, interleaved=True),
    Shape(heads=53, kv_heads=1, key_dim=16, value_dim=16, rotary=16),
    Shape(window=41),
    Shape(heads=2, window=300),
    Shape(kv_heads=1, key_dim=42, value_dim=34, rotary=8, interleaved=True, latent=True),
    Shape(kv_heads=1, key_dim=42, value_dim=34, rotary=8, latent=True, fp8=True),
    Shape(key_dim=34, value_dim=19, fp8=True),
    Shape(key_dim=48, rotary=20, leading=True, window=257, chunked=True, has_sinks=True),
    Shape(heads=2, rotary=0, tuning=(0.1, 100), window=7, chunked=True),
    Shape(2, 1, 512, 512, rotary=6, leading=True, interleaved=True, shared=True),
    Shape(value_dim=64, window=300),
    Shape(value_dim=64, fp8=True),
]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda s: str(SHAPES.index(s)))


class Layer(Rig):
    def __init__(self, kernels, shape, threads=2, drops_rows=False):
        dims = shape.kv_heads, shape.key_dim, shape.value_dim
        layer_bytes = 32 * shape.kv_heads * (shape.key_dim + shape.value_dim)
        cache = _native.Cache(0, layer_bytes, *dims, shape.latent, shape.fp8)
        super().__init__(kernels, rows=640, threads=threads, page_bytes=2 * layer_bytes)
        self.qkv = self.buffer(sum(shape.widths))
        self.out = self.buffer(shape.heads * shape.value_dim)
        angles = self.buffer(shape.rotary) if shape.rotary else None
        if shape.rotary:
            self.cpu_model.angles(angles, shape.frequencies, 1.0)
        q, k, v = shape.split(self.qkv)
        v = None if shape.latent else v
        how = angles, cache, shape.heads, shape.key_dim**-0.5, shape.window, shape.interleaved
        more = shape.leading, shape.chunked, shape.sinks, *shape.tuning
        if shape.shared:
            self.cpu_model.attention(
                self.buffer(self.out.shape[1]), q, k, v, *how, False, [], *more
            )
            k = v = None
        carried = [self.out] if drops_rows else []
        self.cpu_model.attention(
            self.out, q, k, v, *how, False, carried, *more, bidirectional=bool(shape.spans)
        )
        self.spans = shape.spans

    def feed(self, qkv, *runs):
        self.qkv[: len(qkv)] = qkv
        self.step(*runs)
        return self.out[: len(qkv)].copy()

    def chain(self, qkv, cuts=()):
        """One sequence on scattered pages, in chunks."""
        self.admit(len(qkv), spans=self.spans)
        pages = [np.random.default_rng(0).permutation(64).tolist()]
        chunks = np.split(qkv, cuts)
        return np.vstack([self.feed(c, run(len(c), pages.pop() if pages else ())) for c in chunks])


def reference(shape, qkv):
    rows, half = len(qkv), shape.rotary // 2
    q, k, v = (
        part.reshape(rows, heads, -1).astype(np.float64)
        for part, heads in zip(shape.split(qkv), (shape.heads, *[shape.kv_heads] * 2), strict=True)
    )
    turn = np.exp(1j * np.arange(rows)[:, None, None] * shape.frequencies)
    first = 0 if shape.leading else shape.key_dim - shape.rotary
    for x in (part[..., first : first + shape.rotary] for part in (q, k)):
        a, b = (x[..., ::2], x[..., 1::2]) if shape.interleaved else (x[..., :half], x[..., half:])
        turned = (a + 1j * b) * turn
        a[:], b[:] = turned.real, turned.imag
    if shape.fp8:
        k, v = (x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(float) for x in (k, v))
    k, v = (x.repeat(shape.heads // shape.kv_heads, axis=1).transpose(1, 0, 2) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.mT * shape.key_dim**-0.5
    own = np.arange(rows)[:, None]
    scores *= 1 + shape.tuning[0] * np.log1p((own + 1) // shape.tuning[1])
    back, reach = own - own.T, own % shape.window + 1 if shape.chunked else shape.window or rows
    visible = back >= 0
    for start, end in shape.spans:
        visible[start:end, start:end] = True
    weights = np.exp(scores) * (visible & (abs(back) < reach))
    sinks = np.exp(shape.sinks)[:, None, None] if shape.has_sinks else 0
    weights /= weights.sum(-1, keepdims=True) + sinks
    return (weights @ v).transpose(1, 0, 2).reshape(rows, -1)


@every_kernel_set
@every_shape
def test_attention_matches_numpy(kernels, shape):
    qkv = shape.draw(531)

    error = np.abs(Layer(kernels, shape).chain(qkv) - reference(shape, qkv))

    # Keys, values and perhaps queries and weights are rounded to bf16's 8 bits.
    assert error.max() < 0.03
    assert error.mean() < 0.002


@every_kernel_set
@every_shape
def test_chunks_and_threads_change_no_bit(kernels, shape):
    qkv = shape.draw(600)

    whole = Layer(kernels, shape, threads=1).chain(qkv)
    cut = Layer(kernels, shape, threads=3).chain(qkv, [1, 2, 17, 255, 256, 257, 511, 514, 598, 599])

    assert np.array_equal(cut, whole)


WHOLE, PICTURES = ((0, 531),), ((3, 9), (9, 10), (200, 456), (460, 531))


@every_kernel_set
@pytest.mark.parametrize(
    ("shape", "cuts"),
    [
        (Shape(2, 2, 72, 72, rotary=0, spans=WHOLE), []),
        (Shape(2, 2, 64, 64, rotary=64, window=65, spans=WHOLE), []),
        (Shape(spans=PICTURES), [3, 9, 17, 200, 456, 458]),
        (Shape(window=100, fp8=True, spans=PICTURES), [10, 460]),
    ],
)
def test_the_rows_of_a_span_see_each_other(kernels, shape, cuts):
    qkv = shape.draw(531)

    got = Layer(kernels, shape, threads=1).chain(qkv)

    assert np.abs(got - reference(shape, qkv)).max() < 0.03
    assert np.array_equal(Layer(kernels, shape, threads=3).chain(qkv, cuts), got)


@pytest.mark.parametrize(
    ("spans", "reason"),
    [([(2, 9)], "cuts a"), ([(0, 3), (2, 4)], "one after the other"), ([(9, 11)], "in the prompt")],
)
def test_a_span_must_be_whole_and_in_order(spans, reason):
    layer = Layer("portable", Shape())
    layer.admit(10, spans=spans)

    with pytest.raises(ValueError, match=reason):
        layer.step(run(8, [0]))


@every_kernel_set
@every_shape
@pytest.mark.parametrize("context", [1, 13, 252, 513])
def test_a_tree_node_has_the_bits_of_its_path_run_as_a_chain(kernels, shape, context):
    parents = [-1, -1, 0, 1, 1, 4, 2, 5, 7, 5, 8, 10, -1, 11]
    qkv = shape.draw(context + len(parents))
    layer = Layer(kernels, shape)
    layer.admit(context)

    tree = layer.feed(qkv, run(context, range(40), tree=[(0, parent) for parent in parents]))

    for node in range(len(parents)):
        path = [node]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        layer.admit(context + len(path), cached=context)
        chain = layer.feed(qkv[context:][path], run(len(path), range(40)))
        assert np.array_equal(chain[-1], tree[context + node])


@every_kernel_set
@every_shape
@pytest.mark.parametrize("length", [1, 7, 18])
def test_a_recycled_page_full_of_nan_changes_nothing(kernels, shape, length):
    qkv = shape.draw(length)
    used = Layer(kernels, shape)
    used.chain(np.full_like(shape.draw(64), np.nan))

    assert np.array_equal(used.chain(qkv), Layer(kernels, shape).chain(qkv))


@every_kernel_set
def test_sequences_in_one_step_do_not_see_each_other(kernels):
    shape = Shape()
    lengths = [300, 1, 22]
    inputs = [shape.draw(length, seed=length) for length in lengths]
    layer = Layer(kernels, shape)
    for req_index, length in enumerate(lengths):
        layer.admit(length, req_index=req_index)

    runs = [
        run(n, range(20 * req_index, 20 * req_index + 20), req_index)
        for req_index, n in enumerate(lengths)
    ]
    together = layer.feed(np.vstack(inputs), *runs)

    assert np.array_equal(together, np.vstack([Layer(kernels, shape).chain(x) for x in inputs]))


@every_kernel_set
@pytest.mark.parametrize("shape", SHAPES[-2:], ids=["bf16", "fp8"])
def test_a_page_can_be_shared_in_the_step_that_fills_it(kernels, shape):
    qkv = shape.draw(18)
    layer = Layer(kernels, shape, threads=1)
    layer.admit(16, req_index=1)
    layer.feed(qkv[:15], run(15, [3], req_index=1))
    layer.admit(18, cached=16)
    layer.admit(18, cached=16, req_index=2)

    # Whichever way the tasks are ordered, a reader comes before the sequence that fills the page.
    runs = run(2, [3, 4]), run(1, req_index=1), run(2, [3, 5], req_index=2)
    together = layer.feed(qkv[[16, 17, 15, 16, 17]], *runs)

    assert np.array_equal(together, Layer(kernels, shape).chain(qkv)[[16, 17, 15, 16, 17]])


@every_kernel_set
@every_shape
def test_the_last_layer_gives_the_logit_rows_their_bits(kernels, shape):
    qkv = shape.draw(330)

    def outputs(drops_rows):
        layer = Layer(kernels, shape, threads=3, drops_rows=drops_rows)
        layer.admit(20)
        layer.admit(300, req_index=1, top=0)
        layer.admit(7, req_index=2)
        first = layer.feed(
            qkv,
            run(19, [0, 1]),
            run(300, range(2, 22), req_index=1, sample=True, score_from=240, scored=30),
            run(7, [22], req_index=2, sample=True, tree=[(0, -1), (0, -1), (0, 1), (0, 0)]),
        )
        return first, layer.feed(qkv[:1], run(1, sample=True))

    (kept, kept_next), (whole, whole_next) = outputs(True), outputs(False)

    logit_rows = [*range(19 + 240, 19 + 270), 318, *range(325, 330)]
    assert np.array_equal(kept[: len(logit_rows)], whole[logit_rows])
    assert np.isnan(kept[100:250]).all()  # never computed
    assert np.array_equal(kept_next, whole_next)  # but every row's keys and values were stored


@every_kernel_set
def test_an_fp8_cache_rounds_to_the_nearest_and_saturates(kernels):
    exact = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    sizes = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, exact * 1.01, [1e9, np.inf]])
    values = np.concatenate([sizes, -sizes]).astype(np.float32)
    shape = Shape(heads=1, kv_heads=1, value_dim=len(values), fp8=True)

    out = Layer(kernels, shape).chain(np.concatenate([np.zeros(64), values])[None])

    assert np.array_equal(out[0], values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn))
