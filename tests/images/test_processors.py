"""A chat's tokens and pixels are those that transformers makes from the same files."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma3.processing_gemma3 import Gemma3Processor
from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4
from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

from ferrule.images.config import read_image_processor
from ferrule.utils.errors import BadRequest, StartError
from ferrule.weights.hub import find_model
from tests.support.images import (
    FAMILIES,
    IMAGE,
    add_image_files,
    front_end,
    noise,
    pixels_of,
    request_of,
)

SIZES = [(1, 1), (20, 20), (33, 17), (17, 33), (131, 97), (150, 2), (3, 140), (64, 65)]
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
PAN_AND_SCAN |= {"pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2}


def idefics3_oracle(folder, tokenizer, picture, tiles):
    images = Idefics3ImageProcessorPil.from_pretrained(folder)
    given = images([picture], return_row_col_info=True)
    text = Idefics3Processor(images, tokenizer, 25).replace_image_token(given, 0)
    return "<image>", text, given["pixel_values"][0], [t.transpose(2, 0, 1) for t in tiles]


def qwen_oracle(folder, tokenizer, picture, tiles):
    images = qwen.Qwen2VLImageProcessorPil.from_pretrained(folder)
    given = images([picture])
    text = "<|image_pad|>" * (given["image_grid_thw"].prod() // images.merge_size**2)
    patches, *grid = images.patchify(tiles[0].transpose(2, 0, 1), 2, 2, 2)
    assert grid == list(given["image_grid_thw"][0, 1:])
    return "<|image_pad|>", text, given["pixel_values"], patches


def gemma3_oracle(folder, tokenizer, picture, tiles):
    images = Gemma3ImageProcessorPil.from_pretrained(folder)
    tokenizer.image_token, tokenizer.boi_token, tokenizer.eoi_token = FAMILIES["gemma3"][0]
    tokenizer.boi_token_id = IMAGE + 1
    given = images([picture])
    text = Gemma3Processor(images, tokenizer, image_seq_length=25).replace_image_token(given, 0)
    return "<start_of_image>", text, given["pixel_values"], [t.transpose(2, 0, 1) for t in tiles]


def gemma4_oracle(folder, tokenizer, picture, tiles):
    given = gemma4.Gemma4ImageProcessorPil.from_pretrained(folder)([picture])
    names = dict(zip(("image_token", "boi_token", "eoi_token"), FAMILIES["gemma4"][0], strict=True))
    text = Gemma4Processor.replace_image_token(SimpleNamespace(**names), given, 0)
    real = given["pixel_values"][0][given["image_position_ids"][0, :, 0] >= 0]
    return "<|image|>", text, real, gemma4.convert_image_to_patches(tiles[0].transpose(2, 0, 1), 2)


@pytest.mark.parametrize(
    ("family", "keys", "oracle"),
    [
        ("idefics3", {}, idefics3_oracle),
        ("idefics3", {"do_image_splitting": False}, idefics3_oracle),
        ("idefics3", {"size": {"longest_edge": 14}, "resample": 3}, idefics3_oracle),
        ("qwen3_vl", {}, qwen_oracle),
        ("qwen3_vl", {"min_pixels": 256, "max_pixels": 4096, "do_rescale": False}, qwen_oracle),
        ("gemma3", {}, gemma3_oracle),
        ("gemma3", PAN_AND_SCAN, gemma3_oracle),
        ("gemma4", {}, gemma4_oracle),
    ],
)
async def test_tokens_and_pixels_agree_with_transformers(tmp_path, family, keys, oracle):
    folder = add_image_files(tmp_path, family, **keys)
    server, tokenizer = (
        front_end(folder, FAMILIES[family][3]),
        PreTrainedTokenizerFast.from_pretrained(folder),
    )
    ours = server.checkpoint.image_processor
    parts = [{"type": "image"}, {"type": "text", "text": "\nWhat is it?"}]
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=False, add_generation_prompt=True
    )
    for size in SIZES:
        request = await request_of(server, picture := noise(*size), "\nWhat is it?")
        tiles = [(pixels_of(image) - ours.mean) / ours.std for image in request.images]
        placeholder, text, expected, values = oracle(folder, tokenizer, picture, tiles)
        assert list(request.prompt) == tokenizer.encode(chat.replace(placeholder, text)), size
        np.testing.assert_allclose(values, expected, rtol=1e-5, atol=1e-5, err_msg=str(size))
        spans = [n for image in request.images for n in range(image.start, image.end)]
        assert spans == [n for n, token in enumerate(request.prompt) if token == IMAGE]


def processor_with(folder, family, overrides="{}", **keys):
    config = json.loads((add_image_files(folder, family, **keys) / "config.json").read_text())
    return read_image_processor(folder, config, overrides)


def random_sizes(count):
    rng = random.Random(0)
    return [(int(2 ** rng.uniform(0, 13)), int(2 ** rng.uniform(0, 13))) for _ in range(count)]


def test_sizes_at_the_published_settings_agree_with_transformers(tmp_path):
    areas = {"shortest_edge": 65536, "longest_edge": 16777216}
    our_qwen = processor_with(tmp_path, "qwen3_vl", patch_size=16, size=areas)
    our_gemma = processor_with(tmp_path / "gemma", "gemma4", patch_size=16, max_soft_tokens=280)
    for width, height in random_sizes(3000):
        if max(width, height) <= 200 * min(width, height):  # transformers refuses the others
            (crop,) = our_qwen.layout(width, height, 16384).crops
            assert crop.size[::-1] == qwen.smart_resize(height, width, 32, *areas.values())
        (crop,) = our_gemma.layout(width, height, 280).crops
        assert crop.size[::-1] == gemma4.get_aspect_ratio_preserving_size(
            height, width, 16, 2520, 3
        )


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
@pytest.mark.parametrize("most", [1, 3, 40])
def test_a_picture_of_any_shape_stays_within_the_plans_tokens(tmp_path, family, most):
    processor, side = processor_with(tmp_path, family), FAMILIES[family][3]
    for size in random_sizes(500):
        (crop,) = processor.layout(*size, most).crops
        assert 0 < crop.size[0] * crop.size[1] == crop.tokens * side**2 <= most * side**2


@pytest.mark.full
@pytest.mark.parametrize("size", [(640, 480), (301, 2500), (2048, 2048)])
async def test_smolvlms_own_files_give_transformers_tokens_and_pixels(size):
    folder = find_model("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False)
    theirs, picture = Idefics3Processor.from_pretrained(folder), noise(*size)
    parts = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    text = theirs.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    expected = theirs(text=text, images=[picture])
    request = await request_of(front_end(folder, 64), picture, "What is it?")
    tiles = [pixels_of(image).transpose(2, 0, 1) / 127.5 - 1 for image in request.images]
    assert list(request.prompt) == expected["input_ids"][0]
    np.testing.assert_allclose(tiles, expected["pixel_values"][0], atol=1e-6)


def test_the_flag_wins_over_the_files_and_the_newer_file_over_the_older(tmp_path):
    assert processor_with(tmp_path, "qwen3_vl").max_tokens == 64
    assert processor_with(tmp_path, "qwen3_vl", '{"image": {"max_pixels": 320}}').max_tokens == 20
    size = '{"image": {"size": {"longest_edge": 160}}}'
    assert processor_with(tmp_path, "qwen3_vl", size, max_pixels=4096).max_tokens == 10
    newer = {"image_processor": {"patch_size": 2, "max_pixels": 48}}
    (tmp_path / "processor_config.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(newer).encode())
    config = {"model_type": "qwen3_5", "image_token_id": IMAGE}
    assert read_image_processor(tmp_path, config).max_tokens == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mm_process_config": {"max_pixels": 5}}, "takes an object such as"),
        ({"mm_process_config": {"image": {"max_pixel": 5}}}, "'max_pixel'.*max_pixels"),
        ({"mm_process_config": {"image": {"patch_size": 0}}}, "patch_size"),
        ({"mm_process_config": {"image": {"image_std": [1, 0, 1]}}}, "image_std"),
        ({"mm_process_config": {"image": {"do_resize": False}}}, "do_resize"),
        ({"limit_mm_data_per_request": {"images": 1}}, "takes an object such as"),
        ({"limit_mm_data_per_request": {"image": -1}}, "takes an object such as"),
        ({"allowed_media_domains": "https://example.com"}, "no scheme, port or path"),
        ({"allowed_media_domains": "*example.com"}, "no scheme, port or path"),
        ({"allowed_local_media_path": "/no/such/folder"}, "is not a folder"),
        ({"allow_local_media_files": True}, "--allowed-local-media-path"),
    ],
)
def test_a_bad_flag_stops_the_start(tmp_path, options, message):
    with pytest.raises(StartError, match=message):
        front_end(add_image_files(tmp_path, "qwen3_vl"), **options)


async def test_tiles_that_the_tower_cannot_take_never_reach_the_worker(tmp_path):
    server = front_end(add_image_files(tmp_path, "gemma3", size={"height": 24, "width": 24}))
    with pytest.raises(BadRequest, match="vision tower does not take"):
        await request_of(server, noise(9, 9))
