"""Kimi's tiktoken.model gives the ids that tiktoken gives."""

import json
import random
from base64 import b64encode
from collections import Counter
from itertools import pairwise

import pytest
import tiktoken

from ferrule.text.tiktoken_model import WORDS
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import StartError

PARTS = [
    *" \n\t\r\0,.!'",
    "  ",
    "     ",
    "你好",
    "界",
    "の",
    "ー",
    "々",
    "🙂",
    "12345",
    "٣",
    "\xa0",
]
PARTS += [
    "I'LL",
    "it's",
    "e\u0301",
    "camelCase",
    "HTTPServer",
    "ǅ",
    "aaaaa",
    "the",
    "Привет",
    "\x85",
]


def texts(count, *more):
    rng = random.Random(count)
    return ["".join(rng.choices([*PARTS, *more], k=rng.randrange(12))) for _ in range(count)]


@pytest.fixture(scope="module")
def ranks():
    """Learnt across the edges of words, so that any wrong edge changes the ids."""
    found = {bytes([byte]): byte for byte in range(256)}
    pieces = [bytes([byte]) for byte in "".join(texts(60)).encode()]
    while len(found) < 500:
        best, joined = Counter(pairwise(pieces)).most_common(1)[0][0], []
        for piece in pieces:
            joined.append(joined.pop() + piece if (*joined[-1:], piece) == best else piece)
        pieces = joined
        found.setdefault(b"".join(best), len(found))
    return found


@pytest.fixture
def folder(tmp_path, ranks):
    lines = (f"{b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {500: ("[BOS]", True), 502: ("<|im_end|>", True), 511: ("<|tool_call_begin|>", False)}
    decoder = {i: {"content": text, "special": special} for i, (text, special) in added.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": decoder}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"bos_token": "[BOS]"}))
    return tmp_path


def test_the_ids_are_those_of_tiktoken(folder, ranks):
    special = {"[BOS]": 500, "<|im_end|>": 502, "<|tool_call_begin|>": 511}
    special["<|reserved_token_755|>"] = 755
    theirs = tiktoken.Encoding("kimi", pat_str=WORDS, mergeable_ranks=ranks, special_tokens=special)
    ours = Tokenizer(folder)

    assert ours.size == 756
    for text in texts(2000, *special):
        assert list(ours.encode(text)) == theirs.encode(text, allowed_special="all"), text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tiktoken.model", "version https://git-lfs.github.com/spec/v1\n", "Line 1 .* base64"),
        ("tiktoken.model", "IQ== 0\nIg== 1\n", "a token for each byte"),
        ("tiktoken.model", f"{'A' * 4000} 0\n", "over 1024 bytes"),
        ("tokenizer_config.json", '{"tokenizer_class": "QWenTokenizer"}', "is QWenTokenizer"),
    ],
    ids=["pointer", "cut short", "huge token", "other class"],
)
def test_a_file_that_cannot_be_reproduced_is_refused(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(StartError, match=message):
        Tokenizer(folder)
