"""Stands in for the worker's grammars: some masks come after their step, and some too late."""


class LateMasks:
    def __init__(self, rig):
        self.rig = rig
        self.rng, self.rate = None, 0
        self.due = {}  # the turn at which each awaited mask is there, by sequence id

    def arrive(self):
        for sequence_id, turn in list(self.due.items()):
            if sequence_id not in self.rig.live:
                del self.due[sequence_id]
            elif turn <= self.rig.turns:
                del self.due[sequence_id]
                self.rig.scheduler.mask_ready(sequence_id)

    def mask(self, step):
        """Call once every earlier step is committed."""
        rig, rng = self.rig, self.rng
        for seq in step.scheduled if step and self.rate else ():
            assert seq.sequence_id not in self.due, "it runs without its mask"
            if not (seq.sample and seq.sequence_id in rig.live and rng.random() < self.rate):
                continue
            late = rng.random() < 0.5
            rig.scheduler.await_mask(seq.sequence_id, late, gives_way=rng.random() < 0.5)
            self.due[seq.sequence_id] = rig.turns + rng.choice([1, 2, 3, 12])
            if late:
                rig.executor.unmasked.append(seq)
                rig.seen["late mask amid drafts"] += seq.lookahead_slots > 0
                rig.seen["late mask amid prompt scores"] += seq.scored > 0
            rig.seen["late mask" if late else "mask between steps"] += 1
