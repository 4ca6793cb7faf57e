"""Gives an example its images. The place of each in a text becomes `IMAGE`, and each side lists them in order."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.chat.image_parts import FIRST_NUMBERED, MOST_IMAGES, listed_images, place_of_part
from aligner_data.reading.records.example import IMAGE, Chat, Example, Plain, Side
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.unread.looks import is_media

if TYPE_CHECKING:
    from aligner_data.images.image import ImageReader

MARKER = "<image>"
_PLACE = re.compile(f"{MARKER}|[{IMAGE}{chr(FIRST_NUMBERED)}-{chr(FIRST_NUMBERED + MOST_IMAGES - 1)}]")
_TAGGED_CONTAINER = re.compile(r"[\w.-][\w./@-]+(:\d+/[\w./@-]+)?:[\w.-]+")  # such as python:3.11


def adopt_images(example: Example, row: Mapping[str, Any], binding: Binding, found: Findings) -> None:
    """Gives the example the images of its parts and of its column. A column that cannot be read is left to the vote."""
    named = [key for field, key in binding.optional if field == "images"]
    side, reader = example.sides[0], found.rules.images
    has_prompt = type(side) is Chat or (type(side) is Plain and bool(side.prompt))
    usual = [key for _, key in binding.watched if folded(key) in ("image", "images")]
    column = "images"
    given: list[str] = []
    for key in named or (usual if has_prompt and not isinstance(reader, str) else ()):
        values = listed_images(row[key])
        if values and not (named or _are_images(values, side, found.rules)):
            continue
        if values and given:
            found.rules.refuse(f"the row has images in {show(column)} and in {show(key)}. Set data.columns.images.")
        for number, value in enumerate(values, 1):
            column = key
            given.append(place_of_part({"image": value}, f"value {number} of the column {show(key)}", found))
        if reader is not None:
            found.read_columns += (key,)
            example.extras.pop(key, None)
    if found.images is None:
        return
    if not has_prompt:
        raise BadRow("the row has images, but no prompt for them to stand in. Give it messages, or a prompt.")
    sides = tuple(_placed(each, given, column, found) for each in example.sides)
    example.sides = sides
    texts = _texts(sides[0])[: (_first_question(sides[0]) or 0) + 1]
    asked_about = sides[0].images[: "".join(texts).count(IMAGE)]
    example.hashed_prompt = " ".join([texts[-1].replace(IMAGE, " "), *(image.digest for image in asked_about)])


def _are_images(values: list[Any], side: Side, rules: Rules) -> bool:
    """Whether a column of the usual name holds pictures, and not the name of a container or a number."""
    if is_media(values) or any(MARKER in text or IMAGE in text for text in _texts(side)):
        return True
    if not isinstance(name := values[0], str) or _TAGGED_CONTAINER.fullmatch(name):
        return False
    if rules.images is not None or name.startswith(("http://", "https://", "file://")):
        return True
    return rules.image_folder is not None and os.path.isfile(rules.image_folder / name)  # noqa: PTH113 (may be too long)


def _placed(side: Any, given: list[str], column: str, found: Findings) -> Chat | Plain:
    """The side with its images. `given` are the characters of those in the row's `column`."""
    images, reader = found.images or [], cast("ImageReader", found.rules.images)
    texts, ranges = _texts(side), dict(getattr(side, "untrained_ranges", None) or {})
    if type(side) is Plain:  # It may have been through the template.
        texts = [text.replace(reader.token, MARKER) for text in texts]
    places = [place for text in texts for place in _PLACE.findall(text)]
    open_places = sum(place in (MARKER, IMAGE) for place in places)
    if given and not places:
        if (first := _first_question(side)) is None:
            raise BadRow(f"the row has images, but no user turn for them to stand in. Mark their places with {MARKER}.")
        texts[first] = "".join(given) + texts[first]
        if first in ranges:
            ranges[first] = [(start + len(given), end + len(given)) for start, end in ranges[first]]
    elif open_places != len(given) and places != given:  # Some data sets list the images of their parts once more.
        raise BadRow(
            f"the row has {len(given)} image(s) in the column {show(column)}, but {open_places} place(s) for them. "
            f"Give each one {MARKER} or one bare image part, or have none of those."
        )
    own, remaining = [], iter(given)

    def mark(match: re.Match[str]) -> str:
        place = next(remaining) if match[0] in (MARKER, IMAGE) else match[0]
        if ord(place) - FIRST_NUMBERED >= len(images):
            return place
        own.append(images[ord(place) - FIRST_NUMBERED])
        return IMAGE

    marked = [_PLACE.sub(mark, text) for text in texts]
    if type(side) is Plain:
        return Plain(marked[0], marked[1], tuple(own))
    for index, spans in ranges.items():
        before = texts[index].count
        ranges[index] = [tuple(edge - (len(MARKER) - 1) * before(MARKER, 0, edge) for edge in each) for each in spans]
    messages = [message | {"content": text} for message, text in zip(side.messages, marked, strict=True)]
    return replace(cast("Chat", side), messages=messages, untrained_ranges=ranges or None, images=tuple(own))


def _texts(side: Side) -> list[str]:
    if isinstance(side, Chat):
        return [message["content"] for message in side.messages]
    return [side.prompt, side.completion] if isinstance(side, Plain) else []


def _first_question(side: Chat | Plain) -> int | None:
    if isinstance(side, Plain):
        return 0
    return next((index for index, message in enumerate(side.messages) if message["role"] == "user"), None)
