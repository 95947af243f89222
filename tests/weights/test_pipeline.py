"""sentence-transformers' files: what is read from them, refused in them, and fetched of them."""

import json

import pytest

from ferrule.utils.errors import StartError
from ferrule.weights.pipeline import read_pipeline
from ferrule.weights.snapshots import needed_files
from tests.support.pooling import write_stages

BERT, CHAT = {"architectures": ["BertModel"]}, {"architectures": ["Qwen3ForCausalLM"]}
MEAN = ("Pooling", {"pooling_mode": "mean"})
DENSE = {"in_features": 4, "out_features": 4}


@pytest.mark.parametrize(
    ("config", "mode"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode_max_tokens": True}, "max"),
        ({"pooling_mode_lasttoken": True}, "last"),
        ({"pooling_mode": ["cls"], "pooling_mode_max_tokens": True}, "cls"),
        ({}, "mean"),
    ],
)
def test_both_spellings_of_the_mode(tmp_path, config, mode):
    pipeline = read_pipeline(write_stages(tmp_path, ("Pooling", config)), CHAT)

    assert (pipeline.task, pipeline.mode, pipeline.normalize) == ("embed", mode, False)


def test_without_those_files_the_architecture_and_the_flag_decide(tmp_path):
    reward = {"architectures": ["LlamaForSequenceClassification"]}
    cases = [(BERT, False), (CHAT, False), (CHAT, True), (reward, True)]

    tasks = [read_pipeline(tmp_path, *case).task for case in cases]

    assert tasks == ["embed", "generate", "embed", "classify"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_alike(tmp_path, encoding):
    clean = read_pipeline(write_stages(tmp_path, MEAN, ("Normalize", None)), BERT)
    for path in tmp_path.rglob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1)
        path.write_text(f"\n{text}\n\n", encoding, newline="\r\n")

    assert clean.normalize
    assert read_pipeline(tmp_path, BERT) == clean


@pytest.mark.parametrize(
    ("stages", "reason"),
    [
        ([("Pooling", {"pooling_mode": "weightedmean"})], "pools by 'weightedmean'"),
        ([("Pooling", {"pooling_mode_mean_sqrt_len_tokens": True})], "mean_sqrt_len"),
        ([("Pooling", {"pooling_mode": ["cls", "mean"]})], "'cls and mean'"),
        ([("Pooling", None)], "Cannot read .*1_Pooling"),
        ([("SpladePooling", {})], "SpladePooling"),
        ([MEAN, ("Normalize", None), ("Dense", DENSE)], "Dense' where"),
        ([MEAN, ("Dense", DENSE | {"use_residual": True})], "use_residual"),
        ([MEAN, ("Dense/../..", None)], "not the name of a folder"),
    ],
)
def test_a_stage_that_would_not_be_applied_is_refused_by_name(tmp_path, stages, reason):
    with pytest.raises(StartError, match=reason):
        read_pipeline(write_stages(tmp_path, *stages), BERT)


def test_the_stages_are_fetched_and_other_exports_are_not():
    small = ["config.json", "tokenizer.json", "modules.json", "config_sentence_transformers.json"]
    small += ["1_Pooling/config.json", "2_Dense/config.json"]
    weights = ["model.safetensors", "2_Dense/model.safetensors", "3_Dense/pytorch_model.bin"]
    listing = [*small, *weights, "2_Dense/pytorch_model.bin", "onnx/config.json", "onnx/model.onnx"]

    assert sorted(needed_files(listing, False)) == sorted(small)
    assert sorted(needed_files(listing, True)) == sorted(small + weights)
