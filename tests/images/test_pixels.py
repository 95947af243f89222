"""Files as cameras and editors save them read as a viewer shows them; bad ones get a 400."""

import itertools
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from ferrule.engine import limits
from ferrule.images.pixels import as_file, as_seen, open_picture
from ferrule.utils.errors import BadRequest
from tests.support.images import noise, saved

PICTURE = noise(12, 7)
RGB = np.asarray(PICTURE)


def opened(data):
    return open_picture(data, limits.MAX_IMAGE_PIXELS, limits.MAX_IMAGE_SIDE, "field")


def seen(data):
    picture = as_seen(opened(data), "field")
    assert picture.mode == "RGB"
    return np.asarray(picture).astype(int)


def thrice(grey):
    return np.stack([grey] * 3, -1)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "BMP", "TIFF"])
def test_a_lossless_file_gives_its_pixels(kind):
    assert np.array_equal(seen(saved(PICTURE, kind, lossless=True)), RGB)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(kind, orientation):
    upright = np.kron(RGB[:2, :3], np.ones((16, 16, 1), np.uint8))
    # How a camera stores that view, from EXIF's own table.
    turned = upright.swapaxes(0, 1)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    options = {"quality": 100, "subsampling": 0} if kind == "JPEG" else {"lossless": True}
    data = saved(Image.fromarray(stored[orientation - 1]), kind, exif=exif, **options)
    np.testing.assert_allclose(seen(data), upright, atol=2 if kind == "JPEG" else 0)


def test_damaged_exif_does_not_lose_the_picture():
    assert np.array_equal(seen(saved(PICTURE, exif=b"Exif\0\0nonsense")), RGB)


def test_grey_of_every_depth_keeps_its_brightness():
    grey = RGB[..., 0]
    deep = grey.astype(np.uint16) * 257
    big_endian = Image.frombytes("I;16B", PICTURE.size, (deep & 0xFF00).astype(">u2").tobytes())
    for data in (
        saved(Image.fromarray(grey)),
        saved(Image.fromarray(deep)),
        saved(big_endian, "TIFF"),
    ):
        assert np.array_equal(seen(data), thrice(grey))
    assert np.array_equal(seen(saved(Image.fromarray(grey > 127))), thrice(255 * (grey > 127)))
    clear = saved(Image.fromarray(deep), transparency=int(deep[0, 0]))
    assert np.array_equal(seen(clear), thrice(np.where(grey == grey[0, 0], 255, grey)))


def half_ink_profile():
    """An ICC profile of a press whose cyan ink is a middle grey, and that has no colours."""
    corners = [
        (0 if k else 255 - 127 * c, 128, 128) for c, _, _, k in itertools.product((0, 1), repeat=4)
    ]
    identity = struct.pack(">9i", *(65536 * (n % 4 == 0) for n in range(9)))
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + 4 * ramp + bytes(sum(corners, ())) + 3 * ramp
    tags = struct.pack(">I4sII", 1, b"A2B0", 144, len(table))
    head = (
        struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    )
    return head.ljust(128, b"\0") + tags + table


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_shows_its_inks_by_its_profile_if_it_has_one(kind):
    red, black = (Image.new("CMYK", (8, 8), inks) for inks in [(0, 255, 255, 0), (0, 0, 0, 255)])
    np.testing.assert_allclose(seen(saved(red, kind))[0, 0], (255, 0, 0), atol=2)
    np.testing.assert_allclose(seen(saved(black, kind, icc_profile=b"damaged")), 0, atol=2)
    # A lightness of 50 is 119 in sRGB.
    np.testing.assert_allclose(
        seen(
            saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), kind, icc_profile=half_ink_profile())
        ),
        119,
        atol=3,
    )


def test_transparency_shows_white_through_it():
    value, alpha = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    expected = thrice(np.round(value * (alpha / 255) + (255 - alpha)))
    rgba = Image.fromarray(np.dstack([value, value, value, alpha]))
    for data in (saved(rgba), saved(rgba.convert("LA")), saved(rgba, "WEBP", lossless=True)):
        assert np.array_equal(seen(data), expected)
    palette = Image.new("P", (2, 1))
    palette.putpalette([0, 0, 0, 200, 0, 0])
    palette.putpixel((1, 0), 1)
    for kind in ("PNG", "GIF"):
        assert seen(saved(palette, kind, transparency=0)).tolist() == [[[255] * 3, [200, 0, 0]]]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    data = saved(first, kind, save_all=True, append_images=[second], lossless=True)
    assert (seen(data) == (255, 0, 0)).all()


def test_a_callers_picture_is_read_alike_and_left_as_it_was():
    picture = PICTURE.convert("RGBA")
    picture.getexif()[ExifTags.Base.Orientation] = 6
    assert np.array_equal(
        seen(as_file(picture, "field")), ImageOps.exif_transpose(picture).convert("RGB")
    )
    assert (picture.mode, picture.size) == ("RGBA", PICTURE.size)


def claiming(width, height):
    """A small PNG whose header gives another size."""
    data, header = saved(PICTURE), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def with_tiles(side):
    """Pillow writes no tiles, so two other tags become TileWidth and TileLength."""
    data = saved(PICTURE, "TIFF", tiffinfo={60000: side, 60001: side})
    for other, tag in ((60000, 322), (60001, 323)):
        data = data.replace(struct.pack("<H", other), struct.pack("<H", tag), 1)
    return data


def with_scans(count):
    data = saved(PICTURE, "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * count + data[-2:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (claiming(8193, 8192), "8193 x 8192 pixels"),
        (claiming(1, 40000), "on a side"),
        (claiming(2**20, 2**20), "too many pixels"),
        (with_tiles(30000), "30000 x 30000"),
        (with_scans(200), "too many scans"),
        (saved(PICTURE, "EPS"), "not a JPEG, PNG"),
        (b"<svg/>", "not a JPEG, PNG"),
        (b"", "not a JPEG, PNG"),
    ],
    ids=range(8),
)
def test_a_costly_or_foreign_file_is_refused_before_it_is_decoded(monkeypatch, data, message):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(BadRequest, match=f"^field: .*{message}"):
        opened(data)


def test_a_cut_file_and_samples_of_no_known_range_are_refused():
    with pytest.raises(BadRequest, match="damaged"):
        seen(saved(noise(64, 64), "JPEG")[:-999])
    with pytest.raises(BadRequest, match="32-bit"):
        seen(saved(PICTURE.convert("F"), "TIFF"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_any_damage_gives_a_picture_or_a_bad_request(kind):
    rng, whole, refused = random.Random(0), saved(PICTURE, kind), 0
    for _ in range(150):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        for _ in range(3):
            data[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        try:
            assert as_seen(open_picture(bytes(data), 2**16, 2**10, "field"), "field").mode == "RGB"
        except BadRequest:
            refused += 1
    assert 0 < refused < 150
