"""The Service: the running model that HTTP and the offline Engine share."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from ferrule.core.errors import BadRequest, Overloaded, StartError, Unavailable
from ferrule.core.messages import Finish, Flush, Load, Start
from ferrule.core.plan import Plan
from ferrule.core.request import Request
from ferrule.core.settings import Settings
from ferrule.frontend.dispatch import Dispatcher
from ferrule.frontend.jobs import Job, Latency, Stats
from ferrule.frontend.meter import Meter
from ferrule.frontend.process import WorkerProcess
from ferrule.frontend.sequence import Sequence
from ferrule.frontend.stream import Stream
from ferrule.frontend.supervisor import Supervisor
from ferrule.text.detokenizer import Detokenizer
from ferrule.text.generation import end_token_ids, sampling_defaults
from ferrule.text.template import ChatTemplate
from ferrule.text.tokenizer import Tokenizer
from ferrule.weights.config import read_config
from ferrule.weights.hub import find_model, find_tokenizer

UNHEALTHY_AFTER_S = 20.0
ABORTED = Finish("abort", message="The request was aborted.")
SHUT_DOWN = Finish("abort", message="The server is shutting down.")


class Service:
    """`service = Service(settings)`, then `await service.start()`, and at last `shutdown()`.

    From `start` on, use it on that event loop's thread only.
    """

    def __init__(self, settings: Settings) -> None:
        """Spawn the worker, fetch the model and load its tokenizer. Blocks; raises StartError.

        The worker loads weights from here on, so do other slow things between this and `start`.
        """
        self.settings = settings
        self.observe: Callable[[Latency, float], None] = lambda name, seconds: None
        """Replace this to be told each latency."""
        self._refusal: str | None = "The server is still starting."
        self._meter = Meter(settings, self._observe, self._spell)
        self._dispatcher = Dispatcher(self._meter)
        worker = WorkerProcess()
        try:
            self._supervisor = Supervisor(worker, self._read_model(), self._dispatcher)
        except BaseException:
            worker.close()
            raise

    async def start(self) -> None:
        """Wait for the worker and warm it up. Raises StartError, and then leaves no process."""
        try:
            await self._supervisor.start()
            if not self.settings.skip_server_warmup:
                await self._warm_up()
        except BaseException:
            self.shutdown()
            raise
        self._refusal = None

    @property
    def plan(self) -> Plan:
        """Known from `start` on. A restarted worker may bring another."""
        return self._dispatcher.plan

    @property
    def backend(self) -> str:
        return self._supervisor.backend

    @property
    def load(self) -> Load:
        return self._dispatcher.load

    @property
    def stats(self) -> Stats:
        return self._meter.stats

    @property
    def worker_pid(self) -> int:
        return self._supervisor.worker.pid

    @property
    def healthy(self) -> bool:
        """False while the worker is down or stalled, and while draining. True when only busy."""
        worker = self._supervisor.worker
        return not self._refusal and worker.alive and worker.stalled_s < UNHEALTHY_AFTER_S

    def submit(self, jobs: list[Job]) -> Stream:
        """Start all of the jobs, or none: raises Overloaded, BadRequest or Unavailable."""
        if refusal := self._supervisor.failure or self._refusal:
            raise Unavailable(refusal)
        for job in jobs:
            if job.request_id in self._dispatcher.by_request:
                raise BadRequest(f"{job.request_id!r:.80} is the id of a running request.", "rid")
        queue = self.settings.max_queued_requests
        capacity = self.plan.seats + queue
        if len(jobs) > capacity:
            raise BadRequest(
                f"{len(jobs)} sequences can never be taken at once. The most is {capacity}: "
                "--max-running-requests plus --max-queued-requests.",
                "n",
            )
        if len(self._dispatcher.live) + len(jobs) > capacity:
            raise Overloaded(f"The request queue is full (--max-queued-requests is {queue}).")
        return self._open(jobs)

    def abort(self, request_id: str | None) -> None:
        """End a request's sequences, or with None all sequences, with Finish "abort"."""
        dispatcher = self._dispatcher
        chosen = dispatcher.live if request_id is None else dispatcher.by_request.get(request_id)
        dispatcher.end(chosen or (), ABORTED)

    def flush_cache(self) -> bool:
        """Forget the cached prefixes. Refused, with False, while sequences run or wait."""
        if self._dispatcher.live:
            return False
        self._supervisor.worker.send([Flush()])
        return True

    async def drain(self, timeout_s: float | None = None) -> None:
        """Refuse new jobs, and wait for the rest to end. Past the timeout, abort them."""
        self._refusal = SHUT_DOWN.message
        with suppress(TimeoutError):
            await asyncio.wait_for(self._dispatcher.empty.wait(), timeout_s)
        self._dispatcher.end(self._dispatcher.live, SHUT_DOWN)

    async def failure(self) -> str:
        """Wait until the worker cannot be started again, and say why. The Service is then done."""
        await self._supervisor.failed.wait()
        assert self._supervisor.failure
        return self._supervisor.failure

    def shutdown(self) -> None:
        """Abort everything and end the worker. Safe before `start`, and safe to repeat."""
        self._refusal = SHUT_DOWN.message
        self._supervisor.stop()
        self._dispatcher.end(self._dispatcher.live, SHUT_DOWN)

    def _read_model(self) -> Start:
        settings = self.settings
        weights = settings.load_format != "dummy"
        cache = settings.download_dir
        self.folder = find_model(settings.model_path, settings.revision, cache, weights)
        self.config = read_config(self.folder, settings.json_model_override_args)
        from_model = settings.sampling_defaults == "model"
        self.sampling_defaults = sampling_defaults(self.folder) if from_model else {}
        self.tokenizer: Tokenizer | None = None
        self.template: ChatTemplate | None = None
        if not settings.skip_tokenizer_init:
            self.tokenizer = Tokenizer(find_tokenizer(settings, self.folder))
            self.template = ChatTemplate(self.tokenizer, settings.chat_template)
        self.end_tokens = end_token_ids(self.folder, self.config, self.tokenizer)
        # The worker's watchdog allows no download.
        if self.tokenizer:
            settings = replace(settings, tokenizer_path=str(self.tokenizer.folder))
        if name := settings.speculative_draft_model_path:
            draft = find_model(name, settings.speculative_draft_model_revision, cache, weights)
            settings = replace(settings, speculative_draft_model_path=str(draft))
        return Start(
            settings,
            str(self.folder),
            str(self.tokenizer.folder) if self.tokenizer else None,
            self.tokenizer.size if self.tokenizer else None,
            self.end_tokens,
        )

    async def _warm_up(self) -> None:
        """Prove that a step runs, and keep that out of the log and the metrics."""
        quiet = replace(self.settings, log_requests=False)
        self._dispatcher.meter = Meter(quiet, lambda name, seconds: None, self._spell)
        with self._open([Job("warm-up", Request([0], max_new_tokens=1))]) as stream:
            (delta,) = await stream.collect()
        self._dispatcher.meter = self._meter
        if delta.finish and delta.finish.message:
            raise StartError(f"The warm-up request failed: {delta.finish.message}")

    def _open(self, jobs: list[Job]) -> Stream:
        sequences = [Sequence(job, i, self._detokenizer(job)) for i, job in enumerate(jobs)]
        dispatcher, interval = self._dispatcher, self.settings.stream_interval
        stream = Stream(sequences, interval, abort=lambda group: dispatcher.end(group, ABORTED))
        dispatcher.add(sequences)
        return stream

    def _detokenizer(self, job: Job) -> Detokenizer | None:
        if not self.tokenizer:
            return None
        skip, keep = job.text.skip_special_tokens, job.text.keep_special
        return Detokenizer(self.tokenizer, job.request.prompt, skip, keep)

    def _observe(self, latency: Latency, seconds: float) -> None:
        self.observe(latency, seconds)

    def _spell(self, tokens: list[int]) -> str | list[int]:
        return (
            self.tokenizer.decode(tokens, skip_special_tokens=False) if self.tokenizer else tokens
        )
