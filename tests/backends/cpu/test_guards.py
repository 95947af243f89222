"""No Python call can make the native code touch memory that is not its own."""

import gc

import numpy as np
import pytest

from ferrule.backends.cpu import _native, kernels, packing
from ferrule.utils.errors import StartError
from tests.backends.cpu.rig import Rig, run


@pytest.fixture
def rig():
    rig = Rig("portable", rows=20, pages=4)
    rig.admit(30)
    return rig


@pytest.mark.parametrize(
    ("scheduled", "rule"),
    [
        ([run(1, [0], req_index=20)], "index is outside"),
        ([run(1, [0], req_index=-1)], "index is outside"),
        ([run(1, [0], req_index=1)], "known tokens"),
        ([run(1, [0]), run(1)], "scheduled twice"),
        ([run(0, [0])], "known tokens"),
        ([run(2**31 - 1, [0])], "known tokens"),
        ([run(21, [0, 1])], "more rows"),
        ([run(17, [0])], "passes its pages"),
        ([run(16, [0], tree=[(0, -1)])], "passes its pages"),
        ([run(1, [4])], "outside the pool"),
        ([run(1, [-2])], "outside the pool"),
        ([run(1, [-1])], "is missing"),
        ([run(1, [0] * 257)], "more pages"),
        ([], "empty"),
        ([run(1, [0], sample=True)], "cannot sample"),
        ([run(2, [0], scored=1)], "cannot score"),
        ([run(1, [0], tree=[(8, -1)])], "vocabulary"),
        ([run(1, [0], tree=[(0, 0)])], "before its parent"),
    ],
)
def test_a_step_outside_the_plan_is_refused_and_changes_nothing(rig, scheduled, rule):
    with pytest.raises(ValueError, match=rule):
        rig.step(*scheduled)

    assert rig.step(run(20, [0, 1])) == [([], [], [])]


@pytest.mark.parametrize(
    ("nodes", "rule"),
    [
        ({1: 0}, "no such node"),
        ({0: 3}, "no such node"),
        ({0: -1}, "no such node"),
        ({0: 0}, "not the next"),  # another token
        ({0: 2}, "not the next"),  # a grandchild
    ],
)
def test_only_the_next_node_on_the_path_can_be_accepted(rig, nodes, rule):
    rig.admit(5)
    rig.logits[:, 3] = 1
    rig.step(run(5, [0], sample=True, tree=[(4, -1), (3, -1), (3, 1)]))

    with pytest.raises(ValueError, match=rule):
        rig.cpu_model.accept(nodes, {})

    assert [rig.cpu_model.accept({0: node}, {}) for node in (1, 2)] == [[([3], [], [])]] * 2
    with pytest.raises(ValueError, match="no tree to add to"):
        rig.step(run(0, tree=[(0, 2)]))


def test_a_tree_grows_only_within_its_pages(rig):
    rig.forward(run(14, [0], tree=[(1, -1)]))
    rig.cpu_model.top_logits(1)
    rig.forward(run(0, tree=[(1, 0)]))

    assert rig.cpu_model.top_logits(2)[0] == [[0, 1]]
    with pytest.raises(ValueError, match="passes its pages"):
        rig.forward(run(0, tree=[(1, 1)]))
    with pytest.raises(ValueError, match="each slot needs a state"):
        rig.cpu_model.load_hidden(rig.buffer(4), np.zeros((63, 4), np.uint16))


@pytest.mark.parametrize(
    "fields",
    [
        {"tokens": [8]},
        {"tokens": [-1]},
        {"tokens": []},
        {"tokens": [0] * 4097},
        {"prompt_length": 2},
        {"cached": 1},
        {"bias_ids": [8], "biases": [1]},
        {"bias_ids": [1]},
        {"stop_ids": [8]},
        {"named": [8]},
        {"named": [0] * 129},
        {"top": 129},
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_an_admission_outside_the_plan_is_refused(rig, fields):
    rig.admit(1, req_index=1, **fields)

    with pytest.raises(ValueError, match=r"\w+"):
        rig.step(run(1, [0]))


def test_buffers_and_weights_of_the_wrong_size_are_refused(rig):
    weight = rig.device.pack(_native.Format.float32, 3, [np.zeros((5, 12), np.uint8)])

    for out, x in [
        (rig.buffer(4), rig.buffer(3)),
        (rig.buffer(5), rig.buffer(2)),
        (rig.buffer(5)[:19], rig.buffer(3)),
        (rig.buffer(10)[:, ::2], rig.buffer(3)),
        (rig.buffer(5)[::-1], rig.buffer(3)),
    ]:
        with pytest.raises(ValueError, match=r"widths|buffer"):
            rig.cpu_model.linear(out, x, weight)
    with pytest.raises(ValueError, match="widths"):
        rig.cpu_model.embed(rig.buffer(3), weight, 1.0, first=-(2**30))
    with pytest.raises(ValueError, match="wrong shape"):
        rig.device.pack(_native.Format.float32, 4, [np.zeros((5, 12), np.uint8)])
    with pytest.raises(ValueError, match="mask"):
        rig.step(run(1, [0]), masks={0: np.zeros(0, np.int32)})


def test_the_model_keeps_its_weights_and_buffers_alive(rig):
    out = rig.buffer(1)
    ones = np.ones((1, 50_000), np.float32)
    weight = _native.Device([-1]).pack(_native.Format.float32, 50_000, [ones.view(np.uint8)])
    rig.cpu_model.linear(out, ones.repeat(20, 0), weight)
    del weight
    gc.collect()

    rig.step(run(1, [0]))

    assert out[0, 0] == 50_000


@pytest.mark.parametrize("name", _native.kernel_sets())
def test_each_kernel_set_passes_its_self_test_and_can_be_forced(name, monkeypatch):
    monkeypatch.setenv("FERRULE_KERNELS", name)

    assert kernels.choose_kernels() == name


@pytest.mark.parametrize("op", range(12))
@pytest.mark.parametrize("factor", [0, np.nan])
def test_a_kernel_set_that_gets_one_row_of_one_op_wrong_is_passed_over(monkeypatch, op, factor):
    right = kernels._probe("portable")
    wrong = right.copy()
    wrong[op, 20] *= factor
    monkeypatch.setattr(_native, "kernel_sets", lambda: ["broken", "portable"])
    monkeypatch.setattr(kernels, "_probe", {"portable": right, "broken": wrong}.get)

    assert kernels.choose_kernels() == "portable"


@pytest.mark.parametrize("product", range(1, 12))
def test_a_kernel_set_whose_bits_depend_on_the_batch_is_passed_over(monkeypatch, product):
    native = _native.CpuModel

    class UnevenModel:
        """The portable kernels, but for the last bit of one product when a row runs alone."""

        def __init__(self, device, name, *rest):
            self.real, self.name, self.outs = native(device, "portable", *rest), name, []

        def __getattr__(self, name):
            return getattr(self.real, name)

        def linear(self, out, *rest):
            self.outs.append(out)
            self.real.linear(out, *rest)

        def forward(self, *step):
            self.real.forward(*step)
            if self.name == "uneven" and rows == [1]:
                self.outs[product][0, 0] = np.nextafter(self.outs[product][0, 0], np.inf)

    def note_rows(req_index, count, *rest):
        rows[:] = [count]
        return native_run(req_index, count, *rest)

    rows, native_run = [], _native.ScheduledSequence
    monkeypatch.delenv("FERRULE_KERNELS", raising=False)
    monkeypatch.setattr(_native, "ScheduledSequence", note_rows)
    monkeypatch.setattr(_native, "CpuModel", UnevenModel)
    monkeypatch.setattr(kernels, "pack", lambda *how: packing.pack(*how[:4]))
    monkeypatch.setattr(_native, "kernel_sets", lambda: ["uneven", "even", "portable"])

    assert kernels.choose_kernels() == "even"


def test_forcing_a_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("FERRULE_KERNELS", "abacus")

    with pytest.raises(StartError, match=r"abacus.*portable"):
        kernels.choose_kernels()
