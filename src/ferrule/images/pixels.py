"""Decodes a picture into the colours that a viewer shows, and cuts it into tiles.

Only this module needs Pillow, so import it late. Pillow releases the GIL while it works.
"""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageCms

from ferrule.images.processors import ImageLayout
from ferrule.protocol.request import PromptImage
from ferrule.utils.errors import BadRequest

Picture = PIL.Image.Image

# Pillow has dozens more, which few people check for faults. Its EPS reader runs a program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")

_Turn = PIL.Image.Transpose
_UPRIGHT = {  # by EXIF's orientation
    2: _Turn.FLIP_LEFT_RIGHT,
    3: _Turn.ROTATE_180,
    4: _Turn.FLIP_TOP_BOTTOM,
    5: _Turn.TRANSPOSE,
    6: _Turn.ROTATE_270,
    7: _Turn.TRANSVERSE,
    8: _Turn.ROTATE_90,
}
_JPEG_SCAN = b"\xff\xda"


def open_picture(data: bytes, max_pixels: int, max_side: int, field: str) -> Picture:
    """Reads the header alone, and refuses a picture that would take too long or too much."""
    with _reading(field):
        picture = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
        tags = getattr(picture, "tag_v2", {})  # A TIFF is decoded in tiles, of any size.
        tile = tags.get(ExifTags.Base.TileWidth, 1), tags.get(ExifTags.Base.TileLength, 1)
        for width, height in (picture.size, tile):
            if width * height > max_pixels or max(width, height) > max_side:
                raise BadRequest(
                    f"The picture has {width} x {height} pixels. The limits are {max_pixels} in "
                    f"all and {max_side} on a side. Scale it down.",
                    field,
                )
    # Each scan is a pass over the whole picture, and real files have about ten. Other bytes of a
    # file, such as a live photo's video, spell the marker by chance once in 64 KiB.
    is_jpeg = picture.format in ("JPEG", "MPO") or "jpeg" in str(picture.info.get("compression"))
    strips = len(tags.get(ExifTags.Base.StripOffsets, tags.get(ExifTags.Base.TileOffsets, ())))
    if is_jpeg and data.count(_JPEG_SCAN) > 100 + strips + len(data) // 2**15:
        raise BadRequest("The JPEG has too many scans. Save it again.", field)
    if any(tile.codec_name == "bmp_rle" for tile in picture.tile):  # decoded in Python, slowly
        raise BadRequest("A compressed BMP is not supported. Save it as a PNG.", field)
    return picture


def as_seen(picture: Picture, field: str) -> Picture:
    """Upright, in 8-bit RGB, and over white. An animation gives its first frame."""
    with _reading(field):
        picture.load()
        turn = None
        with suppress(Exception):  # Viewers show a picture whose EXIF is damaged.
            turn = _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
        picture = _in_rgb(picture, field)
        return picture if turn is None else picture.transpose(turn)


def cut(picture: Picture, layout: ImageLayout, resample: int) -> list[PromptImage]:
    """The tiles, which have no place in a prompt yet."""
    for size in layout.resizes:
        picture = picture.resize(size, resample)
    tiles = []
    for box, (width, height), tokens in layout.crops:
        pixels = (picture.crop(box) if box else picture).resize((width, height), resample).tobytes()
        digest = hashlib.sha256(b"%d %d " % (height, width))
        digest.update(pixels)
        tiles.append(PromptImage(digest.digest(), 0, tokens, height, width, pixels))
    return tiles


def as_file(picture: Picture, field: str) -> bytes:
    """A Python caller's picture, in a format that loses nothing and is quick to write."""
    file = io.BytesIO()
    seen = as_seen(picture, field)
    with _reading(field):
        seen.save(file, "BMP")
    return file.getvalue()


def _in_rgb(picture: Picture, field: str) -> Picture:
    if picture.mode in ("I", "F"):
        message = "The picture has 32-bit samples, whose white is not known. Save it with 8 or 16."
        raise BadRequest(message, field)
    if picture.mode.startswith("I;16"):  # Pillow's conversion would clip at 255.
        samples = np.asarray(picture)
        grey = (samples >> 8).astype(np.uint8)
        if isinstance(clear := picture.info.get("transparency"), int):
            grey[samples == clear] = 255
        picture = PIL.Image.fromarray(grey)
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # With a damaged profile, as with none.
            screen = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(
                picture, io.BytesIO(profile), screen, outputMode="RGB"
            )
            picture = shown or picture
    if picture.has_transparency_data:
        layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
        picture = PIL.Image.new("RGB", layer.size, "white")
        picture.paste(layer, mask=layer)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


@contextmanager
def _reading(field: str) -> Iterator[None]:
    try:
        yield
    except BadRequest:
        raise
    except PIL.UnidentifiedImageError:
        message = "This is not a JPEG, PNG, WebP, GIF, BMP or TIFF picture, or it is damaged."
        raise BadRequest(message, field) from None
    except PIL.Image.DecompressionBombError:
        raise BadRequest("The picture has far too many pixels. Scale it down.", field) from None
    except Exception as error:  # Pillow's readers raise many kinds for a damaged file.
        raise BadRequest(f"The picture is damaged: {str(error)!a:.200}.", field) from None
