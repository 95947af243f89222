"""How each family sizes and cuts a picture, and what stands for it in the prompt.

The arithmetic gives the sizes that transformers' processors give, roundings included.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

Size = tuple[int, int]  # width and height, as Pillow has them
Box = tuple[int, int, int, int]  # left, top, right and bottom
Spelling = tuple[str | int, ...]  # text, in which an int is a token by its id


class Crop(NamedTuple):
    """One input of the tower."""

    box: Box | None  # None is the whole picture
    size: Size  # that it is resized to
    tokens: int


class ImageLayout(NamedTuple):
    resizes: tuple[Size, ...]  # of the whole picture, in turn, before it is cut
    crops: list[Crop]
    text: Spelling  # replaces the placeholder, and has the image token once for each crop


@dataclass(frozen=True, kw_only=True)
class ImageProcessor(ABC):
    token_id: int  # the image token, whose embeddings the tower's features replace
    placeholder_id: int  # what a template writes for a picture
    max_tokens: int  # of one crop
    resample: int  # Pillow's number for the filter
    mean: tuple[float, ...]  # the tower reads (pixel - mean) / std, of pixels from 0 to 255
    std: tuple[float, ...]

    @abstractmethod
    def layout(self, width: int, height: int, max_tokens: int) -> ImageLayout:
        """A family whose crops have no fixed size keeps them within `max_tokens`."""


@dataclass(frozen=True, kw_only=True)
class Idefics3Images(ImageProcessor):
    """Square tiles, row by row, and then the whole picture as one more."""

    longest_side: int
    tile_side: int
    splits: bool

    def layout(self, width: int, height: int, max_tokens: int) -> ImageLayout:
        side, around = self.tile_side, "<fake_token_around_image>"
        scaled = _with_longer_side(width, height, self.longest_side, even=True)
        if max(scaled) > 4096:
            scaled = _with_longer_side(*scaled, 4096, even=False)
        whole = Crop(None, (side, side), self.max_tokens)
        ending = (around, "<global-img>", self.token_id, around)
        if not self.splits or max(scaled) <= side:
            return ImageLayout((scaled,), [whole], ending)
        padded = _with_longer_side(*scaled, math.ceil(max(scaled) / side) * side, even=False)
        columns, rows = (math.ceil(length / side) for length in padded)
        crops: list[Crop] = []
        text: list[str | int] = []
        for row in range(rows):
            for column in range(columns):
                left, top = column * side, row * side
                crops.append(whole._replace(box=(left, top, left + side, top + side)))
                text += [around, f"<row_{row + 1}_col_{column + 1}>", self.token_id]
            text.append("\n")
        resizes = scaled, (columns * side, rows * side)
        return ImageLayout(resizes, [*crops, whole], (*text, "\n", *ending))


@dataclass(frozen=True, kw_only=True)
class QwenImages(ImageProcessor):
    """About the picture's own size, in whole tokens."""

    token_side: int
    min_pixels: int
    max_pixels: int

    def layout(self, width: int, height: int, max_tokens: int) -> ImageLayout:
        side, area = self.token_side, width * height
        most = min(self.max_pixels, max_tokens * side**2)
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 > most:
            shrink = math.sqrt(area / most)
            columns, rows = (math.floor(length / shrink / side) for length in (width, height))
        elif columns * rows * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            columns, rows = (math.ceil(length * grow / side) for length in (width, height))
        return ImageLayout((), [_whole(columns, rows, side, max_tokens)], (self.token_id,))


class PanAndScan(NamedTuple):
    """Gemma 3's closer look at a long picture, in a row or a column of crops."""

    least_side: int
    most_crops: int
    least_ratio: float

    def boxes(self, width: int, height: int) -> list[Box]:
        long, short = max(width, height), min(width, height)
        count = min(math.floor(long / short + 0.5), long // self.least_side)
        count = min(max(count, 2), self.most_crops)
        step = math.ceil(long / count)
        if long / short < self.least_ratio or min(step, short) < self.least_side:
            return []
        spans = [(start, min(start + step, long)) for start in range(0, long, step)]
        return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in spans]


@dataclass(frozen=True, kw_only=True)
class Gemma3Images(ImageProcessor):
    """One size for every picture."""

    size: Size
    end_id: int
    pan_and_scan: PanAndScan | None

    def layout(self, width: int, height: int, max_tokens: int) -> ImageLayout:
        boxes = self.pan_and_scan.boxes(width, height) if self.pan_and_scan else []
        crops = [Crop(box, self.size, self.max_tokens) for box in (None, *boxes)]
        one: Spelling = ("\n\n", self.placeholder_id, self.token_id, self.end_id, "\n\n")
        if not boxes:
            return ImageLayout((), crops, one)
        # The model expects these very words, which its processor writes.
        text = ("Here is the original image ", *one, " and here are some crops to help you see")
        return ImageLayout((), crops, (*text, " better", *(" ", *one) * len(boxes)))


@dataclass(frozen=True, kw_only=True)
class Gemma4Images(ImageProcessor):
    """The largest size of the picture's shape that a budget of tokens allows."""

    token_side: int
    begin_id: int
    end_id: int

    def layout(self, width: int, height: int, max_tokens: int) -> ImageLayout:
        side, most = self.token_side, min(self.max_tokens, max_tokens)
        scale = math.sqrt(most * side**2 / (width * height))
        columns, rows = (math.floor(scale * length / side) for length in (width, height))
        if not rows:
            columns = width // height
        elif not columns:
            rows = height // width
        text = self.begin_id, self.token_id, self.end_id
        return ImageLayout((), [_whole(columns, rows, side, most)], text)


def _with_longer_side(width: int, height: int, longer: int, even: bool) -> Size:
    ratio = width / height
    shorter = int(longer / ratio) if width >= height else int(longer * ratio)
    shorter = max(shorter + shorter % 2 if even else shorter, 1)
    return (longer, shorter) if width >= height else (shorter, longer)


def _whole(columns: int, rows: int, token_side: int, max_tokens: int) -> Crop:
    """A thin picture keeps one token across, and is shortened if that makes too many."""
    columns, rows = max(columns, 1), max(rows, 1)
    if columns * rows > max_tokens:
        shrink = math.sqrt(columns * rows / max_tokens)
        rows = min(max(int(rows / shrink), 1), max_tokens)
        columns = min(max(int(columns / shrink), 1), max_tokens // rows)
    return Crop(None, (columns * token_side, rows * token_side), columns * rows)
