"""The Executor that the worker's loop drives, and the Backend that a model runner drives."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ferrule.protocol.controls import Control, LoadAdapter
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import Encode, Resize, SequenceOutput, Step, StepOutput
from ferrule.utils.errors import FerruleError

if TYPE_CHECKING:
    from ferrule.program.tower import Tower

Masks = dict[int, NDArray[np.int32]]
"""For each constrained sequence, by index in Step.scheduled: one bit a token id, set if allowed.

Token t is bit t % 32 of word t // 32, and there are ceil(vocab.config_size / 32) words. An array
must stay unchanged until the step's output has been read.
"""

NOT_FINITE = "The model's values are not finite for this request, or no token is allowed."


class GrammarState(Protocol):
    """A sequence's place in its grammar."""

    def mask_after(self, accepted: Sequence[int]) -> NDArray[np.int32] | None:
        """The mask after the tokens that it has sampled in this step, or None to end there."""


GrammarStates = Mapping[int, GrammarState]
"""For each constrained sequence, what an executor asks to sample past the first token."""

UNCONSTRAINED: GrammarStates = {}


class PageBytes(NamedTuple):
    """A page as bytes: layer by layer, and in each layer KV head by KV head."""

    kv: NDArray[np.uint8]  # at least as long as its group's layers
    states: NDArray[np.uint8]
    group: int  # the cache group, whose layers it holds


class StateBytes(NamedTuple):
    """A stretch of a checkpoint of recurrent state."""

    checkpoint: int
    offset: int
    data: NDArray[np.uint8]


class ControlError(FerruleError):
    """A rank refused a control, and can go on with steps. Others may have applied it."""


class Executor(Protocol):
    """Calls go execute, sample, execute, sample, and neither waits. Work is done in call order."""

    plan: Plan
    description: str  # for the start-up log
    host_cache: NDArray[np.uint8]  # the tiered cache's buffers, if the plan has tiers

    def execute(self, step: Step) -> None:
        """Start a step, up to its logits. The caller computes grammar masks meanwhile."""

    def sample(
        self, masks: Masks, grammar_states: GrammarStates = UNCONSTRAINED
    ) -> Callable[[], StepOutput]:
        """Start sampling the step last given to `execute`. Call the result to wait for it.

        Each result is called once, in the order of the steps.
        """

    def control(self, control: Control) -> Future[list[Any]]:
        """Apply a control between steps: never call this between `execute` and its `sample`.

        The future gives the result of each rank that applied it, or raises ControlError.
        """

    def close(self) -> None:
        """Wait for work in flight and free everything."""


class Backend(Protocol):
    """Runs one program's passes, on one device or over all ranks. It chooses no trees."""

    plan: Plan
    description: str
    waits: bool  # in `forward` and `sample`, for the work to be done

    def forward(self, step: Step) -> None:
        """Check the step against the plan and start computing its logits."""

    def sample(self, masks: Masks) -> Callable[[], StepOutput]:
        """Start sampling the step last given to `forward`. Call the result to wait for it."""

    def encode(self, encodes: list[Encode]) -> float:
        """Run these parts of the vision tower, and wait for them. Gives the seconds they took."""

    def enter_thread(self) -> None:
        """Called once, on a new thread that makes all further steps."""

    def accept(self, nodes: Mapping[int, int], masks: Masks) -> list[SequenceOutput]:
        """For sequences of the step just sampled, by index: accept a node, and sample after it.

        The node holds the sequence's newest token, and is a child of the node last accepted, or
        of the root. Its KV and hidden state move to the next slot, and recurrent state is advanced
        by it before anything reads that. Results follow `nodes`.
        """

    def top_logits(self, top: int) -> tuple[list[list[int]], list[list[float]]]:
        """In place of `sample`: the best columns of each logit row and their logprobs, best first.

        No sequence gets a token. A row that is not finite gives valid columns and FLOOR_LOGPROB.
        """

    def read_pages(self, pages: list[tuple[int, PageBytes]]) -> None:
        """Copies each page out of the pool, after the work that has been started."""

    def write_pages(self, pages: list[tuple[int, PageBytes]]) -> None: ...

    def read_states(self, pieces: list[StateBytes]) -> None:
        """Fills each piece's data from its checkpoint, after the work that has been started."""

    def write_states(self, pieces: list[StateBytes]) -> None: ...

    def read_hidden(self, pages: list[int]) -> NDArray[np.uint16]:
        """What StoreHidden stored in each slot of these pages, as the bits of bf16 values."""


class LoadedAdapters(Protocol):
    def prepare(self, load: LoadAdapter) -> Callable[[], None]:
        """Reads and checks an adapter. Call the result to make it one that steps can use."""

    def unload(self, adapter: str) -> None: ...

    def saved(self) -> Any:
        """The loaded adapters, for `restore` on a new back end of the same program."""

    def restore(self, saved: Any) -> None: ...


class DeviceBackend(Backend, Protocol):
    """One program on this process's device. Controls act on these, on each rank."""

    @property
    def adapters(self) -> LoadedAdapters | None:
        """None unless the plan has adapters."""

    def load_tower(self, tower: "Tower", checkpoint: Any) -> None:
        """Once, before the first step, if the plan has a vision tower."""

    def idle(self) -> None:
        """In place of a step: a pass with no rows of its own, to serve those of other ranks."""

    def resize(self, change: Resize) -> bool:
        """After the steps that were given. False if memory ran out: then release those extents."""

    def close(self) -> None:
        """Wait for work in flight and free everything."""
