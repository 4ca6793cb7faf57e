"""An encoded image's size from its header, and its pixels. Both are upright, as EXIF says."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from aligner_data.errors import BadRow

Size = tuple[int, int]  # the width and the height

MAX_PIXELS = 89_478_485  # Pillow's own limit, which is a quarter of a gigabyte in RGB
# Pillow reads more, and starts Ghostscript for one of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_TURNED_ON_ITS_SIDE = (5, 6, 7, 8)
_PNG_SIGNATURE_BYTES, _PNG_CHUNK = 8, struct.Struct(">I4s")
_PNG_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")


class Unreadable(BadRow):
    """The argument is what follows "The image NAME" in a sentence."""


def size_of(data: bytes) -> Size:
    """The size that `decode` gives. Only an image whose header may not tell it, or that looks cut, is decoded."""
    with _opened(data) as image:
        if not _header_suffices(image, data):
            return upright(image).size
        # A PNG's own `getexif` would decode it.
        is_turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _TURNED_ON_ITS_SIDE
        return (image.height, image.width) if is_turned else image.size


def decode(data: bytes) -> Image.Image:
    """The pixels in RGB."""
    with _opened(data) as image:
        return upright(image)


def upright(image: Image.Image) -> Image.Image:
    """What transformers' `load_image` gives, except that 16 bits are scaled to 8, which it clips to white."""
    _check(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def as_png(image: Image.Image) -> bytes:
    """Encode pixels without loss."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            _check(image)
            yield image
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(f"has more than {MAX_PIXELS:,} pixels, which is the limit. Scale it down") from None
    except UnidentifiedImageError:
        raise Unreadable(f"is in none of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders share no narrower class.
        raise Unreadable(f"cannot be decoded: {str(error).rstrip('.')}") from None


def _check(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise Unreadable(f"has {image.width} x {image.height} pixels, and the limit is 1 to {MAX_PIXELS:,}. Scale it")
    if image.mode in ("I", "F"):
        raise Unreadable("has 32 bits a pixel, whose range is not known. Convert it to 8 bits")


def _header_suffices(image: Image.Image, data: bytes) -> bool:
    if image.format in ("JPEG", "MPO"):
        return data[-4096:].rstrip(b"\0\r\n").endswith(b"\xff\xd9")
    if image.format == "PNG":
        return _png_is_whole_and_plain(data)
    return image.format in ("WEBP", "GIF", "BMP")


def _png_is_whole_and_plain(data: bytes) -> bool:
    """Whether the file reaches its end, and has no chunk behind the pixels that could turn it."""
    place, is_behind = _PNG_SIGNATURE_BYTES, False
    while place + _PNG_CHUNK.size <= len(data):
        length, kind = _PNG_CHUNK.unpack_from(data, place)
        if kind == b"IEND":
            return True
        is_behind |= kind == b"IDAT"
        place += _PNG_CHUNK.size
        if is_behind and kind in _PNG_METADATA and not data.startswith(b"date:", place):  # ImageMagick ends in dates
            return False
        place += length + 4  # and a checksum
    return False
