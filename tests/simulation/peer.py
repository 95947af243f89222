"""The other server of each transfer, as slow and as unreliable as a seed makes it."""

from ferrule.protocol.messages import Arrived, Sent
from tests.simulation.executor import POISON, prefix_hashes


class Peer:
    def __init__(self, rig):
        self.rig, self.size = rig, rig.plan.kv.page_size
        self.free = list(range(rig.plan.transfers.staging_buffers)) if rig.plan.transfers else []
        self.importing = {}  # each sequence's next page
        self.exporting = {}
        self.unsent = []

    @property
    def busy(self):
        return bool(self.importing or self.unsent)

    def pages(self, sequence_id):
        """All that the sequence's transfer holds."""
        hashes = prefix_hashes(self.rig.clients[sequence_id].request)
        length, size = len(hashes) - 1, self.size
        return [
            [value + part for value in hashes[1 + index * size :][:size] or [hashes[-2]]]
            for index, part in self.rig.plan.transfer_order(length)
        ]

    def hear(self, report):
        self.free += report.freed
        for update in report.updates:
            if update.wants is not None:
                self.importing[update.sequence_id] = update.wants
                self.rig.seen["import after a cache hit"] += update.wants > 0
            pages = self.pages(update.sequence_id) if update.staging_buffers else []
            for staging_buffer in update.staging_buffers:
                expected = pages[self.exporting[update.sequence_id]]
                assert (
                    self.rig.executor.staging_buffers[staging_buffer][: len(expected)] == expected
                ), "wrong export"
                self.exporting[update.sequence_id] += 1
            self.unsent += update.staging_buffers
            if update.staging_buffers and self.rig.in_flight(update.sequence_id):
                self.rig.seen["export amid a prefill"] += 1
            if update.staging_buffers and update.finish:
                assert self.exporting[update.sequence_id] == len(pages)

    def act(self, rng):
        handle = self.rig.scheduler.handle
        if self.unsent and rng.random() < 0.6:
            handle(Sent(self.unsent))
            self.unsent = []
        for sequence_id, page in list(self.importing.items()):
            pages = self.pages(sequence_id)[page:]
            staging_buffers = [
                self.free.pop() for _ in pages[: min(rng.randint(0, 3), len(self.free))]
            ]
            for staging_buffer, kv in zip(staging_buffers, pages, strict=False):
                self.rig.executor.staging_buffers[staging_buffer] = kv + [POISON] * (
                    self.size - len(kv)
                )
            handle(Arrived(sequence_id, staging_buffers, complete=not pages))
            self.importing[sequence_id] += len(staging_buffers)
            self.rig.seen["pages after an abort"] += (
                bool(staging_buffers) and sequence_id not in self.rig.live
            )
            if not pages or sequence_id not in self.rig.live:
                del self.importing[sequence_id]
