import json
import random

import pytest
import sentencepiece
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2

from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import StartError
from tests.support.sentencepiece import CORPUS, write_sentencepiece, write_tokenizer_model

PARTS = [*" ".join(CORPUS).split(), *" \n\t\r\0", "  ", "     ", "\n\n", "你好", "界", "🙂", "👩‍💻"]
PARTS += ["12345", "I'LL", "it's", "e\u0301", "ﬁ", "\xa0", "<0x41>", "▁", "aaaaa", "#", " ", " "]


def awkward_texts(*more):
    rng = random.Random(0)
    return ["".join(rng.choices(PARTS + [*more] * 3, k=rng.randrange(9))) for _ in range(400)]


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, edit):
    value = json.loads(path.read_text())
    edit(value)
    write_json(path, value)


def test_dropout_is_off(tmp_path):
    expected = Tokenizer(write_sentencepiece(tmp_path)).encode(CORPUS[0])
    edit_json(tmp_path / "tokenizer.json", lambda file: file["model"].update(dropout=0.5))
    tokenizer = Tokenizer(tmp_path)
    assert [tokenizer.encode(CORPUS[0]) for _ in range(20)] == [expected] * 20


def test_a_newer_format_is_refused_by_its_version(tmp_path):
    write_sentencepiece(tmp_path)
    edit_json(tmp_path / "tokenizer.json", lambda file: file.update(version="2.0"))
    with pytest.raises(StartError, match=r"format version 2\.0.*--tokenizer-path"):
        Tokenizer(tmp_path)


def write_merges(folder, **config):
    """Writes vocab.json and merges.txt, and gives the number of tokens."""
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(
        [" ".join(PARTS), "".join(PARTS)] * 2, special_tokens=["<|endoftext|>"], show_progress=False
    )
    learner.save_model(str(folder))
    write_json(folder / "tokenizer_config.json", config)
    return learner.get_vocab_size()


@pytest.mark.parametrize("layout", ["added_tokens.json", "added_tokens_decoder"])
@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "GPT2Tokenizer"},
        {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True, "add_bos_token": True},
        {"tokenizer_class": "GPTNeoXTokenizer"},
        {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"},
    ],
    ids=lambda config: config["tokenizer_class"],
)
def test_vocabulary_and_merges_give_the_ids_of_transformers(tmp_path, config, layout):
    size = write_merges(tmp_path, **config)
    if layout == "added_tokens.json":
        write_json(tmp_path / layout, {"<tool>": size + 1, "<|im_end|>": size})
        special = {"extra_special_tokens": ["<|im_end|>"]}
        write_json(tmp_path / "special_tokens_map.json", special)
    else:
        listed = {size: {"content": "<|im_end|>", "special": True}}
        listed[size + 1] = {"content": "<tool>", "special": False, "rstrip": True}
        write_json(tmp_path / "tokenizer_config.json", config | {layout: listed})
    ours = Tokenizer(tmp_path)
    theirs = getattr(transformers, config["tokenizer_class"]).from_pretrained(tmp_path)
    for text in awkward_texts("<|im_end|>", "<tool>", "<|endoftext|>", "<|padding|>"):
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.named_tokens["eos_token"] == theirs.eos_token


def test_the_older_list_of_special_tokens_is_read_too(tmp_path):
    size = write_merges(tmp_path, tokenizer_class="GPT2Tokenizer")
    write_json(tmp_path / "added_tokens.json", {"<a>": size, "<b>": size + 1})
    write_json(tmp_path / "special_tokens_map.json", {"additional_special_tokens": ["<a>"]})
    assert Tokenizer(tmp_path).decode([size, size + 1]) == "<b>"


def test_the_model_type_names_the_class_and_merges_may_come_from_windows(tmp_path):
    write_merges(tmp_path, tokenizer_class="Qwen2Tokenizer")
    expected = Tokenizer(tmp_path).encode("".join(PARTS))
    (tmp_path / "tokenizer_config.json").unlink()
    write_json(tmp_path / "config.json", {"model_type": "qwen2"})
    merges = tmp_path / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert Tokenizer(tmp_path).encode("".join(PARTS)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer_config.json", '{"tokenizer_class": "CLIPTokenizer"}', "class is CLIPTokenizer"),
        ("tokenizer_config.json", "{}", "tokenizer_class is none"),
        ("merges.txt", "#version: 0.2\na b c", "Line 2 of"),
        ("merges.txt", "nowhere else", "not a valid tokenizer"),
        ("added_tokens.json", '{"<tool>": 9999}', "'<tool>' with id 9999"),
        ("added_tokens.json", '{"<tool>": []}', "must map tokens to their ids"),
    ],
)
def test_merges_that_cannot_be_reproduced_are_refused(tmp_path, name, content, message):
    write_merges(tmp_path, tokenizer_class="GPT2Tokenizer")
    (tmp_path / name).write_text(content)
    with pytest.raises(StartError, match=message):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": False, "vocab_size": 150},
        {"user_defined_symbols": ["<tool>", "\n"]},
        {"add_dummy_prefix": False, "user_defined_symbols": ["<tool>", "\n\n", "▁▁", "▁▁▁"]},
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    ],
    ids=["llama", "unknowns", "user-defined", "gemma", "normalized"],
)
def test_a_tokenizer_model_gives_the_ids_of_sentencepiece(tmp_path, options):
    theirs = write_tokenizer_model(tmp_path, **options)
    ours = Tokenizer(tmp_path)
    # Alone, a user-defined piece gets no space before it, as in transformers.
    for text in sorted(set(awkward_texts("<tool>")) - {"<tool>", "\n"}):
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        if theirs.unk_id() not in ids:
            assert ours.decode(ids) == theirs.decode(ids)


def test_a_unigram_model_gives_the_ids_of_transformers(tmp_path):
    # SentencePiece breaks exact ties, as in runs of spaces, by its own rounding.
    owner = write_tokenizer_model(tmp_path, model_type="unigram")
    ours, theirs = Tokenizer(tmp_path), transformers.TokenizersBackend.from_pretrained(tmp_path)
    for text in awkward_texts("</s>"):
        if "<0x41>" not in text:  # which transformers reads as "A"
            assert ours.encode(text) == theirs.encode(text, add_special_tokens=False), text
    assert ours.encode("a <0x41>") == owner.encode("a <0x41>")


def test_runs_of_spaces_with_equal_scores_merge_from_the_left(tmp_path):
    write_tokenizer_model(tmp_path)
    path = tmp_path / "tokenizer.model"
    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    pieces = [piece for piece in proto.pieces if not piece.piece.startswith("▁▁")]
    proto.ClearField("pieces")
    proto.pieces.extend(pieces)
    for length in (2, 4, 8, 5, 16, 12, 3, 13, 6, 7, 9, 10, 11, 14, 15):
        proto.pieces.add(piece="▁" * length, score=-1e9)
    path.write_bytes(proto.SerializeToString())
    ours, theirs = Tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(str(path))
    for length in range(40):
        assert ours.encode(text := f"a{' ' * length}the") == theirs.encode(text)


@pytest.mark.parametrize("legacy", [True, False])
def test_a_tokenizer_model_reads_added_tokens_as_its_config_says(tmp_path, legacy):
    theirs = write_tokenizer_model(tmp_path, control_symbols=["<reserved>"])
    size = len(theirs)
    listed = {size: {"content": "<|end|>", "special": True, "normalized": True}}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "added_tokens_decoder": listed}
    write_json(tmp_path / "tokenizer_config.json", config)
    ours, hello = Tokenizer(tmp_path), theirs.encode("hello")
    assert ours.special_ids == {0, 1, 2, 3, size}
    assert ours.named_tokens["eos_token"] == "</s>"
    ids = ours.encode("hello<|end|>hello</s>")
    if legacy:
        assert ids == [1, *hello, size, *hello, 2]
    else:
        oracle = transformers.LlamaTokenizer.from_pretrained(tmp_path)
        for text in awkward_texts("<|end|>", "</s>", "<reserved>"):
            expected = oracle.encode(text, add_special_tokens=False)
            assert ours.encode(text, add_special_tokens=False) == expected, text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", "IQ== 0\nIg== 1\n", "is a tiktoken file.*save_pretrained"),
        ("tokenizer.model", "version https://git-lfs.github.com/spec/v1\n", "not a SentencePiece"),
        ("tokenizer.model", "", "not a SentencePiece"),
        ("tokenizer_config.json", '{"tokenizer_class": "ChatGLMTokenizer"}', "ChatGLMTokenizer"),
    ],
)
def test_a_tokenizer_model_that_cannot_be_reproduced_is_refused(tmp_path, name, content, message):
    write_tokenizer_model(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(StartError, match=message):
        Tokenizer(tmp_path)


def test_an_option_of_sentencepiece_that_is_not_reproduced_is_named(tmp_path):
    write_tokenizer_model(tmp_path, treat_whitespace_as_suffix=True)
    with pytest.raises(StartError, match="treat_whitespace_as_suffix"):
        Tokenizer(tmp_path)
