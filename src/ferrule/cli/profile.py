"""`ferrule profile`: a table of where a step's time goes on the native executor."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

from msgspec import structs

from ferrule.cli.parser import SettingsParser
from ferrule.config.flags import Flag
from ferrule.utils.errors import StartError

if TYPE_CHECKING:
    from ferrule.tools.profile import Line

# Sequences, tokens before the step, and tokens in it, for each.
SHAPES = {
    "decode": (1, 64, 1),
    "long": (1, 4096, 1),
    "batch": (32, 160, 1),
    "prefill": (1, 0, 1024),
}
SECONDS = Flag("", "How long to time each step.", name="seconds", type=float, low=0, high=3600)


def run(arguments: Sequence[str]) -> None:
    parser = SettingsParser("profile", "Show where a step's time goes on the CPU, op by op.")
    parser.add_argument("--step", choices=SHAPES, action="append", help="Only these steps.")
    parser.add_flag(SECONDS, "X", default=2.0)
    settings, own = parser.parse(arguments)
    if settings.device == "cuda" or settings.executor == "torch":
        raise StartError("`ferrule profile` times the native executor; a GPU has `make gpu-check`.")

    import numpy as np

    from ferrule.backends.cpu.executor import CpuExecutor
    from ferrule.runner.files import fetch_model
    from ferrule.tools.limits import Limits, measure_limits
    from ferrule.tools.profile import ProfileShape, make_step, median_time, profile
    from ferrule.worker.load import load_backend

    native = structs.replace(settings, executor="native")
    folder = fetch_model(native)
    executor = load_backend(native, folder, None, np.zeros(1, np.uint64))
    assert isinstance(executor, CpuExecutor)
    executor.enter_thread()
    device, kernels = executor.shared.device, executor.kernels
    print(executor.description)
    after = measure_limits(device, kernels)
    for name in own.step or SHAPES:
        sequences, context, rows = SHAPES[name]
        context = max(0, min(context, executor.plan.context_length - rows - 1))
        shape = ProfileShape(name, sequences, context, rows)
        time = median_time(executor, make_step(executor, shape), own.seconds)
        # A virtual core halves its rate whenever the host gives its other hardware thread work.
        before, after = after, measure_limits(device, kernels)
        ranges = [sorted(pair) for pair in zip(astuple(before), astuple(after), strict=True)]
        lines = profile(executor, shape, Limits(*(high for _, high in ranges)), time)
        rate = sequences * rows / sum(line.seconds for line in lines.values())
        print(f"\n{name}: {sequences} x {rows} tokens after {context}, {rate:.1f} tokens/s")
        read, floats, integers = (f"{low / 1e9:.0f} to {high / 1e9:.0f}" for low, high in ranges)
        print(f"Limits around it: {read} GB/s, {floats} GFLOP/s, {integers} GOP/s.")
        print("\n".join(_table(lines)))
    executor.close()


def _table(lines: dict[str, "Line"]) -> Iterator[str]:
    from ferrule.tools.profile import Line

    total = Line(*map(sum, zip(*(vars(line).values() for line in lines.values()), strict=True)))
    yield f"{'op':<24}{'ms':>9}{'time':>6}{'MB':>8}{'GB/s':>7}{'GFLOP/s':>9}{'of limit':>10}"
    for name, line in [*sorted(lines.items(), key=lambda item: -item[1].seconds), ("all", total)]:
        text = f"{name:<24}{line.seconds * 1e3:>9.2f}{line.seconds / total.seconds:>6.0%}"
        if line.least_seconds:
            text += (
                f"{line.read_bytes / 1e6:>8.1f}{line.read_bytes / line.seconds / 1e9:>7.1f}"
                f"{line.operations / line.seconds / 1e9:>9.0f}"
                f"{line.least_seconds / line.seconds:>10.0%}"
            )
        yield text
