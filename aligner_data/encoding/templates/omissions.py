"""Notice what a chat template leaves out of a conversation."""

import re
from typing import Any

from aligner_data.encoding.templates.anchors import CALL, CONTENT, REASONING, Anchor, Anchored, TaggedChat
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


def check_omissions(chat: TaggedChat, found: Anchored, *, generation_prompt: bool) -> tuple[str, ...]:
    """Notes on what templates strip by design. Raises `BadRow` if a message, a tool call or the tools are gone."""
    notes = set()
    for index, message in enumerate(chat.messages):
        content, calls = message["content"].strip(), message.get("tool_calls", ())
        end = found.offsets.get(Anchor(CONTENT, index, 0))
        for number, call in enumerate(calls):
            if Anchor(CALL, index, number) not in found.offsets:
                raise _dropped(f"the tool call {call['function']['name']} of message {index + 1}")
            if not _shows_arguments(call["function"]["arguments"], found, Anchor(CALL, index, number)):
                raise _dropped(f"the arguments of the tool call {call['function']['name']} of message {index + 1}")
        if content and end is None:
            if not calls:
                raise _dropped(f"message {index + 1} ({message['role']})")
            notes.add(TEXT_BESIDE_CALL)
        if message["role"] != "assistant":
            continue
        lost_field = message.get("reasoning_content", "").strip() and Anchor(REASONING, index, 0) not in found.offsets
        if lost_field or (end is not None and _lost_words(content, found, end)):
            notes.add(LAST_REASONING if index == len(chat.messages) - 1 else EARLIER_REASONING)
    if chat.tools and not _shows_tools(chat, found.text, generation_prompt):
        raise _dropped("the list of tools")
    return tuple(sorted(notes))


def _lost_words(content: str, found: Anchored, end: int) -> bool:
    """Whether part of a reply is gone, as when a template cuts `<think>...</think>` out of it."""
    if found.text.endswith(content, 0, end):
        return False
    start = max((offset for offset in found.offsets.values() if offset < end), default=0)
    return not set(_WORD.findall(content)) <= set(_WORD.findall(found.text, start, end))


def _shows_arguments(arguments: Any, found: Anchored, call: Anchor) -> bool:
    """Whether any word of the arguments is between the anchors on either side of the call's name."""
    words = _PLAIN_WORD.findall(arguments if isinstance(arguments, str) else " ".join(map(str, arguments.items())))
    offset = found.offsets[call]
    start = max((other for other in found.offsets.values() if other < offset), default=0)
    end = min((other for other in found.offsets.values() if other > offset), default=len(found.text))
    return not words or any(found.text.find(word, start, end) >= 0 for word in words)


def _shows_tools(chat: TaggedChat, text: str, generation_prompt: bool) -> bool:
    names = (tool.get("function", tool).get("name", "") for tool in chat.tools or ())
    if not all(word in text for name in names for word in _PLAIN_WORD.findall(str(name))):
        return False
    try:  # The names may be there only because the tools are called.
        return chat.template.render(chat.messages, generation_prompt=generation_prompt) != text
    except BadRow:
        return True
