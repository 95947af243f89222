"""Show how the native executor scales with threads: python benchmarks/threads.py sweep|count MODEL.

`sweep` times steps on 1, 2, 4, ... threads, up to this machine's cores. `count` needs only one
core: it cuts each op as for many threads, times every task, and replays the pool's schedule.
Both take `ferrule serve`'s flags.
"""

import heapq
import math
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass

import numpy as np
from msgspec.structs import replace

from ferrule.backends.cpu.executor import CpuExecutor
from ferrule.cli.parser import SettingsParser
from ferrule.cli.profile import SHAPES
from ferrule.config.settings import Settings
from ferrule.protocol.step import Step
from ferrule.runner.files import fetch_model
from ferrule.tools.limits import Limits
from ferrule.tools.profile import (
    ProfileShape,
    StepTime,
    make_step,
    median_time,
    op_name,
    profile,
    time_step,
)
from ferrule.utils.system import running_on, usable_cpus
from ferrule.worker.load import load_backend

GROUP = 8  # as in csrc/pool.cpp
ONCE_A_STEP = ("embed", "angles", "select", "head", "rest")


@dataclass
class Count:
    """The ops of one name. A barrier ends each job that has more than one task."""

    barriers: float = 0
    tasks: float = 0
    serial_s: float = 0
    one_thread_s: float = 0
    all_threads_s: float = 0


def makespan(seconds: Sequence[float], threads: int) -> float:
    """When a job ends, if the threads take its tasks as the pool's do, and at no cost."""
    starts = [-(-len(seconds) * thread // threads) for thread in range(threads + 1)]
    stretches = [deque(seconds[starts[t] : starts[t + 1]]) for t in range(threads)]
    distances = [*range(1, GROUP), *range(GROUP, 2 * threads, GROUP)]
    free = [(0.0, thread) for thread in range(threads) if stretches[thread]]
    now = 0.0
    while free:
        now, thread = heapq.heappop(free)
        others = (stretches[thread ^ d] for d in distances if thread ^ d < threads)
        if stretches[thread]:
            heapq.heappush(free, (now + stretches[thread].popleft(), thread))
        elif other := next(filter(None, others), None):
            heapq.heappush(free, (now + other.pop(), thread))
    return now


def count_step(executor: CpuExecutor, step: Step, barrier_s: float, runs: int) -> dict[str, Count]:
    """Each task, and each op's work outside tasks, counts with its least time in so many runs."""
    device, logs, outside = executor.shared.device, [], []
    for _ in range(runs):
        device.start_task_log()
        total, op_seconds = time_step(executor, step)
        logs.append(device.finish_task_log())
        left = [*op_seconds, total - sum(op_seconds)]
        for op, seconds in logs[-1]:
            left[op] -= sum(seconds)
        outside.append(left)

    names = [*map(op_name, executor.program.ops), "rest"]
    counts: defaultdict[str, Count] = defaultdict(Count)

    def add_serial(name: str, seconds: float) -> None:
        counts[name].serial_s += seconds
        counts[name].one_thread_s += seconds
        counts[name].all_threads_s += seconds

    for name, took in zip(names, np.min(outside, axis=0), strict=True):
        add_serial(name, took)
    for job in zip(*logs, strict=True):
        name, seconds = names[job[0][0]], np.min([run for _, run in job], axis=0).tolist()
        if len(seconds) <= 1:
            add_serial(name, sum(seconds))
            continue
        counts[name].barriers += 1
        counts[name].tasks += len(seconds)
        counts[name].one_thread_s += sum(seconds)
        counts[name].all_threads_s += makespan(seconds, device.threads) + barrier_s
    return counts


def count_table(counts: dict[str, Count], threads: int, repeats: dict[str, int]) -> Iterator[str]:
    rows = {name: np.array(astuple(op)) * repeats[name] for name, op in counts.items()}
    rows = dict(sorted(rows.items(), key=lambda row: -row[1][-1]))
    rows["all"] = np.sum(list(rows.values()), axis=0)
    heads = "barriers", "tasks", "serial µs", "µs on 1", f"µs on {threads}", "efficiency"
    yield f"{'op':<12}" + "".join(f"{head:>11}" for head in heads)
    for name, (barriers, tasks, serial, one, many) in rows.items():
        cells = barriers, tasks, serial * 1e6, one * 1e6, many * 1e6
        figures = "".join(f"{cell:>11.0f}" for cell in cells)
        yield f"{name:<12}{figures}{one / many / threads:>11.0%}"


@contextmanager
def loaded(settings: Settings, threads: int) -> Iterator[CpuExecutor]:
    native = replace(settings, executor="native", cpu_threads=threads)
    executor = load_backend(native, fetch_model(native), None, np.zeros(1, np.uint64))
    assert isinstance(executor, CpuExecutor)
    with closing(executor):
        executor.enter_thread()
        yield executor


def sweep(settings: Settings, shapes: list[ProfileShape]) -> None:
    cpus = usable_cpus()[: settings.cpu_threads]
    alone: dict[str, float] = {}
    print(f"{'threads':>7}  {'step':<8}{'tokens/s':>10}{'speed-up':>10}{'efficiency':>12}")
    for threads in sorted({len(cpus), *(2**n for n in range(len(cpus).bit_length()))}):
        # Threads that fill the affinity mask are pinned and placed, as a server's are.
        with running_on(cpus[:threads]), loaded(settings, threads) as executor:
            for shape in shapes:
                seconds = median_time(executor, make_step(executor, shape), 1).seconds
                gain = alone.setdefault(shape.name, seconds) / seconds
                rate = shape.sequences * shape.rows / seconds
                print(f"{threads:>7}  {shape.name:<8}{rate:>10.1f}{gain:>10.2f}", end="")
                print(f"{gain / threads:>12.0%}")


def count(settings: Settings, shapes: list[ProfileShape], own: Namespace) -> None:
    threads, barrier_s = settings.cpu_threads or 64, own.barrier_us / 1e6
    with loaded(settings, threads) as executor:
        for shape in shapes:
            counts = count_step(executor, make_step(executor, shape), barrier_s, own.runs)
            repeats = {name: 1 if name in ONCE_A_STEP else own.repeat for name in counts}
            print(f"\n{shape.name}, counted for {threads} threads, {own.barrier_us} µs a barrier")
            print("\n".join(count_table(counts, threads, repeats)))

            # So many cores could read faster than their memory delivers.
            no_time = StepTime(0, [0] * len(executor.program.ops))
            memory_only = Limits(own.memory_gb_s * 1e9, math.inf, math.inf)
            reading_s = step_s = 0.0
            for name, line in profile(executor, shape, memory_only, no_time).items():
                op = counts[name]
                waiting_s = op.serial_s + op.barriers * barrier_s
                reading_s += repeats[name] * line.least_seconds
                step_s += repeats[name] * max(op.all_threads_s, line.least_seconds + waiting_s)
            print(
                f"With {own.memory_gb_s:g} GB/s of memory, it takes {step_s * 1e6:.0f} µs "
                f"and uses {reading_s / step_s:.0%} of that bandwidth."
            )


def main() -> None:
    parser = SettingsParser("threads", __doc__)
    parser.prog = "benchmarks/threads.py sweep|count"
    parser.add_argument("--step", choices=SHAPES, action="append", help="Only these steps.")
    parser.add_argument("--barrier-us", type=float, default=2, help="count: a barrier's cost.")
    parser.add_argument("--memory-gb-s", type=float, default=400, help="count: its bandwidth.")
    parser.add_argument("--repeat", type=int, default=1, help="count: each layer so many times.")
    parser.add_argument("--runs", type=int, default=3, help="count: timings of each task.")
    mode, *arguments = sys.argv[1:] or [""]
    if mode not in ("sweep", "count"):
        sys.exit(__doc__)
    settings, own = parser.parse(arguments)
    shapes = [ProfileShape(name, *SHAPES[name]) for name in own.step or ("decode", "prefill")]
    if mode == "sweep":
        sweep(settings, shapes)
    else:
        count(settings, shapes, own)


if __name__ == "__main__":
    main()
