"""The one loop that joins the scheduler and the executor."""

from collections import deque
from collections.abc import Callable
from typing import NoReturn

from ferrule.protocol.controls import discards_kv
from ferrule.protocol.executor import ControlError, Executor
from ferrule.protocol.messages import Abort, ControlDone, Flush, Report, RunControl
from ferrule.protocol.step import Step, StepOutput
from ferrule.scheduler.scheduler import Scheduler
from ferrule.worker.grammars import Grammars
from ferrule.worker.link import Link
from ferrule.worker.pool_resizer import PoolResizer
from ferrule.worker.storage import StorageThreads

WAKE_S = 0.05


def serve(
    link: Link,
    scheduler: Scheduler,
    executor: Executor,
    grammars: Grammars,
    resizer: PoolResizer | None,
    heartbeat: memoryview,
    overlap: bool,
    storage: StorageThreads | None = None,
) -> NoReturn:
    """Run steps until the link closes. With overlap, step n+1 starts before n is committed."""
    running: Callable[[], StepOutput] | None = None
    controls: deque[RunControl] = deque()
    load = scheduler.load
    wait, timeout_s = False, None

    def send(report: Report) -> None:
        if len(scheduler.groups) > 1:
            report.group_loads = [group.load for group in scheduler.groups]
        link.send(report)

    while True:
        if wait and (scheduler.awaits_peer or grammars.in_use):
            # Wake often while a peer, a disk or a mask is awaited, or the watchdog restarts us.
            timeout_s = WAKE_S
        for event in grammars.screen(link.receive(wait, timeout_s)):
            if isinstance(event, RunControl):
                controls.append(event)
            else:
                scheduler.handle(event)
        while controls:
            if discards_kv(controls[0].control):
                if not scheduler.idle:  # Its sequences were taken back; their last step runs.
                    break
                scheduler.handle(Flush())
            link.send(_run_control(executor, controls.popleft()))
        if storage:
            storage.exchange()
        heartbeat[0] += 1
        timeout_s = resizer.tend() if resizer else None
        step = scheduler.next_step() if overlap or not running else None
        if storage:
            storage.start_jobs()
        if notices := scheduler.take_notices():
            send(notices)
        if step:
            if step.new_sequences or step.encodes:
                # Sent first, so that the front end knows which sequences ran if the step crashes.
                send(Report([], load := scheduler.load, _admitted(step)))
            executor.execute(step)
        if running:
            report = scheduler.commit(output := running())
            send(report)
            load = report.load
            grammars.advance(report.updates, output.seconds)
        wait = not (step or running)
        running = executor.sample(*grammars.masks(step)) if step else None
        endings = grammars.take_endings()
        for update in endings:
            scheduler.handle(Abort(update.sequence_id))
        if endings or (wait and scheduler.load != load):
            send(Report(endings, load := scheduler.load))


def _run_control(executor: Executor, event: RunControl) -> ControlDone:
    try:
        executor.control(event.control).result()
    except ControlError as error:
        return ControlDone(str(error))
    return ControlDone()


def _admitted(step: Step) -> list[int]:
    req_indices = {new.req_index for new in step.new_sequences}
    new = [seq.sequence_id for seq in step.scheduled if seq.req_index in req_indices]
    return new + [encode.sequence_id for encode in step.encodes]
