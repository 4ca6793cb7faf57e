"""Render each shape of conversation once, and fill the contents of other conversations into the result.

Finding a conversation's replies takes several renders. Its frame is that whole result, the passages with their spans
and notes, with slots where the contents were. A conversation is filled in only if it passes the guards that were
recorded while the frame was learned (see `frame_trace`). Any other takes the slow path, which defines the result.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import Any

from aligner_data.encoding.passage import Passage
from aligner_data.encoding.templates.frame_shapes import Cutter, Shape, probe_of
from aligner_data.encoding.templates.frame_trace import (
    MARKER_START,
    MOST_SLOTS,
    Trace,
    Untraceable,
    current_trace,
    to_json,
)
from aligner_data.encoding.tokenizers.fast import FastMismatch
from aligner_data.errors import BadRow, Dropped
from aligner_data.reading.records.example import Chat

Render = Callable[[Chat], list[Passage]]

_SIGHTINGS_TO_LEARN = 3  # Learning costs about as much as this many conversations on the slow path.
_CHECKED_EVERY = 1024
_MOST_FRAMES = 2048
_MOST_COUNTED_SHAPES = 2**16
# The slow path plants words that start with "zqx" in a conversation, and counts the tags that end its reasoning.
_RESERVED = ("zqx", "</think>")


class Frames:
    """Gives what `render` gives, sooner for shapes of conversation that recur.

    Args:
        render: The slow path.
        render_traced: The same, through templates that report to the current trace.
        control_tokens: The tokens that the slow path disguises where a message quotes them.
    """

    def __init__(self, render: Render, render_traced: Render, control_tokens: Iterable[str]) -> None:
        self._render, self._render_traced = render, render_traced
        self._always_absent = frozenset([*control_tokens, *_RESERVED])
        self._frames: dict[Shape, _Frame | None] = {}
        self._sightings: Counter[int] = Counter()
        self._searches: dict[frozenset[str], list[tuple[str, Any]]] = {}
        self._opened: set[str] = set()
        self._filled = 0

    def passages(self, chat: Chat) -> list[Passage]:
        """Render a conversation.

        Args:
            chat: The conversation.

        Returns:
            Its passages.

        Raises:
            BadRow: The slow path refuses it.
            Dropped: The slow path drops it.
            FastMismatch: A frame that was in use has failed a check against the slow path.
        """
        # A reply that comes first is found by searching the text, contents and all, for the header of a reply.
        if chat.untrained_ranges or not chat.messages or chat.messages[0]["role"] == "assistant":
            return self._render(chat)
        cutter = Cutter(self._opened)
        try:
            shape = cutter.shape(chat)
        except (TypeError, ValueError, AttributeError):
            return self._render(chat)
        frame = self._frames.get(shape)
        if frame is None:
            return self._render_and_learn(chat, shape, cutter)
        passages = frame.fill(cutter.slots, cutter.objects)
        if passages is None:
            return self._render(chat)
        self._filled += 1
        if not frame.is_checked or not self._filled % _CHECKED_EVERY:
            return self._checked(chat, shape, frame, passages)
        return passages

    def _checked(self, chat: Chat, shape: Shape, frame: "_Frame", passages: list[Passage]) -> list[Passage]:
        with suppress(BadRow, Dropped):
            if self._render(chat) == passages:
                frame.is_checked = True
                return passages
        if frame.is_checked:
            raise FastMismatch(f"A learned frame is wrong for the text that starts {passages[0].text[:200]!r}.")
        self._frames[shape] = None
        return self._render(chat)

    def _render_and_learn(self, chat: Chat, shape: Shape, cutter: Cutter) -> list[Passage]:
        if len(self._sightings) >= _MOST_COUNTED_SHAPES:
            self._sightings.clear()
        self._sightings[key := hash(shape)] += 1
        if self._sightings[key] < _SIGHTINGS_TO_LEARN or shape in self._frames or len(cutter.slots) > MOST_SLOTS:
            return self._render(chat)
        if len(self._frames) >= _MOST_FRAMES:
            self._frames.clear()
            self._sightings.clear()
        self._frames[shape] = self._learn(shape)
        return self.passages(chat)

    def _learn(self, shape: Shape) -> "_Frame | None":
        if MARKER_START in repr(shape):
            return None
        trace = Trace()
        token = current_trace.set(trace)
        try:
            passages = self._render_traced(probe_of(shape, trace))
            if not trace.is_sound or trace.opened or any(passage.has_quotes for passage in passages):
                return None
            return _Frame(passages, trace, self._searches_for(self._always_absent | trace.absent))
        except (BadRow, Dropped, Untraceable):
            return None
        finally:
            current_trace.reset(token)
            self._opened |= trace.opened  # From here on, such objects are cut into smaller slots.

    def _searches_for(self, needles: frozenset[str]) -> list[tuple[str, Any]]:
        """For each first character, a search for the needles that start with it, as they are or as JSON has them."""
        if needles not in self._searches:
            spellings = sorted({*needles, *(to_json(needle)[1:-1] for needle in needles)})
            self._searches[needles] = [
                (initial, re.compile("|".join(map(re.escape, group))).search)
                for initial, group in groupby(spellings, itemgetter(0))
            ]
        return self._searches[needles]


class _Frame:
    """The passages of one probe, and the conditions on which other contents may take the place of its markers."""

    def __init__(self, passages: list[Passage], trace: Trace, searches: list[tuple[str, Any]]) -> None:
        self._passages = [self._with_slots(passage, trace) for passage in passages]
        self._literals = list(trace.literals)[::-1]
        self._derived, self._guards, self._searches = trace.derived, list(trace.guards.values()), searches
        self.is_checked = False  # against the slow path, on a real conversation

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
        for initial, search in self._searches:
            if initial in contents and search(contents):  # The first test is many times quicker than the second.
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
