"""Counts the tokens of a corpus, and ranks them for a token map."""

from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ferrule.text.tokenizer import Tokenizer

# The tokenizer takes about a hundred bytes a character, and gives each piece to one core.
PIECE_CHARS = 2**14
BATCH_CHARS = 2**20


def count_tokens(tokenizer: Tokenizer, texts: Iterable[str]) -> NDArray[np.int64]:
    """How often each id occurs in the texts, each of which is ended with a newline."""
    counts = np.zeros(tokenizer.size, np.int64)

    def count(batch: list[str]) -> None:
        encodings = tokenizer.backend.encode_batch_fast(batch, add_special_tokens=False)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64)
        np.add.at(counts, ids, 1)

    with ThreadPoolExecutor(1) as pool:
        counting = pool.submit(count, [])
        for batch in _batches(texts):  # read while the last batch is encoded
            counting.result()
            counting = pool.submit(count, batch)
        counting.result()
    return counts


def rank_tokens(counts: NDArray[np.int64], always: Collection[int]) -> list[int]:
    """Every id, best first: those of `always`, then by falling count, then by rising id."""
    optional = ~np.isin(np.arange(len(counts)), list(always))
    ranked: list[int] = np.lexsort((-counts, optional)).tolist()
    return ranked


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    chars = 0
    for piece in chain.from_iterable(map(_pieces, texts)):
        batch.append(piece)
        chars += len(piece) + 16  # an encoding has a cost of its own
        if chars >= BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    yield batch


def _pieces(text: str) -> Iterator[str]:
    """Cuts a long text before spaces, where tokens begin."""
    begin = 0
    while len(text) - begin > PIECE_CHARS:
        space = text.rfind(" ", begin + 1, begin + PIECE_CHARS)
        end = space if space > 0 else begin + PIECE_CHARS
        yield text[begin:end]
        begin = end
    # Without it, a file of one document a line would leave the newline out of the map.
    yield text[begin:] + "\n"
