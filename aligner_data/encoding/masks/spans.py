"""Find each reply in a rendered conversation, with the text that closes its turn.

    <|im_start|>user\\nhi<|im_end|>\\n<|im_start|>assistant\\nyo<|im_end|>\\n<|im_start|>user\\nbye<|im_end|>\\n
                                                           ^^^^^^^^^^^^

A reply starts where the text parts from the generation prompt for that turn, which is where a model starts to
write. It ends where the text parts from that of a conversation which stops at that turn.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import takewhile

from aligner_data.encoding.masks.anchors import CALL, CLOSE, CONTENT, OPEN, Anchor, Anchored, no_mask
from aligner_data.encoding.passage import Span
from aligner_data.encoding.templates.tags import Tags, TurnStyle
from aligner_data.errors import BadRow


def marked_spans(found: Anchored) -> dict[int, list[Span]]:
    """The spans between a template's own generation markers, by the reply that each belongs to."""
    order = [index for index, message in enumerate(found.chat.messages) if message["role"] == "assistant"]
    replies: dict[int, list[Span]] = {index: [] for index in order}
    previous, start, depth = -1, 0, 0
    inside: list[int] = []
    for anchor, offset in found.offsets.items():
        if anchor.kind == OPEN:
            if not depth:
                start, inside = offset, []
            depth += 1
        elif anchor.kind == CLOSE:
            depth -= 1
            if depth or offset == start:
                continue
            # A block with no part of a reply in it is the close of the reply before, or the start of the next.
            nearest = bisect_left(order, previous)
            for owner in sorted(set(inside)) or order[nearest : nearest + 1] or order[-1:]:
                replies[owner].append((start, offset))
        else:
            previous = anchor.message
            if anchor.message in replies:
                inside.append(anchor.message)
    return replies


class ReplyFinder:
    """The spans of the replies in one conversation, on a template without generation markers."""

    def __init__(self, found: Anchored, tags: Tags, style: TurnStyle) -> None:
        self._chat, self._found, self._tags, self._style = found.chat, found, tags, style
        self._anchors = list(found.offsets)
        self._places: dict[int, list[int]] = {}
        for place, anchor in enumerate(self._anchors):
            self._places.setdefault(anchor.message, []).append(place)
        # A call's name may come again, in the header of its result.
        self._repeated = {anchor.message for anchor in found.repeated if anchor.kind != CALL}
        self._users, self._replies = (
            [index for index, message in enumerate(found.chat.messages) if message["role"] == role]
            for role in ("user", "assistant")
        )

    def spans(self) -> dict[int, list[Span]]:
        """One span for each reply."""
        replies, floor = {}, 0
        for index in self._replies:
            before, first, last, after = self._neighbours(index)
            start, floor = max(floor, self._start(index, before, first)), self._end(index, last, after)
            replies[index] = [(start, floor)]
        return replies

    def _neighbours(self, index: int) -> tuple[Anchor | None, Anchor, Anchor, Anchor | None]:
        """The anchor before a reply, its own first and last, and the one after."""
        places = self._places.get(index)
        if not places:
            raise no_mask(f"message {index + 1} is an empty reply that leaves no trace in the text")
        first, last = places[0], places[-1]
        if index in self._repeated or last - first + 1 != len(places):
            raise no_mask(f"the chat template repeats message {index + 1}, or puts another message inside it")
        before = self._anchors[first - 1] if first else None
        after = self._anchors[last + 1] if last + 1 < len(self._anchors) else None
        return before, self._anchors[first], self._anchors[last], after

    def _render_until(self, count: int, anchor: Anchor | None, *, generation_prompt: bool = False) -> str:
        """The text after `anchor` if the conversation stopped after `count` messages."""
        for indices in (self._recent(count), range(count)):
            try:
                tail = self._chat.render(indices, generation_prompt=generation_prompt).after(anchor)
            except BadRow:
                continue
            if tail is not None:
                return tail
        raise no_mask(f"the chat template cannot render the first {count} messages on their own")

    def _recent(self, count: int) -> Iterable[int]:
        """A short stand-in for the first `count` messages, which keeps the work linear in a long conversation."""
        users, replies = bisect_left(self._users, count), bisect_left(self._replies, count - 1)
        if not users and not replies:
            return range(count)
        user = self._users[users - 1 : users]
        system = [0] if self._chat.messages[0]["role"] == "system" else []
        start = max([*(index + 1 for index in user), *self._replies[replies - 1 : replies]])
        return [*system, *user, *range(start, count)]

    def _start(self, index: int, before: Anchor | None, first: Anchor) -> int:
        text, offsets = self._found.text, self._found.offsets
        gap_start, limit = offsets[before] if before else 0, offsets[first]
        if first.kind == CONTENT:
            limit = self._found.content_span(index)[0][0]
        gap, header = text[gap_start:limit], self._style.header
        if index:
            prompt = self._render_until(index, before, generation_prompt=True) + self._style.missing_header
        elif header and header in gap:  # Few templates can render a prompt for no messages at all.
            prompt = gap[: gap.rindex(header)] + self._style.generation_prompt
        else:
            raise no_mask("the conversation starts with a reply, which the chat template gives no header")
        in_gap, in_prompt = self._tags.shared(gap, prompt)
        if index and prompt[in_prompt:].strip() and gap[in_gap:].strip():
            self._check_header(index, before, prompt, in_prompt)
        if header and gap[in_gap:].lstrip().startswith(header):
            # After a tool's result some templates prompt with nothing, yet open a new turn.
            in_gap, in_prompt = gap.index(header, in_gap) + len(header), len(header)
            prompt = self._style.generation_prompt
        if not gap[in_gap:].strip() and self._tags.find_all(rest := prompt[in_prompt:]):
            # The prompt goes on into a tag, such as <think>, which the content itself may start with.
            content = text[limit : offsets[first]]
            in_content, in_rest = self._tags.shared(content, rest)
            if in_content and not rest[in_rest:].strip():
                return limit + in_content + shared_space(content[in_content:], rest[in_rest:])
        return min(limit, gap_start + in_gap + shared_space(gap[in_gap:], prompt[in_prompt:]))

    def _check_header(self, index: int, before: Anchor | None, prompt: str, matched: int) -> None:
        """A prompt may go on into a tag that a finished turn lacks, such as <think>, but not part from it sooner."""
        header_start = self._tags.shared(prompt, self._render_until(index, before))[0]
        needs_header = not self._style.header_is_in_user_turn and self._chat.messages[index - 1]["role"] != "tool"
        if matched < header_start + needs_header or prompt[matched:].lstrip()[0].isalnum():
            raise no_mask(f"the header of message {index + 1} is not the template's generation prompt")

    def _end(self, index: int, last: Anchor, after: Anchor | None) -> int:
        text, gap_start = self._found.text, self._found.offsets[last]
        if index == len(self._chat.messages) - 1:
            return gap_start + len(self._style.without_trailer(text[gap_start:]))
        limit = self._found.offsets[after] if after else len(text)
        if after and after.kind == CONTENT:
            limit = self._found.content_span(after.message)[0][0]
        gap = text[gap_start:limit]
        closing = self._style.without_trailer(self._render_until(index + 1, last))
        in_gap, in_closing = self._tags.shared(gap, closing)
        unmatched = closing[in_closing:].strip()
        if unmatched and not self._tags.is_tag(unmatched):
            raise no_mask(f"the chat template ends message {index + 1} in another way when more messages follow")
        if unmatched or self._style.stop:
            # Either a middle turn has a close of its own, or there is none and the next turn's tag is the stop.
            in_gap += len(self._tags.first(gap[in_gap:]))
        return gap_start + in_gap


def shared_space(one: str, other: str) -> int:
    """The length of the white space that both texts start with."""
    pairs = zip(one, other, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1] and pair[0].isspace(), pairs))
