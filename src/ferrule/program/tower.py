"""A vision tower: the programs that give each of a picture's tokens a row of features."""

from dataclasses import dataclass
from typing import Literal

from ferrule.program.parameters import Vector
from ferrule.program.program import Program


@dataclass(frozen=True)
class PositionTable:
    """Learned positions of patches.

    A "grid" is [side, side, width], and is stretched bilinearly from corner to corner of the
    picture. "axes" is [2, side, width]: a patch gets the sum of its column's entry and its row's.
    """

    vector: Vector
    kind: Literal["grid", "axes"]
    side: int


@dataclass(frozen=True)
class Tower:
    """The encoder has a row for each patch, and the projector one for each token.

    The encoder's inputs are "patches" and "positions". A token's patches are consecutive rows, so
    each output becomes the projector's input of that name by laying them side by side. The
    projector's output is "features".
    """

    encoder: Program
    projector: Program
    positions: PositionTable
    patch: int  # a patch's side, in pixels
    merge: int  # a token's side, in patches
    most_tokens: int  # of a picture
    fixed: bool = False  # every picture has that many
    frames: int = 1  # the encoder was made for video, and takes each patch this many times
    signed: bool = False  # it takes 2 x - 1 for each value x
    pad_token: int = 0  # what the text model's embeddings read for a picture's token

    @property
    def programs(self) -> tuple[Program, Program]:
        return self.encoder, self.projector
