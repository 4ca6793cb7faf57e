"""Reasoning that is written into a reply's content, and the blocks that templates put around reasoning."""

import re

from aligner_data.encoding.templates.tags import Tags
from aligner_data.encoding.templates.template import Message

THINK_START, THINK_END = "<think>", "</think>"
_NAMES_REASONING = re.compile("think|thought|reason|analysis", re.IGNORECASE)


def split_inline(message: Message) -> tuple[str, str] | None:
    """The reasoning and the answer of a reply that starts with a closed `<think>` block, or None for any other."""
    if message["role"] != "assistant" or "reasoning_content" in message:
        return None
    block, closed, answer = message["content"].lstrip().partition(THINK_END)
    if not closed or not block.startswith(THINK_START):
        return None
    return block.removeprefix(THINK_START).strip(), answer.lstrip()


def with_reasoning_field(message: Message) -> Message:
    """The message with its inline reasoning, if it has any, moved to `reasoning_content`."""
    inline = split_inline(message)
    return message | {"reasoning_content": inline[0], "content": inline[1]} if inline else message


def closing_tag(text: str, tags: Tags) -> str | None:
    """The last tag of `text` if it closes a block, as `</think>` does, or `<channel|>` after `<|channel>`."""
    *earlier, last = tags.find_all(text) or [""]
    is_closing = last[1:2] == "/" or any(tag != last and _name(tag) == _name(last) for tag in earlier)
    return last if is_closing else None


def leaves_block_open(text: str, tags: Tags) -> bool:
    """Whether a model that goes on from `text` has a block to close. A tag like `<|fast|>` only sets a mode."""
    found = tags.find_all(text)
    if not found or closing_tag(text, tags):
        return False
    return not (found[-1].startswith("<|") and found[-1].endswith("|>")) or bool(_NAMES_REASONING.search(text))


def _name(tag: str) -> str:
    return re.sub(r"start|begin|end|[\W_]", "", tag.lower())
