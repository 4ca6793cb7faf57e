"""Take the loss off ranges of characters in a message's content."""

import re

from aligner_data.encoding.passage import Span
from aligner_data.encoding.templates.habits import THINK_END, THINK_START
from aligner_data.errors import BadRow

_AT_THINK_TAGS = re.compile(f"({THINK_START}|{THINK_END})")


def find_ranges(content: str, ranges: list[Span], text: str, index: int, floor: int, ceiling: int) -> list[Span]:
    """Where `ranges` of message `index` lie in `text`, between its turn's start and its content's end, if anywhere."""
    pieces = _place_pieces(content, text, floor, ceiling)
    if pieces is None:
        raise BadRow(
            f"The loss mask cannot be established: a part of message {index + 1} is marked to carry no loss, but the "
            "chat template rewrites that message. Mark the whole message, or set data.chat_template to chatml."
        )
    found = []
    for start, end in ranges:
        inside = [(max(start, left) + shift, min(end, right) + shift) for left, right, shift in pieces]
        inside = [(left, right) for left, right in inside if left < right]
        if inside:
            found.append((min(inside)[0], max(right for _, right in inside)))
    return found


def _place_pieces(content: str, text: str, floor: int, ceiling: int) -> list[tuple[int, int, int]] | None:
    """Each stretch of `content` that is in `text`, and how far it has moved. None if the answer is not there as it is.

    Templates trim a content, and take it apart at its think tags, so those stretches are looked for one by one.
    """
    stripped = content.strip()
    segments = [content] if text.endswith(stripped, 0, ceiling) else _AT_THINK_TAGS.split(content)
    pieces, end = [], len(content)
    for segment in reversed(segments):
        start, words = end - len(segment), segment.strip()
        place = text.rfind(words, floor, ceiling) if end < len(content) else ceiling - len(words)
        if end == len(content) and not text.startswith(words, place):
            return None
        if place >= 0:
            left = start + len(segment) - len(segment.lstrip())
            right, shift, ceiling = left + len(words), place - left, place
            # The white space around it, as far as the template kept it.
            while left > start and text[left + shift - 1 : left + shift] == content[left - 1]:
                left -= 1
            while right < end and text[right + shift : right + shift + 1] == content[right]:
                right += 1
            pieces.append((left, right, shift))
        end = start
    return pieces


def without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """What is left of `spans`, which are in order, outside all of `holes`. No span that it gives is empty."""
    holes, kept, passed = sorted(holes), [], 0
    for start, end in spans:
        while passed < len(holes) and holes[passed][0] < end:
            left, right = holes[passed]
            if start < left:
                kept.append((start, left))
            start = max(start, right)
            if right > end:
                break
            passed += 1
        if start < end:
            kept.append((start, end))
    return kept
