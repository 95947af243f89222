"""Turns Kimi's tiktoken.model into a `tokenizers` tokenizer that gives the same ids."""

from base64 import b64decode
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from ferrule.utils.errors import StartError
from ferrule.utils.files import read_text

# The file holds only the tokens. These two rules are in the code of Moonshot's tokenizer class.
CLASS = "TikTokenTokenizer"
RESERVED_TOKENS = 256
_UPPER, _LOWER = (
    rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Merges are found by cutting each token everywhere, which takes the square of its length.
LONGEST_TOKEN = 1024

# Byte-level BPE writes a visible byte as itself, and the others as the characters from U+0100 on.
_HIDDEN = [*range(33), *range(127, 161), 173]
_CHARACTERS = {byte: 256 + number for number, byte in enumerate(_HIDDEN)}


def read_tiktoken(path: Path) -> Tokenizer:
    """tiktoken joins the two neighbours that make the token of the lowest id."""
    vocab = _read_vocab(path)
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        # Among equals, as in a run of spaces, it takes the leftmost: the one that has grown.
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(WORDS), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _read_vocab(path: Path) -> dict[str, int]:
    vocab = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            text, token_id = line.split()
            token = b64decode(text, validate=True).decode("latin-1").translate(_CHARACTERS)
            vocab[token] = int(token_id)
        except ValueError:
            raise StartError(
                f"Line {number} of {path} must be a token in base64, a space and its id. If the "
                "file is cut short or a Git LFS pointer, download it again."
            ) from None
        if len(token) > LONGEST_TOKEN:
            raise StartError(f"Line {number} of {path} has a token of over {LONGEST_TOKEN} bytes.")
    has_bytes = all(character in vocab for character in pre_tokenizers.ByteLevel.alphabet())
    if not has_bytes or sorted(vocab.values()) != list(range(len(vocab))):
        raise StartError(f"{path} must have a token for each byte, and ids from 0 with no gap.")
    return vocab
