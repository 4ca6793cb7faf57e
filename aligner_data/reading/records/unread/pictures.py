"""Takes in a row's column of images. A Docker image or a document's cover under that name stays metadata."""

from collections.abc import Mapping
from typing import Any

from aligner_data.errors import show
from aligner_data.reading.records.example import Chat, Example, Plain
from aligner_data.reading.records.images import has_places, listed_images, with_images
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.unread.looks import is_media


def adopt_images(example: Example, row: Mapping[str, Any], binding: Binding, found: Findings) -> None:
    """Gives the example the images of its parts and of its column. A column that cannot be read is left to the vote."""
    named = [key for field, key in binding.optional if field == "images"]
    side, reader = example.sides[0], found.rules.images
    has_prompt = type(side) is Chat or (type(side) is Plain and bool(side.prompt))
    usual = [key for _, key in binding.watched if folded(key) in ("image", "images")]
    column, values = "images", []
    for key in named or (usual if has_prompt and not isinstance(reader, str) else ()):
        own = listed_images(row[key])
        if own and not (named or has_places(side) or is_media(own) or _is_a_file(own[0], found)):
            continue
        if own and values:
            found.rules.refuse(f"the row has images in {show(column)} and in {show(key)}. Set data.columns.images.")
        if own or reader is not None:
            column, values = (key, own) if own else (column, values)
            found.read_columns += (key,)
            example.extras.pop(key, None)
    if values or found.images is not None:
        with_images(example, values, column, found)


def _is_a_file(value: Any, found: Findings) -> bool:
    reader = found.rules.images
    return reader is not None and not isinstance(reader, str) and reader.finds(value, found.rules.image_folder)
