"""Which pictures' features the executor holds, and how far each step takes the vision tower."""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterator

from msgspec import Struct

from ferrule.protocol.plan import Plan, Vision
from ferrule.protocol.request import CacheKey, PromptImage
from ferrule.protocol.step import Encode
from ferrule.scheduler.free_list import FreeList
from ferrule.scheduler.prefill_budget import STEP_SECONDS
from ferrule.scheduler.sequence import Sequence

ImageKey = tuple[CacheKey, bytes]
"""Requests share features only where they may share pages."""


class TowerPass(Struct):
    """The one picture that the tower is part of the way through."""

    key: ImageKey
    tokens: int
    slots: list[int]
    background: bool  # the sequence that began it is
    next_op: int = 0


class ImageCache:
    """Features lie in the slots of one buffer, a slot for each token, and the oldest go first.

    The executor runs steps in order, and a step's tower before its rows. So features can be read
    by the step that finishes them, and overwritten by the step after their last reader.
    """

    def __init__(
        self, vision: Vision, group: int, prefills: Collection[Sequence], caching: bool
    ) -> None:
        """`prefills` is a live view of the attention group's sequences that have prompt left."""
        self._vision, self._group, self._prefills, self._caching = vision, group, prefills, caching
        self._free = FreeList(vision.slots)
        self._ready: OrderedDict[ImageKey, list[int]] = OrderedDict()
        self._pass: TowerPass | None = None
        self._timings: deque[tuple[float, float]] = deque(maxlen=8)  # work and seconds, of steps
        self._budget = 0.0
        self._read: set[ImageKey] = set()  # by the step that is being built
        self.encodes: list[Encode] = []  # these two are that step's as well
        self.work = 0.0
        self.encoded = 0  # pictures, since the worker started

    def begin_step(self) -> None:
        self._read, self.encodes, self.work = set(), [], 0.0
        work, seconds = map(sum, zip((0, 1e-9), *self._timings, strict=True))
        self._budget = STEP_SECONDS * work / seconds

    def record(self, work: float, seconds: float) -> None:
        self._timings.append((work, seconds))

    def ready_rows(self, sequence: Sequence, rows: int) -> int:
        """How many of its next rows can run in this step. The tower works towards the others."""
        sequence.awaits_image = False
        for image in _images_ahead(sequence):
            if rows <= 0 or image.start >= sequence.planned + rows:
                break
            key = _key(sequence, image)
            if key not in self._ready and not self._encode(sequence, image):
                sequence.awaits_image = True
                return max(0, image.start - sequence.planned)
            self._ready.move_to_end(key)
            self._read.add(key)
        return rows

    def slots(self, sequence: Sequence, start: int, end: int) -> list[int]:
        """As ScheduledSequence.image_slots, for the rows of these positions."""
        slots: list[int] = []
        for image in sequence.request.images:
            first, last = max(start, image.start), min(end, image.end)
            if first < last:
                own = self._ready[_key(sequence, image)]
                slots = slots or [-1] * (end - start)
                slots[first - start : last - start] = own[first - image.start : last - image.start]
        return slots

    def drop_unwanted(self) -> None:
        """Call when a sequence has ended or was pre-empted."""
        if not self._caching:
            self.flush()
        if self._pass and self._pass.key not in self._wanted():
            self._drop_pass(self._pass)

    def flush(self) -> None:
        for key in self._ready.keys() - self._wanted():
            self._free.give_all(self._ready.pop(key))

    def _drop_pass(self, tower_pass: TowerPass) -> None:
        self._free.give_all(tower_pass.slots)
        self._pass = None

    def _wanted(self) -> set[ImageKey]:
        return {_key(s, image) for s in self._prefills for image in _images_ahead(s)}

    def _encode(self, sequence: Sequence, image: PromptImage) -> bool:
        """Finishes any pass under way, and then the picture's, as far as this step's time goes."""
        key = _key(sequence, image)
        if self._pass and self._pass.key != key and self._pass.background > sequence.background:
            self._drop_pass(self._pass)
        while key not in self._ready:
            if self.encodes and self.work >= self._budget:
                return False
            encode = Encode(self._group, sequence.id, 0, 0)
            if not self._pass:
                if not self._make_room(image.length, sequence.background):
                    return False
                slots = [self._free.take() for _ in range(image.length)]
                self._pass = TowerPass(key, image.length, slots, sequence.background)
                encode.image = image
            self._advance(self._pass, encode)
        return True

    def _advance(self, tower_pass: TowerPass, encode: Encode) -> None:
        encode.first_op, tokens = tower_pass.next_op, tower_pass.tokens
        for per_token, per_pair in self._vision.op_work[encode.first_op :]:
            self.work += tokens * (per_token + per_pair * tokens)
            tower_pass.next_op += 1
            if self.work >= self._budget:
                break
        encode.end_op = tower_pass.next_op
        self.encodes.append(encode)
        if encode.end_op == len(self._vision.op_work):
            self._ready[tower_pass.key] = encode.slots = tower_pass.slots
            self._pass = None
            self.encoded += 1

    def _make_room(self, tokens: int, background: bool) -> bool:
        """A sequence's next picture stays, so that each pass is followed by progress."""
        if len(self._free) >= tokens:
            return True
        rivals = (s for s in self._prefills if background or not s.background)
        upcoming = ((s, next(_images_ahead(s), None)) for s in rivals)
        kept = self._read | {_key(s, image) for s, image in upcoming if image}
        spare = [key for key in self._ready if key not in kept]
        if len(self._free) + sum(len(self._ready[key]) for key in spare) < tokens:
            return False
        oldest = iter(spare)
        while len(self._free) < tokens:
            self._free.give_all(self._ready.pop(next(oldest)))
        return True


def note_images(sequence: Sequence, plan: Plan) -> None:
    """Makes a new sequence's pages depend on its pictures, and its chunks keep clear of them."""
    images, keys = sequence.request.images, sequence.image_keys
    assert plan.takes_images(images)
    for image in images:
        page, slot = divmod(image.start, plan.kv.page_size)
        keys[page] = keys.get(page, b"") + bytes([slot]) + image.digest
    if images and plan.max_span_tokens:
        sequence.spans = tuple((image.start, image.end) for image in images)


def _key(sequence: Sequence, image: PromptImage) -> ImageKey:
    return sequence.request.cache_key, image.digest


def _images_ahead(sequence: Sequence) -> Iterator[PromptImage]:
    """Those with rows that no step has planned yet."""
    return (i for i in sequence.request.images if i.end > sequence.planned)
