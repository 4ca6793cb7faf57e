"""Notice what a chat template leaves out of a conversation."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from typing import Any

from aligner_data.encoding.masks.anchors import CALL, CONTENT, REASONING, Anchor, Anchored
from aligner_data.encoding.templates.habits import split_inline
from aligner_data.encoding.templates.trace import observe
from aligner_data.errors import BadRow, setting
from aligner_data.reading.records.example import IMAGE

EARLIER_REASONING = "earlier reasoning stripped by the template"
LAST_REASONING = "reasoning of the last reply left out by the template"
TEXT_BESIDE_CALL = "text beside a tool call left out by the template"
PART_OF_ANSWER = "part of an answer left out by the template"

_ANOTHER_TEMPLATE = "Set data.chat_template to one that prints it, such as chatml"
_WORD = re.compile(r"\w+")
_PLAIN_WORD = re.compile(r"[A-Za-z0-9]+")  # which no escaping changes


def _dropped(what: str) -> BadRow:
    return BadRow(
        f"The chat template drops {what}, so the model would learn from a conversation with a hole in it. "
        "Set data.chat_template to one that renders it, such as chatml."
    )


def refuse_losses(index: int, notes: set[str], ignore: Collection[str], *, thinking_is_off: bool) -> None:
    """Raise `BadRow` if these notes on a reply that carries loss say that the template leaves out a part of it."""
    if PART_OF_ANSWER in notes:
        raise _dropped(f"a part of message {index + 1}, as templates do at a </think> tag in an answer")
    if LAST_REASONING in notes and "reasoning" not in ignore:
        fix = "Remove enable_thinking from the template's arguments" if thinking_is_off else _ANOTHER_TEMPLATE
        raise _left_out(f"reasoning of message {index + 1}", fix, "reasoning")
    if TEXT_BESIDE_CALL in notes and "text_beside_calls" not in ignore:
        raise _left_out(f"text beside the tool call of message {index + 1}", _ANOTHER_TEMPLATE, "text_beside_calls")


def _left_out(what: str, fix: str, word: str) -> BadRow:
    return BadRow(
        f"The chat template leaves out the {what}. {fix}, or set {setting('data.ignore', [word])} to train without it."
    )


def _lacks_words(content: str, printed: str) -> bool:
    # Escaping can join a letter to a word, as in "\\nword".
    return any(word not in printed for word in set(_WORD.findall(content)).difference(_WORD.findall(printed)))


class Omissions:
    """Looks for the parts of a conversation in its rendered text."""

    def __init__(self, found: Anchored) -> None:
        self._chat, self._found = found.chat, found
        self._offsets = sorted({0, *found.offsets.values(), len(found.text)})

    def notes(self) -> list[set[str]]:
        """The notes of each message. Raises `BadRow` if one is gone, or the tools are."""
        notes = [self.of_message(index) for index in range(len(self._chat.messages))]
        if self._chat.tools and not self._shows_tools():
            raise _dropped("the list of tools")
        return notes

    def of_message(self, index: int) -> set[str]:
        """Notes on what templates strip by design. Raises `BadRow` if the message or a tool call of it is gone."""
        message, offsets, notes = self._chat.messages[index], self._found.offsets, set()
        content, calls = message["content"].strip(), message.get("tool_calls", ())
        end = offsets.get(Anchor(CONTENT, index))
        for number, call in enumerate(calls):
            if Anchor(CALL, index, number) not in offsets:
                raise _dropped(f"the tool call {call['function']['name']} of message {index + 1}")
            if not self._shows_arguments(call["function"]["arguments"], offsets[Anchor(CALL, index, number)]):
                raise _dropped(f"the arguments of the tool call {call['function']['name']} of message {index + 1}")
        if content and end is None and content.replace(IMAGE, "").strip():
            if not calls:
                raise _dropped(f"message {index + 1} ({message['role']})")
            notes.add(TEXT_BESIDE_CALL)
        if message["role"] == "assistant":
            lost_field = message.get("reasoning_content", "").strip() and Anchor(REASONING, index) not in offsets
            if end is not None and not self._found.text.endswith(content, 0, end):
                reasoning, answer = split_inline(content) or ("", content)
                printed = self._found.text[self._before(end) : end]
                lost_field = lost_field or observe(_lacks_words, reasoning, printed)
                notes |= {PART_OF_ANSWER} if observe(_lacks_words, answer, printed) else set()
            if lost_field:
                notes.add(LAST_REASONING if index == len(self._chat.messages) - 1 else EARLIER_REASONING)
        return notes

    def _before(self, offset: int) -> int:
        return self._offsets[max(0, bisect_left(self._offsets, offset) - 1)]

    def _after(self, offset: int) -> int:
        return self._offsets[min(bisect_right(self._offsets, offset), len(self._offsets) - 1)]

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
            return chat.template.render(chat.messages, generation_prompt=self._found.is_prompt) != text
        except BadRow:
            return True
