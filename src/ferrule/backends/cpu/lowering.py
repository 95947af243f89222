"""Turns a program into a CpuModel: allocates its buffers, packs its weights, adds its ops."""

from functools import cache
from typing import NamedTuple, assert_never

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ferrule.backends.collectives import BY_ASSIGNMENT, Communicator
from ferrule.backends.cpu import _native
from ferrule.backends.cpu.adapters import CpuAdapters
from ferrule.backends.cpu.kernels import packs_bf12
from ferrule.backends.cpu.mailboxes import SharedMemory
from ferrule.backends.cpu.packing import NativeSearch, pack
from ferrule.backends.cpu.states import HostStates
from ferrule.backends.cpu.steps import native_limits
from ferrule.backends.progress import loading
from ferrule.memory.pool_memory import HostSpace
from ferrule.planning.indexer import most_scores
from ferrule.program import ops
from ferrule.program.last_layer import logit_tail
from ferrule.program.parameters import ExpertWeights, HeadWeights, Vector, Weight
from ferrule.program.program import Program
from ferrule.program.rules import Activation, Curve, Routing
from ferrule.program.values import Value
from ferrule.protocol.plan import Plan
from ferrule.utils.system import numa_nodes
from ferrule.weights.checkpoint import Checkpoint

LINE_FLOATS = 16


class Shared(NamedTuple):
    """What a target and its draft both use."""

    device: _native.Device
    states: NDArray[np.uint16]  # bf16, for each slot
    vocabulary: dict[Weight, _native.Weight]  # the target's embedding and head
    communicator: Communicator | None
    image_features: NDArray[np.uint16]  # bf16, for each image slot

    @classmethod
    def new(cls, cpus: list[int], plan: Plan, communicator: Communicator | None) -> "Shared":
        slots, width = plan.pages * plan.kv.page_size, plan.hidden_width
        states = HostSpace.reserve(2 * slots * width).memory.view(np.uint16).reshape(slots, width)
        slots, width = (plan.vision.slots, plan.vision.width) if plan.vision else (0, 0)
        features = np.zeros((slots, width), np.uint16)
        return cls(_native.Device(cpus, numa_nodes(cpus)), states, {}, communicator, features)


class Lowered(NamedTuple):
    cpu_model: _native.CpuModel
    logits: NDArray[np.float32]  # the last step's, in the order of its sequences
    weight_bytes: list[int]  # of each op's packed matrices
    buffers: list[NDArray[np.float32]]
    states: HostStates | None  # the recurrent ones
    adapters: CpuAdapters | None


def lower(
    program: Program,
    checkpoint: Checkpoint,
    plan: Plan,
    shared: Shared,
    kernels: str,
    heartbeat: NDArray[np.uint64],
) -> Lowered:
    device = shared.device
    checkpoint.adapt = NativeSearch(device, kernels).adapt
    pack_bf12 = packs_bf12(kernels)
    buffers = [_buffer(plan.rows(buffer.rows), buffer.width) for buffer in program.buffers]

    def rows(value: Value) -> NDArray[np.float32]:
        return buffers[value.buffer][:, value.offset : value.offset + value.width]

    def operand(x: Value | Vector | None, count: int) -> NDArray[np.float32] | None:
        if isinstance(x, Vector):  # the same memory for each row
            return as_strided(checkpoint.vector(x), (count, x.held_size), (0, 4))
        return rows(x) if x else None

    def assignments(value: Value) -> NDArray[np.float32]:
        """The same memory, with a row for each head."""
        buffer = buffers[value.buffer]
        return buffer.reshape(-1)[: len(buffer) * value.width].reshape(-1, value.head_dim)

    weight_bytes: list[int] = []

    def counted(weight: _native.Weight) -> _native.Weight:
        weight_bytes[-1] += weight.nbytes
        return weight

    @cache
    def packed(weight: Weight, gated: bool) -> _native.Weight:
        if weight.original:
            return shared.vocabulary[weight.original]
        matrix = pack(device, checkpoint.matrix(weight), gated, pack_bf12, kernels)
        if weight.role == "vocabulary":
            shared.vocabulary.setdefault(weight, matrix)
        return matrix

    @cache
    def each_packed(weights: ExpertWeights | HeadWeights, gated: bool) -> list[_native.Weight]:
        return [pack(device, m, gated, pack_bf12, kernels) for m in checkpoint.matrices(weights)]

    kv, logits = plan.kv, rows(program.head)
    places, fp8 = kv.places, kv.element == "fp8_e4m3"
    sampled, known = plan.vocab.tokenizer_size, plan.vocab.config_size
    limits = native_limits(plan)
    m = _native.CpuModel(device, kernels, *limits, kv.page_bytes, logits, sampled, heartbeat, known)
    tail, scores = logit_tail(program), most_scores(program, plan)
    states = HostStates(plan) if plan.states else None
    adapters = None
    if plan.adapters:
        adapters = CpuAdapters(m, program, plan, shared.communicator, heartbeat)

    def recurrence(op: ops.Recurrence) -> _native.Recurrence:
        assert states
        inputs = list(map(rows, op.inputs)), states.kept_inputs(op)
        return m.recurrence(rows(op.out), *inputs, states.layer(op), op.state.planes)

    def entries(newest: Value, layer: int, ratio: int) -> _native.Entries:
        spec, group, offset = places[layer]
        pieces = _native.Cache(group, offset, 1, spec.key_dim, 0, True, fp8)
        return m.entries(rows(newest), pieces, ratio)

    for index, op in enumerate(loading(program.ops, heartbeat)):
        out, over = rows(op.out), _native.Over[program.rows_of(op.out)]
        weight_bytes.append(0)
        carried = tail.carried if tail and index == tail.start else ()
        whole = [buffers[b][:, : program.buffers[b].width] for b in carried]
        match op:
            case ops.Embed():
                first, by = op.table.held.rows[0].start - op.offset, _native.Lookup[op.ids.name]
                padding = -1 if op.padding is None else op.padding
                m.embed(out, packed(op.table, False), op.scale, first, by, padding)
            case ops.Angles():
                frequencies = np.array(op.rope.frequencies, np.float32)
                m.angles(out, frequencies, op.rope.magnitude, op.ratio, op.rope.axes)
            case ops.Norm():
                add = rows(op.add) if op.add else None
                gain = checkpoint.vector(op.gain) if op.gain else np.ones(op.group, np.float32)
                bias = checkpoint.vector(op.bias) if op.bias else None
                given = rows(op.mean_square) if op.mean_square else None
                kind = op.group, bias, op.centered
                m.norm(out, rows(op.x), add, op.scale, gain, op.eps, *kind, given, over)
            case ops.SumSquares():
                m.sum_squares(out, rows(op.x), op.at, op.scale)
            case ops.Multiply():
                factor = operand(op.y, len(out))
                m.multiply(
                    out, rows(op.x), factor, native_activation(op.activation), op.scale, over
                )
            case ops.Linear():
                weight = counted(packed(op.weight, op.gate is not None))
                activation = native_activation(op.gate or op.activation)
                adapted = adapters.place_of(op) if adapters else None
                m.linear(out, rows(op.x), weight, activation, op.scale, over, adapted)
            case ops.HeadLinear():
                heads = list(map(counted, each_packed(op.weights, False)))
                m.head_linear(out, rows(op.x), heads, op.kept)
            case ops.Route():
                bias = checkpoint.vector(op.bias) if op.bias else None
                scales = checkpoint.vector(op.scales) if op.scales else None
                rule, listed = native_routing(op.routing), rows(op.listed) if op.listed else None
                m.route(out, rows(op.logits), rule, bias, over, scales, listed)
            case ops.Experts():
                values = assignments(op.out), assignments(op.inner), rows(op.x), rows(op.choices)
                gated = len(op.gate_up.weight.parts) == 2
                gate_up = list(map(counted, each_packed(op.gate_up, gated)))
                down = list(map(counted, each_packed(op.down, False)))
                activation = native_activation(op.activation)
                m.experts(*values, gate_up, down, op.down.held.start, activation, over)
            case ops.Combine():
                branch = rows(op.shared) if op.shared else None
                m.combine(out, assignments(op.results), rows(op.choices), branch, over)
            case ops.Collective():
                assert shared.communicator
                view = assignments if op.kind in BY_ASSIGNMENT else rows
                _collective(m, shared.communicator, op, view(op.out), view(op.x), over)
            case ops.CompressedAttention():
                assert op.k
                assert op.angles
                assert op.sinks
                spec, group, offset = places[op.layer]
                m.compressed_attention(
                    out, rows(op.q), rows(op.k), rows(op.angles), rows(op.back_angles),
                    _native.Cache(group, offset, 1, spec.key_dim, spec.key_dim, True, fp8),
                    op.scale, op.mask.size, checkpoint.vector(op.sinks),
                    entries(op.entry, op.entry_layer, op.ratio) if op.entry else None,
                    rows(op.chosen) if op.chosen else None, whole,
                )  # fmt: skip
            case ops.StoreEntry():
                m.store_entry(entries(op.out, op.layer, op.ratio), rows(op.x), rows(op.angles))
            case ops.Compress():
                m.compress(recurrence(op), checkpoint.vector(op.position_bias), op.ratio)
            case ops.StreamWeights():
                m.stream_weights(
                    out, rows(op.x), rows(op.logits), checkpoint.vector(op.scales),
                    checkpoint.vector(op.bias), op.x.heads, op.iterations, op.eps, op.norm_eps,
                )  # fmt: skip
            case ops.MixStreams():
                add, gates = (rows(x) if x else None for x in (op.add, op.gates))
                m.mix_streams(out, rows(op.x), rows(op.weights), add, gates, op.x.heads)
            case ops.Attention():
                k, v, angles = (rows(x) if x else None for x in (op.k, op.v, op.angles))
                sinks = checkpoint.vector(op.sinks) if op.sinks else None
                tuning = (op.tuning.scale, op.tuning.period) if op.tuning else (0.0, 1)
                spec, group, offset = places[op.layer]
                shape = spec.heads, spec.key_dim, op.out.head_dim
                layer = _native.Cache(group, offset, *shape, not spec.value_dim, fp8)
                m.attention(
                    out, rows(op.q), k, v, angles, layer, op.q.heads, op.scale, op.mask.size,
                    op.interleaved, op.skips_first, whole,
                    op.leading, op.mask.kind == "chunked", sinks, *tuning,
                    rows(op.chosen) if op.chosen else None, op.block, op.mask.bidirectional,
                )  # fmt: skip
            case ops.Indexer():
                spec, group, offset = places[op.layer]
                m.indexer(
                    out, rows(op.q), rows(op.k), rows(op.weights) if op.weights else None,
                    rows(op.angles), _native.Cache(group, offset, 1, op.k.width, 0, True, fp8),
                    op.q.heads, op.interleaved, op.leading, op.skips_first,
                    op.block, op.local_blocks, scores,
                    entries(op.k, op.layer, op.ratio) if op.ratio else None,
                )  # fmt: skip
            case ops.ShortConv():
                taps = checkpoint.vector(op.taps).reshape(op.x.width, -1).T.ravel()
                bias = checkpoint.vector(op.bias) if op.bias else None
                m.short_conv(recurrence(op), taps, bias, op.silu)
            case ops.LinearAttention():
                rates, dt_bias = np.exp(checkpoint.vector(op.a_log)), checkpoint.vector(op.dt_bias)
                skip = checkpoint.vector(op.skip) if op.skip else None
                dims = op.k.head_dim, op.v.head_dim
                m.linear_attention(recurrence(op), rates, dt_bias, skip, *dims)
            case ops.Select():
                m.select(out, rows(op.x))
            case ops.PoolRows():
                m.pool_rows(out, rows(op.x), op.maximum)
            case ops.Add():
                m.add(out, rows(op.x), operand(op.add, len(out)), op.scale)
            case ops.Clamp():
                m.clamp(out, rows(op.x), *(checkpoint.vector(v).item() for v in (op.low, op.high)))
            case ops.LoadImage() if plan.vision:
                m.load_image(out, shared.image_features, op.offset, op.adds)
            case ops.LoadImage() | ops.LoadInput():  # Native ops keep the numbers of the program's.
                m.skip()
            case ops.Scale():
                # x + (factor - 1) x, which keeps 11 bits or more of a factor from 2^-14
                m.add(out, out, out, op.factor - 1)
            case ops.StoreHidden():
                on_logits, integers = over == _native.Over.logit, op.capture == "routed_experts"
                m.store_hidden(out, shared.states, on_logits, op.offset, integers)
            case ops.LoadHidden():
                m.load_hidden(out, shared.states)
            case _:
                assert_never(op)
        if whole and not isinstance(op, ops.Attention):
            m.drop_rows(whole)
    checkpoint.adapt = None  # It would keep the device, and so the weights, after a release.
    return Lowered(m, logits, weight_bytes, buffers, states, adapters)


def _collective(
    m: _native.CpuModel,
    communicator: Communicator,
    op: ops.Collective,
    out: NDArray[np.float32],
    x: NDArray[np.float32],
    over: _native.Over,
) -> None:
    transport, group = communicator.transport, communicator.group
    kind = communicator.bind(op, out, x)

    def call(rows: int) -> int:
        kind(rows)
        return communicator.gathered

    if op.kind == "all_reduce" and isinstance(transport, SharedMemory):
        m.all_reduce(x, transport.boxes, group.start, len(group))
    else:
        m.call(call, over)


def native_activation(activation: Activation | None) -> _native.Activation:
    curve = Curve.of(activation)
    return _native.Activation(
        _native.Function[curve.function], curve.limit, curve.alpha, curve.shift
    )


def native_routing(r: Routing) -> _native.Routing:
    score, grouping = _native.RouterScore[r.score], (r.groups, r.kept_groups, r.group_best)
    return _native.Routing(r.top_k, score, r.normalize, r.scale, *grouping)


def _buffer(rows: int, width: int) -> NDArray[np.float32]:
    """Rows start on cache lines, an odd number apart, so that a tile's rows share no cache set.

    The memory is committed as it is first used.
    """
    stride = (-(-width // LINE_FLOATS) | 1) * LINE_FLOATS
    memory = np.zeros(rows * stride + LINE_FLOATS, np.float32)
    skip = -memory.ctypes.data // memory.itemsize % LINE_FLOATS
    return memory[skip : skip + rows * stride].reshape(rows, stride)
