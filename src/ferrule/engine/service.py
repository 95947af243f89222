"""The Service: the running model that HTTP and the offline Engine share."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, closing
from operator import attrgetter

from msgspec.structs import astuple, replace

from ferrule.config.mesh import mesh_of
from ferrule.config.settings import Settings
from ferrule.engine.disagg.exports import Exporter
from ferrule.engine.disagg.imports import Import, Importer
from ferrule.engine.dispatch import Dispatcher
from ferrule.engine.input.jobs import SHUT_DOWN, Job
from ferrule.engine.model_files import Checkpoint
from ferrule.engine.output.state import Sequence, Transfer
from ferrule.engine.output.stream import Stream
from ferrule.engine.process import WorkerProcess
from ferrule.engine.router import Lane, Router
from ferrule.engine.stats import Meter, Stats
from ferrule.engine.supervisor import Supervisor
from ferrule.protocol.messages import Finish, Flush, Load
from ferrule.protocol.plan import Plan
from ferrule.protocol.request import Request
from ferrule.protocol.step import Traffic
from ferrule.utils.errors import BadRequest, Overloaded, StartError, Unavailable
from ferrule.utils.system import free_memory_bytes

UNHEALTHY_AFTER_S = 20.0
ABORTED = Finish("abort", message="The request was aborted.")
_by_context = attrgetter("context_length")


class Service:
    """`service = Service(settings)`, then `await service.start()`, and at last `shutdown()`.

    From `start` on, use it on that event loop's thread only.
    """

    def __init__(self, settings: Settings) -> None:
        """Spawn the worker, fetch the model and load its tokenizer. Blocks; raises StartError.

        The worker loads weights from here on, so do other slow things between this and `start`.
        """
        self.settings = settings
        self.stats = Stats()
        self._refusal: str | None = "The server is still starting."
        mesh = mesh_of(settings)
        if settings.node_rank:
            raise StartError("Only `ferrule serve` can be a host with a --node-rank above 0.")
        self._router = Router(mesh.replicas, mesh.groups, not settings.disable_radix_cache)
        self.exporter: Exporter | None = None
        decodes = settings.disaggregation_mode == "decode"
        self._importer = Importer(settings, self.stats.transfers) if decodes else None
        with ExitStack() as undo:
            if settings.disaggregation_mode == "prefill":
                self.exporter = undo.enter_context(closing(Exporter(self)))
            workers = [undo.enter_context(closing(WorkerProcess())) for _ in range(mesh.replicas)]
            self.checkpoint = checkpoint = Checkpoint(settings)
            self.meter = Meter(settings, self.stats, checkpoint.tokenizer)
            self._dispatchers = [Dispatcher(self.meter) for _ in workers]
            host_bytes = free_memory_bytes() if mesh.replicas > 1 else 0
            self._supervisors = [
                Supervisor(worker, checkpoint.start_message(n, host_bytes), self._dispatchers[n])
                for n, worker in enumerate(workers)
            ]
            undo.pop_all()

    async def start(self) -> None:
        """Wait for the worker and warm it up. Raises StartError, and then leaves no process."""
        try:
            await asyncio.gather(*(supervisor.start() for supervisor in self._supervisors))
            if not self.settings.skip_server_warmup:
                await self._warm_up()
        except BaseException:
            self.shutdown()
            raise
        self._refusal = None
        if self.exporter:
            self.exporter.start()

    @property
    def plan(self) -> Plan:
        """Known from `start` on. A restarted worker may bring another."""
        return min((dispatcher.plan for dispatcher in self._dispatchers), key=_by_context)

    @property
    def lanes(self) -> list[Lane]:
        return self._router.lanes

    @property
    def pool_tokens(self) -> int:
        """Over all replicas and groups."""
        return sum(map(self.pool_tokens_of, self.lanes))

    def pool_tokens_of(self, lane: Lane) -> int:
        """Within the size of any memory pool."""
        dispatcher = self._dispatchers[lane.replica]
        pages = dispatcher.load.usable_pages or dispatcher.plan.usable_pages
        return pages * dispatcher.plan.kv.page_size

    def load_of(self, lane: Lane) -> Load:
        loads = self._dispatchers[lane.replica].group_loads
        return loads[lane.group] if loads else Load()

    @property
    def traffic(self) -> list[Traffic | None]:
        """For each replica."""
        return [dispatcher.traffic for dispatcher in self._dispatchers]

    @property
    def backend(self) -> str:
        return self._supervisors[0].backend

    @property
    def load(self) -> Load:
        return Load(*map(sum, zip(*(astuple(d.load) for d in self._dispatchers), strict=True)))

    @property
    def worker_pid(self) -> int:
        return self._supervisors[0].worker.pid

    @property
    def healthy(self) -> bool:
        """False while every worker is down or stalled, and while draining. True when only busy."""
        return not self._refusal and bool(self._open_lanes())

    def submit(self, jobs: list[Job], transfer: Transfer | None = None) -> Stream:
        """Start all of the jobs, or none: raises Overloaded, BadRequest or Unavailable."""
        if refusal := self._failure() or self._refusal:
            raise Unavailable(refusal)
        for job in jobs:
            if any(job.request_id in dispatcher.by_request for dispatcher in self._dispatchers):
                raise BadRequest(f"{job.request_id!r:.80} is the id of a running request.", "rid")
        queue = self.settings.max_queued_requests
        capacity = self.plan.seats * len(self.lanes) + queue
        if len(jobs) > capacity:
            raise BadRequest(
                f"{len(jobs)} sequences can never be taken at once. The most is {capacity}: "
                "--max-running-requests plus --max-queued-requests.",
                "n",
            )
        if self._live() + len(jobs) > capacity:
            raise Overloaded(f"The request queue is full (--max-queued-requests is {queue}).")
        return self._open(jobs, transfer)

    def abort(self, request_id: str | None) -> None:
        """End a request's sequences, or with None all sequences, with Finish "abort"."""
        if self.exporter and request_id:
            for transfer_id in self.exporter.rooms.transfers_of(request_id):
                self.abort(transfer_id)
        for d in self._dispatchers:
            d.end(d.live if request_id is None else d.by_request.get(request_id, ()), ABORTED)

    def flush_cache(self) -> bool:
        """Forget the cached prefixes. Refused, with False, while sequences run or wait."""
        if self._live():
            return False
        self._router.flush()
        for supervisor in self._supervisors:
            supervisor.worker.send([Flush()])
        return True

    async def drain(self) -> None:
        """Refuse new jobs, and wait for the rest to end. `shutdown` cuts the wait short."""
        self._refusal = SHUT_DOWN.message
        for dispatcher in self._dispatchers:
            await dispatcher.empty.wait()
        if self.exporter:
            await self.exporter.drain()

    async def failure(self) -> str:
        """Wait until a worker cannot be started again, and say why. The Service is then done."""
        waits = [asyncio.create_task(supervisor.failed.wait()) for supervisor in self._supervisors]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        return self._failure()

    def shutdown(self) -> None:
        """Fail every sequence and end the worker. Safe before `start`, and safe to repeat."""
        self._refusal = SHUT_DOWN.message
        if self.exporter:
            self.exporter.close()
        for supervisor, dispatcher in zip(self._supervisors, self._dispatchers, strict=True):
            supervisor.stop()
            dispatcher.end(dispatcher.live, SHUT_DOWN)

    def _live(self) -> int:
        return sum(len(dispatcher.live) for dispatcher in self._dispatchers)

    def _failure(self) -> str:
        return next((s.failure for s in self._supervisors if s.failure), "")

    def _open_lanes(self) -> list[Lane]:
        well = [
            s.asleep or (s.worker.alive and s.worker.stalled_s < UNHEALTHY_AFTER_S)
            for s in self._supervisors
        ]
        return [lane for lane in self.lanes if well[lane.replica]]

    async def _warm_up(self) -> None:
        """Prove that a step runs, and keep that out of the log and the metrics."""
        unread = Meter(replace(self.settings, log_requests=False), Stats())
        for dispatcher in self._dispatchers:
            dispatcher.meter = unread
        request = Request([0], max_new_tokens=1)
        jobs = [Job("warm-up", request, lane=number) for number in range(len(self.lanes))]
        with self._open(jobs) as stream:
            deltas = await stream.collect()
        for dispatcher in self._dispatchers:
            dispatcher.meter = self.meter
        for delta in deltas:
            if delta.finish and delta.finish.message:
                raise StartError(f"The warm-up request failed: {delta.finish.message}")

    def _open(self, jobs: list[Job], transfer: Transfer | None = None) -> Stream:
        sequences, plan, lanes = [], self.plan, self._open_lanes() or self.lanes
        for index, job in enumerate(jobs):
            allowed = lanes if job.lane is None else [self.lanes[job.lane]]
            lane = self._router.assign(job.request, plan, allowed)
            sequence = Sequence(job, index, lane, self.checkpoint.detokenizer(job))
            importer, source = self._importer, job.bootstrap
            sequence.transfer = Import(importer, source) if importer and source else transfer
            sequences.append(sequence)
        stream = Stream(sequences, self.settings.stream_interval, self._abort)
        for dispatcher, own in self._by_replica(sequences):
            dispatcher.add(own)
        return stream

    def _abort(self, sequences: list[Sequence]) -> None:
        for dispatcher, own in self._by_replica(sequences):
            dispatcher.end(own, ABORTED)

    def _by_replica(self, sequences: list[Sequence]) -> Iterator[tuple[Dispatcher, list[Sequence]]]:
        for number, dispatcher in enumerate(self._dispatchers):
            if own := [sequence for sequence in sequences if sequence.lane.replica == number]:
                yield dispatcher, own
