"""Token maps in every form that FR-Spec's users have, and the ones that must be refused."""

import json
import os
import zipfile

import huggingface_hub
import pytest
import sentencepiece
import torch

from ferrule.utils.errors import StartError
from ferrule.weights import token_map
from ferrule.weights.token_map import read_token_map, write_token_map

VOCAB = 70_000
IDS = [11, 3, 69_999, 256, 0, 65_536]  # a pickle spells these in one, two and four bytes


def read(path, tokenizer=None):
    return read_token_map(str(path), VOCAB, tokenizer)


def refusal(path, tokenizer=None):
    with pytest.raises(StartError) as caught:
        read(path, tokenizer)
    message = str(caught.value)
    assert message.startswith("--speculative-token-map: ")
    assert path.name in message
    return message


def tokenizer_folder(folder, vocab, **keys):
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocab}} | keys))
    return folder


@pytest.mark.parametrize(
    "value",
    [
        IDS,
        [*IDS, 3, 11],
        tuple(IDS),
        torch.tensor(IDS),
        torch.tensor(IDS, dtype=torch.int32),
        torch.tensor([[token, -1] for token in IDS])[:, 0],
        {"d2t": torch.tensor(sorted(IDS)) - torch.arange(6), "t2d": torch.ones(VOCAB).bool()},
    ],
    ids=["list", "duplicates", "tuple", "int64", "int32", "strided", "d2t"],
)
def test_what_torch_saved_is_read(tmp_path, value):
    torch.save(value, path := tmp_path / "freq_6.pt")

    assert read(path) == tuple(sorted(IDS))


@pytest.mark.parametrize(("end_token", "distinct"), [(5, 8192), (69_999, 8193)])
def test_a_map_may_hold_one_id_more_than_its_name_says(tmp_path, end_token, distinct):
    torch.save([*range(8191, -1, -1), end_token], path := tmp_path / "freq_8192.pt")

    ids = read(path)

    assert len(ids) == distinct
    assert ids == tuple(sorted({*range(8192), end_token}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(IDS),
        "\r\n" + json.dumps(IDS, indent=2).replace("\n", "\r\n"),
        "\n".join(map(str, IDS)),
        "\r\n\r\n".join(f" {token}\t" for token in IDS) + "\r\n",
        ", ".join(map(str, IDS)),
        ",".join(map(str, IDS)),
        "  ".join(map(str, IDS)),
        "".join(f"{token},\n" for token in IDS),
        "11, 3,\n69999, 256,\n0, 65536\n",
        "11 3 69999 256 0 11 3 0\n65536\n",
    ],
)
def test_json_and_text_are_read_however_they_were_saved(tmp_path, text, encoding):
    (path := tmp_path / "map").write_bytes(text.encode(encoding))

    assert read(path) == tuple(sorted(IDS))


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ([], "holds no token ids"),
        (torch.tensor([], dtype=torch.int64), "holds no token ids"),
        ([1, VOCAB], "is 70000, and this model's token ids run from 0 to 69999"),
        (torch.tensor([1, -1]), "is -1, and this model's token ids"),
        ({"d2t": torch.tensor([0, VOCAB - 1])}, "is 70000"),
        ([1, True], "is bool, not an integer"),
        ([1, 2.0], "is 2.0, not an integer"),
        (torch.tensor([1.0]), "not a signed integer"),
        (torch.tensor([1.0]).bfloat16(), "not a signed integer"),
        (torch.tensor([[1, 2]]), "must hold a list of token ids"),
        ({"weight": torch.tensor([1])}, "must hold a list of token ids"),
    ],
)
def test_a_saved_value_that_is_no_map_is_refused_with_the_reason(tmp_path, value, reason):
    torch.save(value, path := tmp_path / "freq.pt")

    assert reason in refusal(path)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "holds no token ids"),
        (b"\xef\xbb\xbf\r\n", "holds no token ids"),
        (b"[]", "holds no token ids"),
        (b"1\n2\nthree\n", "Line 3 of"),
        (b"1 70000", "is 70000"),
        (b"[1, 2", "not valid JSON"),
        (b"1 \xff\xfe\xfd", "neither UTF-8 text nor"),
        ("1\n2\n".encode("utf-16-le"), "neither UTF-8 text nor"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_text_that_is_no_map_is_refused_with_the_reason(tmp_path, data, reason):
    (path := tmp_path / "map.txt").write_bytes(data)

    assert reason in refusal(path)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("17 1200\n18 900\n", 1),
        ("\n0\t17\n1\t18\n", 2),
        (",0\n0,17\n1,18\n", 1),
        ("0,17,\n1,18,\n", 1),
        ("17\r\n\r\n1,200\r\n", 3),
        ("17\n1 200\n", 2),
        ("1,200", 1),
        ("17, 1,200, 18", 1),
        ("17 1,200", 1),
        ("17 1200, 18 900", 1),
    ],
)
def test_numbers_that_may_not_be_ids_are_refused_by_line(tmp_path, text, line):
    (path := tmp_path / "map.txt").write_bytes(text.encode())

    assert f"Line {line} of" in refusal(path)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    assert "No such file" in refusal(tmp_path / "freq.pt")
    assert "is a folder" in refusal(tmp_path)


def test_a_pickle_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save([Maker()], path := tmp_path / "freq.pt")

    assert "mkdir" in refusal(path)
    assert not (tmp_path / "made").exists()


def test_a_map_that_was_cut_off_anywhere_is_refused(tmp_path):
    write_token_map(path := tmp_path / "freq.pt", IDS, tmp_path)
    whole = path.read_bytes()

    for size in range(2, len(whole)):
        path.write_bytes(whole[:size])
        assert "damaged" in refusal(path)


def test_torch_reads_our_map_as_a_plain_list_in_its_order(tmp_path):
    write_token_map(path := tmp_path / "new" / "freq.pt", IDS, tmp_path)

    assert torch.load(path, weights_only=True) == IDS
    assert read(path) == tuple(sorted(IDS))
    assert list(path.parent.iterdir()) == [path]


def test_our_map_serves_the_same_tokenizer_and_no_other(tmp_path):
    base = tokenizer_folder(tmp_path / "base", {"a": 0, "b": 1, "<unused0>": 2})
    tuned = tokenizer_folder(tmp_path / "tuned", {"<tool>": 2, "b": 1, "a": 0}, added_tokens=[])
    unigram = tokenizer_folder(tmp_path / "unigram", [["a", -1.0], ["b", -2.0]])
    other = tokenizer_folder(tmp_path / "other", {"b": 0, "a": 1, "<unused0>": 2})
    write_token_map(path := tmp_path / "freq.pt", [1, 0], base)

    assert read(path, base) == read(path, tuned) == read(path, unigram) == read(path) == (0, 1)
    assert "made for another tokenizer" in refusal(path, other)


def test_a_tokenizer_in_older_files_is_checked_too(tmp_path):
    for name in ("bpe", "pieces"):
        (tmp_path / name).mkdir()
    (tmp_path / "bpe/vocab.json").write_text('{"a": 0, "b": 1}')
    with (tmp_path / "pieces/tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["ab"]), model_writer=file, model_type="char", minloglevel=2
        )
    same = tokenizer_folder(tmp_path / "same", {"a": 0, "b": 1})
    write_token_map(path := tmp_path / "freq.pt", [1, 0], tmp_path / "bpe")

    assert read(path, same) == (0, 1)
    assert "made for another tokenizer" in refusal(path, tmp_path / "pieces")


def test_our_map_has_a_version_and_a_later_one_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(token_map, "FORMAT_VERSION", 2)
        write_token_map(path := tmp_path / "freq.pt", IDS, tmp_path)

    with zipfile.ZipFile(path) as archive:
        assert json.loads(archive.read("archive/ferrule.json"))["version"] == 2
    assert "format version 2" in refusal(path)


def test_a_name_that_is_no_file_is_a_file_of_a_hub_repository(tmp_path, monkeypatch):
    torch.save(IDS, path := tmp_path / "cached.pt")
    files = {("owner/maps", "small/freq_6.pt"): str(path)}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key: files[key])

    assert read("owner/maps/small/freq_6.pt") == tuple(sorted(IDS))
    with pytest.raises(StartError, match=r"the hub did not give freq_7\.pt of owner/maps"):
        read("owner/maps/freq_7.pt")
