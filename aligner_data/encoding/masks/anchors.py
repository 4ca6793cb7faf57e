"""Find where each message lands in the rendered text, by rendering it again with a sentinel in each message.

    message     {"role": "user", "content": "hi "}
    tagged      {"role": "user", "content": "hi<sentinel> "}

The real contents stay in place, since templates branch on them, trim them and split reasoning out of them.
The sentinels are believed only if the text without them is the real text.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from aligner_data.encoding.passage import Span
from aligner_data.encoding.templates.template import ChatTemplate, Message, Tools
from aligner_data.errors import BadRow
from aligner_data.reading.records.example import IMAGE

CONTENT, REASONING, CALL, OPEN, CLOSE = "c", "r", "t", "o", "e"
# Lower-case letters and digits pass unchanged through JSON and XML escaping.
SENTINEL_START = "zqxj7w"
_SENTINEL = re.compile(rf"{SENTINEL_START}([a-z])(\d+)n(\d+)w7jxqz")


def _sentinel(kind: str, message: int = 0, number: int = 0) -> str:
    return f"{SENTINEL_START}{kind}{message}n{number}w7jxqz"


class Anchor(NamedTuple):
    """The end of one part of a message, or one of the template's generation markers."""

    kind: str
    message: int
    number: int = 0  # which of the message's tool calls


@dataclass(slots=True)
class Anchored:
    """A rendered text, and the offset of each anchor in it, in the order of the text."""

    chat: "TaggedChat"
    text: str
    is_prompt: bool  # whether the text ends in the generation prompt
    offsets: dict[Anchor, int]
    repeated: set[Anchor]

    def content_span(self, index: int) -> list[Span]:
        """Where a message's content is; only its end, as an empty span, if the template rewrote it."""
        end = self.offsets.get(Anchor(CONTENT, index))
        if end is None:
            return []
        content = self.chat.messages[index]["content"].strip()
        return [(end - len(content) if self.text.endswith(content, 0, end) else end, end)]

    def after(self, anchor: Anchor | None) -> str | None:
        """The text from `anchor` on, all of it for None, or None if the anchor is not there."""
        if anchor is None:
            return self.text
        return self.text[self.offsets[anchor] :] if anchor in self.offsets else None


class TaggedChat:
    """A conversation with its sentinels, which can be rendered whole or in part."""

    def __init__(self, template: ChatTemplate, messages: list[Message], tools: Tools, *, cautious: bool) -> None:
        self.template, self.messages, self.tools = template, messages, tools
        self._cautious = cautious
        self._rests: dict[Anchor, str] = {}
        self._tagged = [self._tag(index, message) for index, message in enumerate(messages)]

    def _tag(self, index: int, message: Message) -> Message:
        tagged = dict(message)
        calls = message.get("tool_calls")
        text = message["content"].replace(IMAGE, "") if self._cautious else message["content"]
        if text.strip() or not (calls or self._cautious):
            tagged["content"] = self._insert(Anchor(CONTENT, index), message["content"])
        if message.get("reasoning_content", "").strip():
            tagged["reasoning_content"] = self._insert(Anchor(REASONING, index), message["reasoning_content"])
        if calls:
            tagged["tool_calls"] = [
                call | {"function": call["function"] | {"name": call["function"]["name"] + _sentinel(CALL, index, n)}}
                for n, call in enumerate(calls)
            ]
        return tagged

    def _insert(self, anchor: Anchor, text: str) -> str:
        cut = end = len(text.rstrip())
        if self._cautious:
            # Some templates test how a message ends, or whether it is empty, or write something for each of its parts.
            end = len(text.replace(IMAGE, " ").rstrip())
            cut = (2 * end - len(text[:end].rpartition(IMAGE)[2].lstrip()) + 1) // 2
        self._rests[anchor] = text[cut:end]
        return text[:cut] + _sentinel(*anchor) + text[cut:]

    def render(self, indices: Iterable[int] | None = None, *, generation_prompt: bool) -> Anchored:
        """The messages at `indices`, by default all, as text with anchors."""
        pieces = _SENTINEL.split(
            self.template.render(
                self._tagged if indices is None else [self._tagged[index] for index in indices],
                self.tools,
                generation_prompt=generation_prompt,
                generation_brackets=(_sentinel(OPEN), _sentinel(CLOSE)),
            )
        )
        found = Anchored(self, "".join(pieces[::4]), generation_prompt, {}, set())
        offset = markers = 0
        for before, kind, message, number in zip(pieces[::4], pieces[1::4], pieces[2::4], pieces[3::4], strict=False):
            offset += len(before)
            anchor = Anchor(kind, int(message), int(number))
            if kind in (OPEN, CLOSE):
                anchor, markers = Anchor(kind, -1, markers), markers + 1
            rest = self._rests.get(anchor, "")
            if anchor in found.offsets:
                found.repeated.add(anchor)
            elif found.text.startswith(rest, offset):
                found.offsets[anchor] = offset + len(rest)
        return found


def find_anchors(template: ChatTemplate, messages: list[Message], tools: Tools, text: str, is_prompt: bool) -> Anchored:
    """The anchors of `messages` in `text`, which is how `template` renders them."""
    for cautious in (False, True):
        with suppress(BadRow):
            found = TaggedChat(template, messages, tools, cautious=cautious).render(generation_prompt=is_prompt)
            if found.text == text:
                return found
    raise no_mask("the chat template rewrites the messages in a way that cannot be followed")


def no_mask(cause: str) -> BadRow:
    """The error for a row whose mask would be a guess."""
    return BadRow(
        f"The loss mask cannot be established: {cause}. "
        "Set data.chat_template to chatml, or to a template with {% generation %} markers around its replies."
    )
