"""Reasoning that is written into a reply's content, and the blocks that templates put around reasoning."""

import re

from aligner_data.encoding.templates.tags import TAG, Tags

THINK_START, THINK_END = "<think>", "</think>"
_NAMES_REASONING = re.compile("think|thought|reason|analysis", re.IGNORECASE)
_EMPTY_BLOCK = re.compile(rf"\s*(?:{TAG})(?:thought)?\s*(?:{TAG})\s*")


def split_inline(content: str) -> tuple[str, str] | None:
    """The reasoning and the answer of a content that starts with a closed block, or None for any other.

    A prompt may open the block, so the closing tag is enough if it stands on a line of its own.
    """
    block, closed, answer = content.partition(THINK_END)
    if closed and block.lstrip().startswith(THINK_START):
        return block.lstrip().removeprefix(THINK_START).strip(), answer.lstrip()
    is_alone = not block.rpartition("\n")[2].strip() and not answer.partition("\n")[0].strip()
    return (block.strip(), answer.lstrip()) if closed and is_alone and THINK_START not in block else None


def empty_block_length(text: str, tags: Tags) -> int:
    """The length of the empty block of reasoning that `text` starts with, with its white space, or 0."""
    found = _EMPTY_BLOCK.match(text)
    return found.end() if found and closing_tag(found[0], tags) and _NAMES_REASONING.search(found[0]) else 0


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
