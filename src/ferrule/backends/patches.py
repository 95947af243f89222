"""A picture as a vision tower reads it: its patches, and where they and its tokens lie."""

import numpy as np
from numpy.typing import NDArray

from ferrule.program.tower import Tower
from ferrule.protocol.plan import Vision
from ferrule.protocol.request import PromptImage

Floats = NDArray[np.float32]


def patch_rows(image: PromptImage, tower: Tower, vision: Vision) -> Floats:
    """Each patch's values, as [frame, row, column, colour]."""
    mean, std = (np.array(values, np.float32) for values in (vision.mean, vision.std))
    levels = (np.arange(256, dtype=np.float32)[:, None] - mean) / std
    if tower.signed:
        levels = 2 * levels - 1
    side = tower.patch
    pixels = np.frombuffer(image.pixels, np.uint8).reshape(-1, side, image.width // side, side, 3)
    patches = levels[_by_token(pixels.swapaxes(1, 2), tower.merge), np.arange(3)]
    return np.tile(patches.reshape(len(patches), -1), tower.frames)


def patch_places(image: PromptImage, tower: Tower) -> NDArray[np.int32]:
    """Each patch's time, row and column."""
    return _by_token(_grid(image, tower.patch), tower.merge)


def learned_positions(image: PromptImage, tower: Tower, table: Floats) -> Floats:
    """Each patch's position embedding. `table` is the tower's, flat."""
    rows, columns = image.height // tower.patch, image.width // tower.patch
    side = tower.positions.side
    if tower.positions.kind == "axes":
        by_column, by_row = table.reshape(2, side, -1)
        grid = by_column[:columns] + by_row[:rows, None]
    else:
        tall = _stretched(table.reshape(side, side, -1), rows)
        grid = _stretched(tall.swapaxes(0, 1), columns).swapaxes(0, 1)
    return _by_token(grid, tower.merge)


def rope_positions(images: tuple[PromptImage, ...], token_pixels: int) -> NDArray[np.int32]:
    """M-RoPE's time, row and column of each token, up to the first after the last picture.

    A picture takes only as many positions as its longer side has tokens.
    """
    pieces, position, index = [], 0, 0
    for image in images:
        text = np.arange(position, position := position + image.start - index)
        grid = _grid(image, token_pixels)
        pieces += [text[:, None].repeat(3, axis=1), position + grid.reshape(-1, 3)]
        position, index = position + max(grid.shape[:2]), image.end
    return np.concatenate([*pieces, np.full((1, 3), position)]).astype(np.int32)


def _grid(image: PromptImage, side: int) -> NDArray[np.int32]:
    """[row, column, axis], for squares of so many pixels."""
    places = np.indices((1, image.height // side, image.width // side), np.int32)
    return np.moveaxis(places[:, 0], 0, -1)


def _by_token(grid: np.ndarray, merge: int) -> np.ndarray:
    """From [row, column, ...] to one list, in which each token's patches follow one another."""
    rows, columns, *rest = grid.shape
    blocks = grid.reshape(rows // merge, merge, columns // merge, merge, *rest)
    return blocks.swapaxes(1, 2).reshape(-1, *rest)


def _stretched(table: Floats, count: int) -> Floats:
    """Linearly to `count` entries on the first axis, with the same first and last."""
    if count == len(table):
        return table
    at = np.linspace(0, len(table) - 1, count, dtype=np.float32)
    below = at.astype(np.intp)
    above, share = np.minimum(below + 1, len(table) - 1), (at % 1)[:, None, None]
    stretched: Floats = table[below] * (1 - share) + table[above] * share
    return stretched
