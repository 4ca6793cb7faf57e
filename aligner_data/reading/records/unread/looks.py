"""Looks at the values of the unread columns, and votes for each row on whether the model needs them."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy

from aligner_data.reading.records.chat.keys import ROLES
from aligner_data.reading.records.example import Chat, Plain, Side, Tokens
from aligner_data.reading.records.lookup import folded, key_for
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.unread.verdicts import vote, vote_on_label
from aligner_data.reading.records.values import as_flag, is_empty, written_out

_LISTS = (list, tuple, numpy.ndarray)
# Scripts that are written without spaces take about two characters for a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+")
_MEDIA_NAME = re.compile(
    r"data:(image|audio|video)/.*|(/9j/|iVBORw0KGgo).*"
    r"|.*\.(jpe?g|png|gif|webp|bmp|tiff?|heic|avif|wav|mp3|flac|ogg|opus|m4a|aac|mp4|mov|avi|mkv|webm)([?#].*)?",
    re.IGNORECASE | re.DOTALL,
)
_MEDIA_MARKER = re.compile(r"<(image|audio|video)([ _]\d+)?>")
_NO_REASONING = re.compile(r"\S{0,20}")  # a word such as "off"


def look_at_unread(row: Mapping[str, Any], binding: Binding, side: Side, is_whole_chat: bool, found: Findings) -> None:
    """Casts the row's votes. `is_whole_chat` says that its prompt came as messages."""
    look = _Look(row, binding, side, is_whole_chat)
    choices = [key for kind, key in binding.watched if kind == "choice" and _is_filled(row[key])]
    if choices:
        listed = f"[{', '.join(f'row[{key!r}]' for key in choices)}]"
        vote(found, "choices", "\t".join(choices), look.lacks([row[key] for key in choices]), look.advice(listed))
    for kind, key in binding.watched:
        if kind == "choice" or key in found.read_columns or not _is_filled(value := row[key]):
            continue
        if kind == "label":
            if folded(value) in ("chosen", "rejected"):
                vote_on_label(found, key, value, side)
        elif kind == "choices":
            options, expression = _options(
                parsed(value), f"row[{key!r}]" if parsed(value) is value else f"parse(row[{key!r}])"
            )
            vote(found, kind, key, look.lacks(options), look.advice(expression))
        elif kind in _LOOKS and (is_harmful := _LOOKS[kind](look, key, value)) is not None:
            vote(found, kind, key, is_harmful)


def parsed(value: Any) -> Any:
    """The list or object that a table's cell spells out, or else the value."""
    return (written_out(value) or value) if isinstance(value, str) else value


def holds(text: str, value: str) -> bool:
    """Whether the text holds the value as whole words, whatever their spacing."""
    value = value.strip()
    if value not in text:
        text, value = " ".join(text.split()), " ".join(value.split())
    start = text.find(value)
    while (
        start >= 0
        and value
        and (_joins(text[start - 1 : start], value[0]) or _joins(value[-1], text[start + len(value) :][:1]))
    ):
        start = text.find(value, start + 1)
    return start >= 0


def _joins(left: str, right: str) -> bool:
    return left.isalnum() and right.isalnum() and max(left, right) < "\u0e00"


class _Look:
    """One row, with a method for each kind of column. It says whether the value is harmful, or None for no vote."""

    def __init__(self, row: Mapping[str, Any], binding: Binding, side: Side, is_whole_chat: bool) -> None:
        self._row, self._binding, self._side, self._is_whole_chat = row, binding, side, is_whole_chat
        self._is_document = isinstance(side, Plain) and not side.prompt

    @cached_property
    def prompt(self) -> str:
        side = self._side
        if isinstance(side, Chat):
            messages = side.messages[:-1] if side.messages[-1]["role"] == "assistant" else side.messages
            return "\n".join(message["content"] for message in messages)
        return side.prompt or side.completion if isinstance(side, Plain) else ""

    def passage(self, key: str, value: Any) -> bool:
        return not self._is_whole_chat and self.documents(key, value)

    def documents(self, key: str, value: Any) -> bool:
        texts = [text for text in _texts(parsed(value)) if len(_WORD.findall(text[:400])) >= 4]
        return bool(texts) and 2 * sum(not holds(self.prompt, text) for text in texts) >= len(texts)

    def lacks(self, options: list[Any]) -> bool:
        """Whether these are choices, of which the prompt lacks half or more."""
        if len(options) < 2 or not all(isinstance(option, str) for option in options):
            return False
        return 2 * sum(not holds(self.prompt.casefold(), option.casefold()) for option in options) >= len(options)

    def advice(self, choices: str) -> str:
        """A statement that writes the choices into the prompt."""
        fields = (self._binding.required.get(field) for field in ("prompt", "instruction", "text", "messages"))
        key = next((column.key for column in fields if column), "prompt")
        target = f"row[{str(key)!r}]"
        if isinstance(messages := self._row.get(key), list):
            users = [n for n, each in enumerate(messages) if isinstance(each, Mapping) and each.get("role") == "user"]
            target += f"[{users[-1] if users else 0}]['content']"
        return f"{target} += ''.join(f'\\n{{chr(65 + n)}}. {{text}}' for n, text in enumerate({choices}))"

    def system(self, key: str, value: Any) -> bool:
        texts = _texts(value) if isinstance(value, (str, *_LISTS)) else ()
        return not all(holds(self.prompt, text) for text in texts)

    def reasoning(self, key: str, value: Any) -> bool:
        if not isinstance(value, str) or (value.isascii() and _NO_REASONING.fullmatch(value.strip())):
            return False
        if isinstance(side := self._side, Chat):
            whole = "\n".join(f"{each.get('reasoning_content', '')}\n{each['content']}" for each in side.messages)
        else:
            whole = side.prompt + side.completion if isinstance(side, Plain) else ""
        return not holds(whole, value)

    def media(self, key: str, value: Any) -> bool:
        return bool(_MEDIA_MARKER.search(self.prompt)) or (not self._is_document and is_media(parsed(value)))

    def speaker(self, key: str, value: Any) -> bool | None:
        name = folded(value.get("role") if isinstance(value, Mapping) else value)
        role = {"prompter": "user", "bot": "assistant"}.get(name, ROLES.get(name))
        if role and folded(key) in ("author", "sender") and name in ("human", "ai", "gpt", "chatgpt", "model"):
            return False  # who wrote the document
        return None if role == "user" and not self._is_document else role is not None

    def mask(self, key: str, value: Any) -> bool | None:
        side, value = self._side, parsed(value)
        if isinstance(side, Tokens):
            if side.loss_mask is not None:
                return False
            if isinstance(value, _LISTS):
                return None if all(map(as_flag, value)) else True
            return str(value).isdecimal() and not re.search("(label|target|loss|_id)s?$", folded(key))
        if not isinstance(value, _LISTS):
            return True if as_flag(value) is False else None
        if isinstance(side, Chat):
            trained = [each["role"] == "assistant" and n not in side.untrained for n, each in enumerate(side.messages)]
            if [*map(as_flag, value)] in (trained, [True] * sum(trained)):
                return None
        return True

    def packing(self, key: str, value: Any) -> bool | None:
        """Any row with several samples is harmful, so the others do not vote."""
        try:
            numbers = numpy.asarray(parsed(value), dtype=numpy.int64).ravel()
            if mask_key := key_for("attention_mask", self._row):
                real = numpy.asarray(parsed(self._row[mask_key]), dtype=bool)
                numbers = numbers[real] if real.shape == numbers.shape else numbers
        except (TypeError, ValueError, OverflowError):
            return None
        name = folded(key)
        if name.startswith("position"):
            starts = numpy.flatnonzero(numpy.diff(numbers) < 0) + 1
            return any(len({*numbers[start:].tolist()}) > 1 for start in starts[:1]) or None  # not padding at the end
        return len({*numbers.tolist()} - {0}) > 1 or (name.endswith("_lens") and (numbers > 0).sum() > 1) or None


_LOOKS: dict[str, Callable[[_Look, str, Any], bool | None]] = {
    "passage": _Look.passage,
    "documents": _Look.documents,
    "system": _Look.system,
    "instructions": _Look.system,
    "reasoning": _Look.reasoning,
    "reasoning_content": _Look.reasoning,
    "media": _Look.media,
    "speaker": _Look.speaker,
    "mask": _Look.mask,
    "packing": _Look.packing,
}


def _is_filled(value: Any) -> bool:
    return not is_empty(value) and not (isinstance(value, str) and value.strip() in ("", "[]", "{}"))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (Mapping, *_LISTS)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _options(value: Any, expression: str) -> tuple[list[Any], str]:
    """The choices that a value lists, and an expression for them. Settings, such as a temperature, list none."""
    if isinstance(value, Mapping):
        if inner := next((key for key in ("text", "choices") if isinstance(value.get(key), _LISTS)), None):
            return list(value[inner]), f"{expression}[{inner!r}]"
        if all(re.fullmatch(r"\(?(\w|\d\d)[).]?", str(key)) for key in value):
            return [each for each in value.values() if each is not None], f"{expression}.values()"
        are_scored = all(" " in str(key) and as_flag(each) is not None for key, each in value.items())
        return list(value) if are_scored else [], expression
    if not isinstance(value, _LISTS):
        return [], expression
    if all(isinstance(each, Mapping) and "text" in each and "finish_reason" not in each for each in value):
        return [each["text"] for each in value], f"each['text'] for each in {expression}"
    return [str(each) if type(each) in (int, float) else each for each in value], expression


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
