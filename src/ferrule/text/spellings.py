"""Each token's bytes, in the form that llguidance builds its vocabulary from.

Loading a tokenizer holds the GIL, so the worker has this module do it in another process.
"""

import subprocess
import sys
from array import array
from pathlib import Path

from msgspec import Struct, msgpack

from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import FerruleError

_SPECIAL = b"\xff"  # No text in a grammar matches a token that starts with this.


class Spellings(Struct, frozen=True):
    """The model's tokens, and after them an end token that is llguidance's alone."""

    config_size: int
    tokenizer_size: int
    lengths: bytes  # a uint32 for each token
    joined: bytes


def spellings_of(tokenizer: Tokenizer, config_size: int, end_ids: frozenset[int]) -> Spellings:
    # The detokenizer's own bytes, so that grammar and client read the same text.
    tokens = [*map(tokenizer.spell, range(config_size)), b"<end>"]
    for token_id in tokenizer.special_ids | end_ids:
        if token_id < config_size:
            tokens[token_id] = _SPECIAL + tokens[token_id].removeprefix(_SPECIAL)
    lengths = array("I", map(len, tokens)).tobytes()
    return Spellings(config_size, tokenizer.size, lengths, b"".join(tokens))


def read_spellings(folder: str, config_size: int, end_ids: frozenset[int]) -> Spellings:
    arguments = map(str, (folder, config_size, *end_ids))
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    try:
        done = subprocess.run(command, input=b"", capture_output=True, check=True)
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip().rpartition("\n")[2] or error
        raise FerruleError(f"Cannot read the tokenizer for a grammar: {reason}") from None
    except OSError as error:
        raise FerruleError(f"Cannot read the tokenizer for a grammar: {error}") from None
    return msgpack.decode(done.stdout, type=Spellings)


if __name__ == "__main__":
    _size, *_ends = map(int, sys.argv[2:])
    _spellings = spellings_of(Tokenizer(Path(sys.argv[1])), _size, frozenset(_ends))
    sys.stdout.buffer.write(msgpack.encode(_spellings))
