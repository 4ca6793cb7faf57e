"""Notice what a chat template leaves out of a conversation."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import islice
from typing import Any

from aligner_data.encoding.templates.anchors import CALL, CONTENT, REASONING, Anchor, Anchored, TaggedChat
from aligner_data.encoding.templates.frame_trace import observe
from aligner_data.errors import BadRow

EARLIER_REASONING = "earlier reasoning stripped by the template"
LAST_REASONING = "reasoning of the last reply left out by the template"
TEXT_BESIDE_CALL = "text beside a tool call left out by the template"

_WORD = re.compile(r"\w+")
_PLAIN_WORD = re.compile(r"[A-Za-z0-9]+")  # which no escaping changes


def _dropped(what: str) -> BadRow:
    return BadRow(
        f"The chat template drops {what}, so the model would learn from a conversation with a hole in it. "
        "Set data.chat_template to one that renders it, such as chatml."
    )


def _lacks_words(content: str, printed: str) -> bool:
    # Reasoning is long, and where it is lost, one of its first words usually shows that.
    if any(word[0] not in printed for word in islice(_WORD.finditer(content), 16)):
        return True
    return not set(_WORD.findall(content)) <= set(_WORD.findall(printed))


class Omissions:
    """Looks for the parts of a conversation in its rendered text."""

    def __init__(self, chat: TaggedChat, found: Anchored, *, generation_prompt: bool) -> None:
        self._chat, self._found, self._generation_prompt = chat, found, generation_prompt
        self._offsets = sorted({0, *found.offsets.values(), len(found.text)})

    def check_messages(self, indices: Iterable[int] | None = None) -> tuple[str, ...]:
        """The notes of these messages, by default all. Raises `BadRow` if one of them or the list of tools is gone."""
        indices = range(len(self._chat.messages)) if indices is None else indices
        notes = {note for index in indices for note in self.of_message(index)}
        if self._chat.tools and not self._shows_tools():
            raise _dropped("the list of tools")
        return tuple(sorted(notes))

    def of_message(self, index: int) -> set[str]:
        """Notes on what templates strip by design. Raises `BadRow` if the message or a tool call of it is gone."""
        message, offsets, notes = self._chat.messages[index], self._found.offsets, set()
        content, calls = message["content"].strip(), message.get("tool_calls", ())
        end = offsets.get(Anchor(CONTENT, index, 0))
        for number, call in enumerate(calls):
            if Anchor(CALL, index, number) not in offsets:
                raise _dropped(f"the tool call {call['function']['name']} of message {index + 1}")
            if not self._shows_arguments(call["function"]["arguments"], offsets[Anchor(CALL, index, number)]):
                raise _dropped(f"the arguments of the tool call {call['function']['name']} of message {index + 1}")
        if content and end is None:
            if not calls:
                raise _dropped(f"message {index + 1} ({message['role']})")
            notes.add(TEXT_BESIDE_CALL)
        if message["role"] == "assistant":
            lost_field = message.get("reasoning_content", "").strip() and Anchor(REASONING, index, 0) not in offsets
            if lost_field or (end is not None and self._lost_words(content, end)):
                notes.add(LAST_REASONING if index == len(self._chat.messages) - 1 else EARLIER_REASONING)
        return notes

    def _before(self, offset: int) -> int:
        return self._offsets[max(0, bisect_left(self._offsets, offset) - 1)]

    def _after(self, offset: int) -> int:
        return self._offsets[min(bisect_right(self._offsets, offset), len(self._offsets) - 1)]

    def _lost_words(self, content: str, end: int) -> bool:
        """Whether part of a reply is gone, as when a template cuts `<think>...</think>` out of it."""
        text = self._found.text
        if text.endswith(content, 0, end):
            return False
        return observe(_lacks_words, content, text[self._before(end) : end])

    def _shows_arguments(self, arguments: Any, name_end: int) -> bool:
        """Whether any word of the arguments is between the anchors on either side of the call's name."""
        words = _PLAIN_WORD.findall(arguments if isinstance(arguments, str) else " ".join(map(str, arguments.items())))
        start, end = self._before(name_end), self._after(name_end)
        return not words or any(self._found.text.find(word, start, end) >= 0 for word in words)

    def _shows_tools(self) -> bool:
        chat, text = self._chat, self._found.text
        names = (tool.get("function", tool).get("name", "") for tool in chat.tools or ())
        if not all(word in text for name in names for word in _PLAIN_WORD.findall(str(name))):
            return False
        try:  # The names may be there only because the tools are called.
            return chat.template.render(chat.messages, generation_prompt=self._generation_prompt) != text
        except BadRow:
            return True
