"""Looks at the values of the unread columns, and votes for each row on whether the model needs them."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy

from aligner_data.reading.records.example import Chat, Plain, Side, Tokens
from aligner_data.reading.records.keys import ROLES
from aligner_data.reading.records.lookup import folded, key_for
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.unread.choices import into_the_prompt, value_of
from aligner_data.reading.records.unread.verdicts import vote, vote_on_label
from aligner_data.reading.records.values import LISTS, Fields, as_flag, is_empty, parsed

# Scripts that are written without spaces take about two characters for a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+")
_MEDIA_NAME = re.compile(
    r"data:(image|audio|video)/.*|(/9j/|iVBORw0KGgo).*"
    r"|.*\.(jpe?g|png|gif|webp|bmp|tiff?|heic|avif|wav|mp3|flac|ogg|opus|m4a|aac|mp4|mov|avi|mkv|webm)([?#].*)?",
    re.IGNORECASE | re.DOTALL,
)
_MEDIA_MARKER = re.compile(r"<(image|audio|video)([ _]\d+)?>")
_ONE_WORD = re.compile(r"\s*[!-~]{0,20}\s*")  # such as "off"
_BESIDE_A_DOCUMENT = ("speaker", "media", "mask", "label")  # all other kinds are only its metadata


def look_at_unread(row: Mapping[str, Any], binding: Binding, fields: Fields, side: Side, found: Findings) -> None:
    """Casts the row's votes. `fields` are those that `side` was built from."""
    look = _Look(row, fields, side)
    watched = [(kind, key) for kind, key in binding.watched if key not in found.read_columns and _is_filled(row[key])]
    if look.is_document:
        watched = [(kind, key) for kind, key in watched if kind in _BESIDE_A_DOCUMENT]
    if keys := [key for kind, key in watched if kind == "choice"]:
        are_variables = all(key in "abcdefghij" and not isinstance(row[key], str) for key in keys)
        is_harmful = not are_variables and look.lacks([row[key] for key in keys])
        vote(found, "choice", "\t".join(keys), is_harmful, into_the_prompt("map(row.get, columns)", row, binding))
    for kind, key in watched:
        value = row[key]
        if kind == "label" and folded(value) in ("chosen", "rejected"):
            vote_on_label(found, key, value, side)
        elif kind == "choices":
            options, expression = _options(parsed(value), value_of(key, row))
            vote(found, kind, key, look.lacks(options), into_the_prompt(expression, row, binding))
        elif hasattr(look, kind) and (is_harmful := getattr(look, kind)(folded(key), value)) is not None:
            vote(found, kind, key, is_harmful)


class _Look:
    """One row, with a method for each kind of column. It says whether the value is harmful, or None for no vote."""

    def __init__(self, row: Mapping[str, Any], fields: Fields, side: Side) -> None:
        self._row, self._fields, self._side = row, fields, side
        self.is_document = isinstance(side, Plain) and not side.prompt

    @cached_property
    def prompt(self) -> str:
        if isinstance(side := self._side, Chat):
            messages = side.messages[:-1] if side.messages[-1]["role"] == "assistant" else side.messages
            return "\n".join(message["content"] for message in messages)
        return side.prompt or side.completion if isinstance(side, Plain) else ""

    def lacks(self, options: list[Any]) -> bool:
        """Whether these are choices, of which the prompt lacks half or more."""
        options = [each for each in options if each is not None]
        if len(options) < 2 or not all(type(option) in (str, int, float) for option in options):
            return False
        return 2 * sum(not holds(self.prompt.casefold(), str(each).casefold()) for each in options) >= len(options)

    def passage(self, name: str, value: Any) -> bool:
        """A conversation that came as messages holds its own prompt, but a template may take `documents`."""
        chats = [each for field, each in self._fields.items() if isinstance(each, Chat) and field != "history"]
        if name != "documents" and any(message["role"] == "user" for chat in chats for message in chat.messages):
            return False
        texts = [text for text in _texts(parsed(value)) if len(_WORD.findall(text[:400])) >= 4]
        return bool(texts) and 2 * sum(not holds(self.prompt, text) for text in texts) >= len(texts)

    def system(self, name: str, value: Any) -> bool:
        return not isinstance(value, Mapping) and not all(holds(self.prompt, text) for text in _texts(value))

    def reasoning(self, name: str, value: Any) -> bool:
        value = parsed(value)
        steps = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
        if isinstance(side := self._side, Chat):
            whole = "\n".join(f"{each.get('reasoning_content', '')}\n{each['content']}" for each in side.messages)
        else:
            whole = side.prompt + side.completion if isinstance(side, Plain) else ""
        return not all(_ONE_WORD.fullmatch(step) or holds(whole, step) for step in steps)

    def media(self, name: str, value: Any) -> bool:
        return bool(_MEDIA_MARKER.search(self.prompt)) or (not self.is_document and is_media(parsed(value)))

    def speaker(self, name: str, value: Any) -> bool | None:
        speaker = folded(value.get("role") if isinstance(value, Mapping) else value)
        role = {"prompter": "user", "bot": "assistant"}.get(speaker, ROLES.get(speaker))
        if name in ("author", "sender") and speaker in ("human", "ai", "gpt", "chatgpt", "model"):
            return False  # who wrote the document
        return None if role == "user" and not self.is_document else role is not None

    def mask(self, name: str, value: Any) -> bool | None:
        """One row whose mask would be lost is harmful, so those whose mask changes nothing do not vote."""
        side, value = self._side, parsed(value)
        if isinstance(side, Tokens) and side.loss_mask is not None:
            return False
        if not isinstance(value, LISTS):
            if isinstance(side, Tokens):
                return str(value).isdecimal() and not re.search("(label|target|loss|_id)s?$", name)
            return as_flag(value) is False or None
        flags = [*map(as_flag, value)]
        if isinstance(side, Chat):
            trained = [each["role"] == "assistant" and n not in side.untrained for n, each in enumerate(side.messages)]
            return flags not in (trained, [True] * sum(trained)) or None
        return not (isinstance(side, Tokens) and all(flags)) or None

    def packing(self, name: str, value: Any) -> bool | None:
        """Any row with several samples is harmful, so the others do not vote."""
        try:
            numbers = numpy.asarray(parsed(value), dtype=numpy.int64).ravel()
            if mask_key := key_for("attention_mask", self._row):
                real = numpy.asarray(parsed(self._row[mask_key]), dtype=bool)
                numbers = numbers[real] if real.shape == numbers.shape else numbers
        except (TypeError, ValueError, OverflowError):
            return None
        if name.startswith("position"):
            starts = numpy.flatnonzero(numpy.diff(numbers) < 0) + 1
            return any(len({*numbers[start:].tolist()}) > 1 for start in starts[:1]) or None  # not padding at the end
        numbers = numpy.trim_zeros(numbers, "b" if name.endswith("_ids") else "fb")  # padding, or the first offset
        are_lengths = name.endswith("_lens") and not name.startswith("cu_")
        return len(numbers if are_lengths else {*numbers.tolist()}) > 1 or None


def holds(text: str, value: str) -> bool:
    """Whether the text holds the value as whole words, whatever their spacing."""
    value = value.strip()
    if value not in text:
        text, value = " ".join(text.split()), " ".join(value.split())
    start = -1
    while (start := text.find(value, start + 1)) >= 0:
        before, after = text[start - 1 : start], text[start + len(value) : start + len(value) + 1]
        if not (_are_one_word(before, value[:1]) or _are_one_word(value[-1:], after)):
            return True
    return False


def _are_one_word(left: str, right: str) -> bool:
    return left.isalnum() and right.isalnum() and max(left, right) < "\u0e00"


def _is_filled(value: Any) -> bool:
    return not is_empty(value) and not (isinstance(value, str) and value.strip() in ("", "[]", "{}"))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (Mapping, *LISTS)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _options(value: Any, expression: str) -> tuple[list[Any], str]:
    """The choices that a value lists, and an expression for them. Settings, such as a temperature, list none."""
    if isinstance(value, Mapping):
        if inner := next((key for key in ("text", "choices") if isinstance(value.get(key), LISTS)), None):
            return list(value[inner]), f"{expression}[{inner!r}]"
        if all(re.fullmatch(r"\(?([A-Ja-j]|\d\d?)[).]?", str(key)) for key in value):
            return list(value.values()), f"{expression}.values()"
        are_scored = all(" " in str(key) and as_flag(each) is not None for key, each in value.items())
        return list(value) if are_scored else [], expression
    entries = list(value) if isinstance(value, LISTS) else []
    if all(isinstance(each, Mapping) and "text" in each and "finish_reason" not in each for each in entries):
        return [each["text"] for each in entries], f"[each['text'] for each in {expression}]"
    return [each.item() if isinstance(each, numpy.generic) else each for each in entries], expression


def is_media(value: Any) -> bool:
    """Whether the value is an image, a sound or a video, or names a file of one."""
    if isinstance(value, str):
        return bool(_MEDIA_NAME.fullmatch(value.strip()[:2000]))
    if isinstance(value, Mapping):
        return "array" in value or any(map(is_media, value.values()))
    if isinstance(value, list | tuple):
        return any(isinstance(each, float | list) or is_media(each) for each in value[:10])
    if isinstance(value, numpy.ndarray):
        return value.dtype.kind != "O" or is_media(value.tolist())
    return value is not None and not isinstance(value, int | float | numpy.generic)  # bytes, or a decoded object
