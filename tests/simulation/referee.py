"""What must hold whenever a sequence is pre-empted to admit another."""


class Referee:
    """Watches one DP rank's pre-emptions and admissions."""

    def __init__(self, rig, group):
        self.rig, self.group = rig, group
        self.victims = []  # since the last admission
        self.reached = {}  # by each sequence, when it last gave way
        self.lacks_pages = False
        for name in ("_preempt", "_preempt_for_pages", "_allocate", "next_step"):
            self._watch(name)

    def _watch(self, name):
        method, watcher = getattr(self.group, name), getattr(self, name)
        setattr(self.group, name, lambda *args, **named: watcher(method, *args, **named))

    def next_step(self, next_step, *arguments):
        self.victims = []
        return next_step(*arguments)

    def _preempt_for_pages(self, preempt):
        self.lacks_pages = True
        victim = preempt()
        self.lacks_pages = False
        return victim

    def _preempt(self, preempt, victim):
        assert not self.rig.in_flight(victim.id), "pre-empted in flight"
        self.rig.seen["gave way for its mask"] += victim.id in self.group._masks.giving_way
        if not (self.lacks_pages or victim.late or victim.id in self.group._masks.giving_way):
            progressed = victim.computed > self.reached.get(victim.id, -1)
            gives_way = victim.background and self.group._interactive.has_waiting
            assert progressed or gives_way, "pre-empted with no progress"
            self.reached[victim.id] = victim.computed
            self.victims.append(victim)
        preempt(victim)

    def _allocate(self, allocate, sequence):
        for victim in self.victims:
            assert victim.background or not sequence.background, "gave way to background work"
            if victim.background:
                self.rig.seen["background gave way"] += 1
                continue
            if victim.tenant != sequence.tenant:
                self.rig.seen["gave way to a tenant"] += 1
                continue
            assert victim.order[0] >= sequence.order[0], "gave way to a lower priority"
            assert victim.call != sequence.call, "gave way to its own call"
            equal = victim.order[0] == sequence.order[0]
            self.rig.seen["gave way to a call" if equal else "gave way to a priority"] += 1
        self.victims = []
        allocate(sequence)
