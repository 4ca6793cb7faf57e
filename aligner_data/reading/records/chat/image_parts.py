"""Reads the image of a content part or a cell.

While a row is built, each of its images is a character of its own, so that two sides share a prompt only if they share
its images.
"""

from collections.abc import Mapping
from typing import Any

from aligner_data.errors import BadRow, ConfigError
from aligner_data.reading.records.example import IMAGE
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import is_empty, written_out

IMAGE_PARTS = ("image", "image_url", "input_image")
FIRST_NUMBERED, MOST_IMAGES = 0x10E000, 4096
# Where a part has its image: in transformers, and at OpenAI, Anthropic, Amazon and Google.
_HOLDERS = ("image", "image_url", "url", "path", "base64", "source", "data", "fileuri", "file_uri", "uri", "s3location")


class ImagesFound(ConfigError):
    """A row has an image, and its source has not been told whether the model reads images."""


def place_of_part(part: Mapping[str, Any], what: str, found: Findings) -> str:
    """The character that stands for a content part's image. One with no image of its own takes the row's next."""
    if "file_id" in part:
        raise BadRow(f"{what} names a file at OpenAI, and nothing that a row names is fetched. Give the image itself.")
    if (reader := found.rules.images) is None:
        raise ImagesFound(f"{what} is an image.")
    if isinstance(reader, str):
        raise BadRow(f"{what} is an image, and {reader}")
    value: Any = part
    while isinstance(value, Mapping) and is_empty(value.get("bytes")):
        inner = {str(key).lower(): each for key, each in value.items() if not is_empty(each)}
        value = next((inner[key] for key in _HOLDERS if key in inner), None)
    found.images = found.images or []
    if value is None:
        return IMAGE
    image, digests = reader.read(value, found.rules.image_folder, f"in {what}"), [each.digest for each in found.images]
    if image.digest not in digests:
        if len(digests) == MOST_IMAGES:
            raise BadRow(f"the row has more than {MOST_IMAGES:,} images.")
        found.images.append(image)
    return chr(FIRST_NUMBERED + [*digests, image.digest].index(image.digest))


def listed_images(value: Any) -> list[Any]:
    """The images in a cell, which holds one or a list of them."""
    value = (written_out(value) or value) if isinstance(value, str) and value[:1] in "[{" else value
    values = list(value) if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O" else [value]
    return [each for each in values if not is_empty(each) and not (isinstance(each, str) and each == "[]")]
