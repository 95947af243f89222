import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from ferrule.text.generation import end_token_ids, sampling_defaults
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest, StartError
from tests.support.sentencepiece import write_sentencepiece

TEXTS = ["", " ", "hello world", "  naïve 你好 🦙\r\n\t\x00", "<s>a</s> <|im_end|> <think>x <new>"]


def assert_matches_transformers(tokenizer):
    reference = AutoTokenizer.from_pretrained(tokenizer.folder)
    assert tokenizer.size == len(reference)
    for text in TEXTS:
        for flag in (True, False):
            ids = tokenizer.encode(text, add_special_tokens=flag)
            assert ids == reference.encode(text, add_special_tokens=flag)
            assert tokenizer.decode(ids, flag) == reference.decode(ids, skip_special_tokens=flag)


def test_encoding_and_decoding_match_transformers(tokenizer):
    assert_matches_transformers(tokenizer)


@pytest.mark.parametrize("add_bos_token", [True, False])
def test_tokenizer_json_decides_the_start_token(tmp_path, add_bos_token):
    tokenizer = Tokenizer(write_sentencepiece(tmp_path, add_bos_token=add_bos_token))
    assert tokenizer.encode("hello").count(1) == 1
    assert_matches_transformers(tokenizer)


@pytest.mark.parametrize("in_tokenizer_json", [True, False])
@pytest.mark.parametrize(("add_bos_token", "start"), [(True, [1]), (None, [1]), (False, [])])
def test_a_llama_tokenizers_config_decides_the_start_token(
    tmp_path, sentencepiece, in_tokenizer_json, add_bos_token, start
):
    config = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": add_bos_token}
    path = write_sentencepiece(tmp_path, **config) / "tokenizer.json"
    if not in_tokenizer_json:  # as DeepSeek publishes it
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"post_processor": None}))
    tokenizer, hello = Tokenizer(tmp_path), sentencepiece.encode("hello", False)
    assert tokenizer.encode("hello") == start + hello
    assert tokenizer.encode("<s>hello", add_special_tokens=False).count(1) == 1


def test_tokens_listed_only_in_the_config_are_added(tmp_path):
    size = Tokenizer(write_sentencepiece(tmp_path)).size
    listed = {str(size): {"content": "<new>", "special": True, "normalized": False}}
    tokenizer = Tokenizer(write_sentencepiece(tmp_path, added_tokens_decoder=listed))
    assert tokenizer.encode("<new>") == [1, size]
    assert_matches_transformers(tokenizer)


def test_a_metaspace_decoder_drops_only_the_first_space(tmp_path):
    tokenizer = Tokenizer(write_sentencepiece(tmp_path, metaspace=True))
    assert tokenizer.decode(tokenizer.encode("hello world")) == "hello world"


def test_stored_truncation_and_padding_and_a_bom_change_nothing(tmp_path, sentencepiece):
    path = write_sentencepiece(tmp_path) / "tokenizer.json"
    saved = tokenizers.Tokenizer.from_file(str(path))
    saved.enable_truncation(3)
    saved.enable_padding(length=50)
    path.write_text(saved.to_str(pretty=True), encoding="utf-8-sig", newline="\r\n")
    text = "the weather is fine"
    assert Tokenizer(tmp_path).encode(text) == sentencepiece.encode(text)


def test_token_bytes_join_to_the_text(tokenizer):
    ids = tokenizer.encode("a 🦙 café", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)).lstrip() == "a 🦙 café".encode()
    assert "\ufffd" in map(tokenizer.token_text, ids)


def test_ids_past_the_tokenizer_decode_to_nothing(tokenizer):
    assert tokenizer.decode([tokenizer.size, *tokenizer.encode("hello"), 2**40]) == "hello"


def test_half_a_surrogate_pair_is_refused(tokenizer):
    with pytest.raises(BadRequest, match=r"prompt: \\ud83d is half"):
        tokenizer.encode("a\ud83d", field="prompt")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", '{"model": {"vo', "not a valid tokenizer"),
        ("tokenizer.json", tokenizers.Tokenizer(tokenizers.models.BPE()).to_str(), "type none"),
        ("tokenizer_config.json", "[", "not valid JSON"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"9999": 1}}', "added_tokens_decoder"),
    ],
)
def test_a_broken_file_stops_the_start_by_name(tmp_path, name, content, message):
    path = write_sentencepiece(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(StartError, match=message):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("after_a_call", ["<|eom_id|>", "<|eom|>", "<|call|>"])
def test_every_listed_end_token_counts(tmp_path, after_a_call):
    tokenizer = Tokenizer(write_sentencepiece(tmp_path, special=[after_a_call]))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8, 1000, -1]}')
    config = {"eos_token_id": 0, "vocab_size": 1000}
    assert end_token_ids(tmp_path, config, tokenizer) == {0, 2, 7, 8, tokenizer.size - 1}
    assert end_token_ids(tmp_path, config, None) == {0, 7, 8}
    with pytest.raises(StartError, match="eos_token_id"):
        end_token_ids(tmp_path, {"eos_token_id": "</s>"}, None)


def test_sampling_defaults_come_from_generation_config(tmp_path):
    assert sampling_defaults(tmp_path) == {}
    (tmp_path / "config.json").write_text('{"top_p": 0.5, "vocab_size": 9}')
    assert sampling_defaults(tmp_path) == {"top_p": 0.5}
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps({"temperature": 0.6, "top_k": 0, "top_p": None, "num_beams": 1}))
    assert sampling_defaults(tmp_path) == {"temperature": 0.6, "top_k": -1}
    path.write_text('{"top_p": "high"}')
    with pytest.raises(StartError, match="top_p"):
        sampling_defaults(tmp_path)


@pytest.mark.parametrize("last_id", [2, 9])
def test_the_size_covers_ids_beyond_a_gap(tmp_path, last_id):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": last_id}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).size == last_id + 1
