"""Render each shape of conversation once, and fill the contents of other conversations into the result.

Finding a conversation's replies takes several renders. Its frame is that whole result, the passages with their spans
and notes, with slots where the contents were. A conversation is filled in only if it passes the guards that were
recorded while the frame was learned (see `templates.trace`). Any other takes the slow path, which defines the result.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from aligner_data.encoding.masks.anchors import SENTINEL_START
from aligner_data.encoding.masks.conversation import Conversation, Render
from aligner_data.encoding.passage import Passage
from aligner_data.encoding.shortcuts.shapes import Cutter, Shape, probe_of
from aligner_data.encoding.templates.habits import THINK_END
from aligner_data.encoding.templates.sandbox import as_json
from aligner_data.encoding.templates.trace import MARKER_START, MOST_SLOTS, Trace, Untraceable, current_trace
from aligner_data.encoding.tokenizers.fast import FastMismatch
from aligner_data.errors import BadRow, Dropped

_SIGHTINGS_TO_LEARN = 3  # Learning costs about as much as this many conversations on the slow path.
_CHECKED_EVERY = 1024
_MOST_FRAMES = 2048
_MOST_COUNTED_SHAPES = 2**16
# The slow path plants sentinels in a conversation, and looks for the tag that ends its reasoning.
_RESERVED = (SENTINEL_START, THINK_END)


class Frames:
    """Gives what `render` gives, sooner for shapes that recur. `render_traced` is the same, but reports to a trace."""

    def __init__(self, render: Render, render_traced: Render) -> None:
        self._render, self._render_traced = render, render_traced
        self._frames: dict[Shape, _Frame | None] = {}
        self._sightings: Counter[int] = Counter()
        self.opened: set[str] = set()  # the kinds of object that the template looks into
        self._filled = 0

    def passages(self, conversation: Conversation, otherwise: Render | None = None) -> list[Passage]:
        """The conversation's passages, from its frame, or else from `otherwise` or the slow path.

        Raises `FastMismatch` if a frame that was in use fails a check against the slow path.
        """
        # Learning renders a shape for each reply, as the slow path does. Beside a quicker way, it repays later.
        needed = _SIGHTINGS_TO_LEARN * (max(1, len(conversation.trained) - 1) if otherwise else 1)
        return self._from_frame(conversation, needed) or (otherwise or self._render)(conversation)

    def filled(self, shape: Shape, slots: list[str]) -> list[Passage] | None:
        """The passages from a frame that is in use, unless there is none or a check is due."""
        frame = self._frames.get(shape)
        if frame is None or not frame.is_checked or not (self._filled + 1) % _CHECKED_EVERY:
            return None
        self._filled += 1
        return frame.fill(slots, {})

    def _from_frame(self, conversation: Conversation, sightings_needed: int) -> list[Passage] | None:
        # A reply that comes first is found by searching the text, contents and all, for the header of a reply.
        messages = conversation.messages
        if conversation.ranges or conversation.ends_open or not messages or messages[0]["role"] == "assistant":
            return None
        # Cutting a long conversation takes time, and its roles are enough to tell that its shape is rare.
        if len(messages) > 8 and self._count(tuple([message["role"] for message in messages])) < sightings_needed:
            return None
        cutter = Cutter(self.opened)
        try:
            shape = cutter.shape(conversation)
        except (TypeError, ValueError, AttributeError):
            return None
        if (frame := self._frames.get(shape)) is None:
            if shape in self._frames or self._count(shape) < sightings_needed or len(cutter.slots) > MOST_SLOTS:
                return None
            self._frames[shape] = self._learn(shape)
            return self._from_frame(conversation, sightings_needed)
        passages = frame.fill(cutter.slots, cutter.objects)
        if passages is None:
            return None
        self._filled += 1
        if frame.is_checked and self._filled % _CHECKED_EVERY:
            return passages
        with suppress(BadRow, Dropped):
            if self._render(conversation) == passages:
                frame.is_checked = True
                return passages
        if frame.is_checked:
            raise FastMismatch(f"A learned frame is wrong for the text that starts {passages[0].text[:200]!r}.")
        self._frames[shape] = None
        return None

    def _count(self, shape: Shape) -> int:
        if len(self._sightings) >= _MOST_COUNTED_SHAPES or len(self._frames) >= _MOST_FRAMES:
            self._frames.clear()
            self._sightings.clear()
        self._sightings[key := hash(shape)] += 1
        return self._sightings[key]

    def _learn(self, shape: Shape) -> "_Frame | None":
        if MARKER_START in repr(shape):
            return None
        trace = Trace()
        token = current_trace.set(trace)
        try:
            passages = self._render_traced(probe_of(shape, trace))
            if not trace.is_sound or trace.opened:
                return None
            return _Frame(passages, trace)
        except (BadRow, Dropped, Untraceable):
            return None
        finally:
            current_trace.reset(token)
            self.opened |= trace.opened  # From here on, such objects are cut into smaller slots.


class _Frame:
    """The passages of one probe, and the conditions on which other contents may take the place of its markers."""

    is_checked = False  # against the slow path, on a real conversation

    def __init__(self, passages: list[Passage], trace: Trace) -> None:
        self._passages = [self._with_slots(passage, trace) for passage in passages]
        self._literals = list(trace.literals)[::-1]
        self._derived, self._guards = trace.derived, list(trace.guards.values())
        self._absent = {text for needle in (*_RESERVED, *trace.absent) for text in (needle, as_json(needle)[1:-1])}

    @staticmethod
    def _with_slots(passage: Passage, trace: Trace) -> tuple[Any, list[tuple[int, int]], Passage]:
        """A getter of the text's pieces, and each span as the numbers of pieces before its two edges."""
        edges = sorted({0, len(passage.text), *(edge for span in passage.spans for edge in span)})
        pieces: list[str | int] = []
        before = {0: 0}
        for start, end in pairwise(edges):
            pieces += trace.split(passage.text[start:end])
            before[end] = len(pieces)
        if sum(isinstance(piece, int) for piece in pieces) != passage.text.count(MARKER_START):
            raise Untraceable  # An edge lies inside a marker.
        spans = [(before[start], before[end]) for start, end in passage.spans]
        return trace.getter(pieces), spans, replace(passage, text="")

    def fill(self, slots: list[str], objects: dict[int, Any]) -> list[Passage] | None:
        """The passages for these contents, or None if they fail a guard."""
        if self._derived:
            slots += [derive(self._literals, objects) for derive in self._derived]
        contents = "\0".join(slots)
        for needle in self._absent:
            if needle[0] in contents and needle in contents:  # The first test is many times quicker than the second.
                return None
        texts = slots + self._literals
        try:
            for guard in self._guards:
                if not guard(texts, objects):
                    return None
        except Exception:  # A guard repeats a step of the template, which can fail in any way.
            return None
        passages = []
        for pick, spans, passage in self._passages:
            pieces = pick(texts)
            offsets = [0, *accumulate(map(len, pieces))]
            filled = [(offsets[start], offsets[end]) for start, end in spans]
            passages.append(Passage("".join(pieces), filled, False, passage.notes))
        return passages
