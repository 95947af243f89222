"""The tokenizer, the template and the end tokens of a GGUF file."""

import pytest
from tokenizers import Regex, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from ferrule.config.settings import Settings
from ferrule.engine.model_files import ModelFiles
from ferrule.text import template_files
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import StartError
from ferrule.weights.identity import tokenizer_digest
from ferrule.weights.token_map import vocabulary_fingerprint
from tests.support.gguf_files import tokenizer_metadata, write_raw
from tests.support.oracle import topics
from tests.support.sentencepiece import write_tokenizer_model

TEXTS = [
    topics["objects"],
    " hello  world\r\n\n\tI'LL pay 1234567 for naïve cafe\u0301, 你好 🦙 ٣٤!\n",
    "<|im_start|>user\nif x:      return<|im_end|>\n<think> aaaa <0x41>",
]
GGML = "tokenizer.ggml."


def files(path, **flags):
    return ModelFiles(Settings(model_path=str(path), **flags))


def test_a_real_tokenizer_keeps_its_ids_and_template(smollm, tmp_path):
    path = write_raw(tmp_path / "vocab.gguf", "llama", tokenizer_metadata(smollm))
    found, wanted = Tokenizer(path), Tokenizer(smollm)
    for text in TEXTS:
        assert found.encode(text) == wanted.encode(text)
        assert found.decode(found.encode(text)) == wanted.decode(wanted.encode(text))
    assert (found.size, found.special_ids) == (wanted.size, wanted.special_ids)
    assert template_files.from_model(found) == template_files.from_model(wanted)
    assert vocabulary_fingerprint(path) == vocabulary_fingerprint(smollm)


@pytest.mark.parametrize(
    ("pre", "pattern"),
    [("qwen2", QWEN2), ("qwen35", QWEN35), ("llama-bpe", TikTokenConverter().pattern)],
    ids=["qwen2", "qwen35", "llama-bpe"],
)
def test_a_pre_tokenizer_splits_as_its_model_does(write, pre, pattern):
    backend = Tokenizer(write(metadata={f"{GGML}pre": pre})).backend
    for text in TEXTS:
        wanted = pre_tokenizers.Split(Regex(pattern), "isolated").pre_tokenize_str(text)
        found = backend.pre_tokenizer.pre_tokenize_str(text)
        assert [span for _, span in found] == [span for _, span in wanted]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-4o", ["get", "URL's", " ", "123", "4", ":/\n/"]),
        ("tekken", ["get", "URL", "'s", " ", "1", "2", "3", "4", ":/\n/"]),
    ],
)
def test_some_pre_tokenizers_also_cut_before_a_capital(write, pre, words):
    backend, text = Tokenizer(write(metadata={f"{GGML}pre": pre})).backend, "".join(words)
    assert [text[a:b] for _, (a, b) in backend.pre_tokenizer.pre_tokenize_str(text)] == words


@pytest.mark.parametrize("like", ["llama", "gemma", "without scores"])
def test_sentencepiece_keeps_its_ids(tmp_path, like):
    gemma = {"add_dummy_prefix": False, "user_defined_symbols": ["▁▁", "▁▁▁", "<think>"]}
    original = write_tokenizer_model(tmp_path, **gemma if like == "gemma" else {})
    texts = [original.id_to_piece(i) for i in range(len(original))]
    kinds = [2, 3, 3] + [6 if original.is_byte(i) else 1 for i in range(3, len(texts))]
    if like == "gemma":
        texts[3:6], kinds[3:6] = ["  ", "   ", "<think>"], [4] * 3
    scores = [
        -1e3 if like == "without scores" else original.get_score(i) for i in range(len(texts))
    ]
    own = {"model": "llama", "tokens": [*texts, "[PAD]"], "token_type": [*kinds, 5]}
    own |= {"scores": [*scores, 0.0], "bos_token_id": 1, "add_space_prefix": like != "gemma"}
    path = write_raw(tmp_path / "v.gguf", "llama", {GGML + key: v for key, v in own.items()})
    tokenizer = Tokenizer(path)
    assert tokenizer.size == len(original)
    for text in TEXTS:
        assert tokenizer.encode(text) == [1, *original.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert vocabulary_fingerprint(path) == vocabulary_fingerprint(tmp_path)


def test_end_tokens_templates_and_sampling_defaults(write):
    stated = {f"{GGML}eot_token_id": 7, "tokenizer.chat_template.tool_use": "tools"}
    stated |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    found = files(write(metadata=stated))
    assert found.end_tokens == {0, 2, 7}
    assert found.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert template_files.from_model(found.tokenizer).keys() == {"default", "tool_use"}
    assert found.tokenizer.decode(found.tokenizer.encode("<|im_start|><think>")) == "<think>"


def test_the_end_of_a_harmony_message_ends_no_reply(write, source):
    texts = tokenizer_metadata(source)[f"{GGML}tokens"]
    for others, ends in (["<|a|>", "<|b|>"], {0}), (["<|return|>", "<|call|>"], {1, 2}):
        own = {f"{GGML}tokens": ["<|end|>", *others, *texts[3:]], f"{GGML}eos_token_id": None}
        assert files(write(metadata=own), skip_tokenizer_init=True).end_tokens == ends


def test_gemma_4_s_reply_ends_where_a_tool_s_result_would_begin(write, source):
    texts = tokenizer_metadata(source)[f"{GGML}tokens"]
    own = {f"{GGML}tokens": ["<turn|>", "<|tool_response>", "<tool_response|>", *texts[3:]]}
    path = write(metadata=own | {f"{GGML}eos_token_id": None})
    assert files(path, skip_tokenizer_init=True).end_tokens == {0, 1}


def test_another_tokenizer_stands_in_for_an_unknown_one(write, source):
    path = write(metadata={f"{GGML}pre": "falcon"})
    with pytest.raises(StartError, match=r"pre-tokenizer 'falcon'.*--tokenizer-path"):
        files(path)
    assert files(path, tokenizer_path=str(source)).tokenizer.folder == source
    assert files(source, tokenizer_path=str(known := write("b.gguf"))).tokenizer.folder == known


def test_only_the_tokens_decide_the_tokenizers_identity(write):
    digest = tokenizer_digest(write())
    assert (
        tokenizer_digest(write("b.gguf", "Q8_0", metadata={"tokenizer.chat_template": "a"}))
        == digest
    )
    assert tokenizer_digest(write("c.gguf", metadata={f"{GGML}pre": "qwen2"})) != digest
    assert tokenizer_digest(write("d.gguf", metadata={f"{GGML}merges": ["t h"]})) != digest
