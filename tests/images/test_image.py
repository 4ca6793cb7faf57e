"""An image's forms, its size from the header, and its pixels."""

import base64
import json
import os
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest
from transformers.image_utils import load_image

from aligner_data.errors import BadRow
from aligner_data.images.image import Image, ImageReader
from aligner_data.images.pixels import decode, size_of
from tests.images.pictures import encoded, noise


def read(value, folder):
    return ImageReader("<image>").read(value, folder, "in the row")


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


@pytest.mark.parametrize("orientation", [None, 3, 5, 6, 8])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_the_size_and_the_pixels_are_those_that_transformers_loads(tmp_path, kind, orientation):
    (path := tmp_path / "image").write_bytes(data := encoded(noise(24, 16), kind, orientation))
    expected = load_image(str(path))
    assert size_of(data) == expected.size
    assert decode(data).tobytes() == expected.tobytes()


def test_an_orientation_behind_the_pixels_of_a_png_counts():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    data = encoded(noise(24, 16))
    data = data[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + data[-12:]
    assert size_of(data) == decode(data).size == (16, 24)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_size_needs_no_decoding(monkeypatch, kind):
    data = encoded(noise(24, 16), kind)
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", None)
    assert size_of(data) == (24, 16)


def test_sixteen_bits_are_scaled_and_not_clipped():
    data = encoded(PIL.Image.fromarray(np.array([[0, 0x4000, 0xFFFF]], np.uint16)))
    assert np.asarray(decode(data))[0, :, 0].tolist() == [0, 0x40, 0xFF]


def test_all_forms_of_one_file_are_one_image(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(data := encoded(noise(24, 16)))
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    forms = ["a b.png", path, path.as_uri(), data, url, url.partition(",")[2], {"bytes": data, "path": "x"}]
    images = [read(form, tmp_path) for form in forms]
    assert len({(image.size, image.digest) for image in images}) == 1
    for image in [*images, read(noise(24, 16), None)]:
        stored = Image.from_json(image.digest, json.loads(json.dumps(image.to_json())))
        assert stored == image
        assert stored.pixels().tobytes() == noise(24, 16).tobytes()


def stating(width, height):
    data = encoded(noise(2, 2))
    return data[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + data[24:29]) + data[33:]


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (None, "does not exist"),
        (b"not an image", "none of the formats"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "none of the formats"),
        (encoded(noise(64, 64), "JPEG")[:-500], "cannot be decoded"),
        (encoded(noise(64, 64))[:-500], "cannot be decoded"),
        (stating(10_000, 10_000), "10000 x 10000 pixels.*89,478,485"),
        (stating(90_000, 90_000), "more than 89,478,485 pixels"),
        (encoded(PIL.Image.new("F", (4, 4)), "TIFF"), "32 bits"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(tmp_path, data, fault):
    if data:
        (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(BadRow, match=f"bad.jpg .*{fault}"):
        read("bad.jpg", tmp_path)


def test_what_is_no_local_file_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    faults = {
        "pipe.png": "no ordinary file",
        "https://example.invalid/a.png": "is an address",
        7: "in the row is of the type int",
    }
    for value, fault in faults.items():
        with pytest.raises(BadRow, match=fault):
            read(value, tmp_path)
    with pytest.raises(BadRow, match=r"data\.image_folder"):
        read("a.png", None)
