"""Record how the rendering of one probe depends on the text in its slots.

A probe is a conversation with a marker word in place of each content. A string that holds a marker stands for the
string with the real content there. Each time that code asks something of such a string, the trace keeps a guard:

    asked of the probe    "zqm001mqz".startswith("#")  gave False
    guard                 content_1.startswith("#")    must give False too

If a real conversation passes every guard, each step of its rendering is the probe's step with the contents filled in.
So, by induction over the steps, is the result.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import itemgetter
from os.path import commonprefix
from typing import Any, TypeVar

MARKER_START = "zqm"
MOST_SLOTS = 1000

# Makes a real value from the texts of a conversation's slots, and from the objects that some of them spell as JSON.
Filler = Callable[[list[str], dict[int, Any]], Any]
_Result = TypeVar("_Result")

current_trace: "ContextVar[Trace | None]" = ContextVar("current_trace", default=None)


def marker(slot: int) -> str:
    """The word that stands for a slot. It has nine characters, as some templates demand of a tool call's id."""
    return f"{MARKER_START}{slot:03}mqz"


def observe(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call a pure function whose answer may depend on what a message says, and guard it if a frame is being learned."""
    trace = current_trace.get()
    return function(*arguments) if trace is None else trace.guard(function, *arguments)


def observe_comparison(one: str, other: str) -> None:
    """Say that two rendered texts are about to be compared from their starts, in case a frame is being learned."""
    if (trace := current_trace.get()) is not None:
        trace.guard_parting(one, other)


class Untraceable(Exception):
    """A value depends on a slot in a way that cannot be filled in."""


class Opaque(dict[str, Any]):
    """Stands for any tool or any arguments, for as long as a template only prints it as JSON."""

    def __init__(self, kind: str, slot: int) -> None:
        # Unsorted keys and a letter outside ASCII make each option of `tojson` show in the text.
        super().__init__({"é": "é", "name": marker(slot)} if kind == "tools" else {"é": "é", marker(slot): "é"})
        self.kind, self.slot = kind, slot

    def __bool__(self) -> bool:
        return True


def _reporting(name: str) -> Callable[..., Any]:
    def method(self: Opaque, *arguments: Any) -> Any:
        trace = current_trace.get()
        if trace is not None and trace.is_in_template:
            trace.opened.add(self.kind)
        return getattr(dict, name)(self, *arguments)

    return method


_LOOKS = ("getitem", "contains", "iter", "reversed", "len", "eq", "ne", "repr")
for _name in ("get", "keys", "values", "items", "copy", *(f"__{name}__" for name in _LOOKS)):
    setattr(Opaque, _name, _reporting(_name))


class Trace:
    """What was asked of one probe's slots."""

    def __init__(self) -> None:
        self.slot_texts: list[str] = []  # for each slot, the text that stands for it in the probe
        self.identifiers: set[int] = set()  # the slots that hold names and ids, which no escaping changes
        self.literals: dict[str, int] = {}  # the text between slots, numbered from -1 down, to follow them in one list
        self.derived: list[Filler] = []  # for the slots that the template added, by printing an object in its own way
        self.guards: dict[str, Filler] = {}  # Each is true if a real conversation answers a question as the probe did.
        self.absent: set[str] = set()  # text that no slot may hold, which answers many questions with one search
        self.opened: set[str] = set()  # the kinds of `Opaque` that the template looked into
        self.is_sound = True  # until something is done with a slot that no guard covers
        self.is_in_template = False

    @contextmanager
    def inside_template(self, is_inside: bool) -> Iterator[None]:
        """Say whether the code in the block is the template's, whose looks into an `Opaque` count."""
        before, self.is_in_template = self.is_in_template, is_inside
        try:
            yield
        finally:
            self.is_in_template = before

    def holds_slot(self, value: Any) -> bool:
        """Whether there is a marker in a string, or at any depth of a container."""
        if isinstance(value, str):
            return MARKER_START in value
        with self.inside_template(False):
            return MARKER_START in repr(value)

    def split(self, text: str) -> list[str | int]:
        """Cut a text into its literals and the numbers of its slots. Raises `Untraceable` for a damaged marker."""
        pieces: list[str | int] = []
        done = 0
        while (at := text.find(MARKER_START, done)) >= 0:
            slot, start = self._slot_around(text, at)
            pieces += [text[done:start], slot]
            done = start + len(self.slot_texts[slot])
        return [piece for piece in [*pieces, text[done:]] if piece != ""]

    def _slot_around(self, text: str, at: int) -> tuple[int, int]:
        found = re.match(r"zqm([0-9]{3})mqz", text[at : at + 9])
        first_derived = len(self.slot_texts) - len(self.derived)
        if found and int(found[1]) < first_derived:
            for slot in (*range(first_derived, len(self.slot_texts)), int(found[1])):
                offset = self.slot_texts[slot].find(found[0])
                if 0 <= offset <= at and text.startswith(self.slot_texts[slot], at - offset):
                    return slot, at - offset
        raise Untraceable

    def getter(self, pieces: list[str | int]) -> Callable[[list[str]], tuple[str, ...]]:
        """A function that picks these pieces from a list of the slots and the literals."""
        # Given fewer than two indices, itemgetter returns no tuple.
        padded = [*pieces, "", ""][: max(2, len(pieces))]
        return itemgetter(
            *(
                piece if isinstance(piece, int) else self.literals.setdefault(piece, -1 - len(self.literals))
                for piece in padded
            )
        )

    def filler(self, value: Any) -> Filler:
        """A function that makes the real value for which `value` stands. Raises `Untraceable`."""
        kind = type(value)
        if not self.holds_slot(value):
            if isinstance(value, Iterator):
                raise Untraceable
            return lambda texts, objects: value
        if isinstance(value, Opaque):
            return lambda texts, objects: objects[value.slot]
        if isinstance(value, str):
            pick = self.getter(self.split(value))
            return lambda texts, objects: kind("".join(pick(texts)))
        if kind not in (dict, list, tuple):
            raise Untraceable
        items = [self.filler(item) for item in (value.items() if kind is dict else value)]
        return lambda texts, objects: kind([item(texts, objects) for item in items])

    def guard(self, function: Callable[..., _Result], *arguments: Any, name: object = None) -> _Result:
        """Call a pure function, and demand that real contents give the same result with those contents filled in."""
        if not any(map(self.holds_slot, arguments)):
            return function(*arguments)
        was_sound, self.is_sound = self.is_sound, False  # An error may depend on the contents too.
        result = function(*arguments)
        with self.inside_template(False):
            key = repr((name or function, arguments))
            if key not in self.guards:
                try:
                    inputs, output = [self.filler(argument) for argument in arguments], self.filler(result)
                except Untraceable:
                    return result
                self.guards[key] = lambda *real: function(*[each(*real) for each in inputs]) == output(*real)
        self.is_sound = was_sound
        return result

    def guard_parting(self, one: str, other: str) -> None:
        """Demand that two texts, white space aside, part where the probe's do."""
        if one.startswith(other) or not self.holds_slot(one + other):
            return
        one, other = "".join(one.split()), "".join(other.split())
        shared = len(commonprefix([one, other]))  # noqa: RUF071 (these are texts, not paths)
        if shared == min(len(one), len(other)):
            return
        rests = []
        for text in (one, other):
            # Two markers share their first letters, and the contents that they stand for do not.
            start = text.find(MARKER_START, max(0, shared - 8), shared + len(MARKER_START))
            rests.append(text[start : start + 9] if start >= 0 else text[shared])
        if any(map(self.holds_slot, rests)):
            try:
                left, right = map(self.filler, rests)
            except Untraceable:
                self.is_sound = False
            else:
                self.guards[repr(rests)] = lambda *real: left(*real)[0] != right(*real)[0]

    def rule_out(self, needle: str, text: str) -> bool:
        """Try to settle, with no guard, that `needle` occurs in the real text only where it occurs in `text`."""
        try:
            pieces = self.split(text)
        except Untraceable:
            return False
        # Anything shorter is too common in real text, which would then take the slow path.
        if len(needle) < 4 or any(needle in self.slot_texts[piece] for piece in pieces if isinstance(piece, int)):
            return False
        # An occurrence that is not inside one slot would have to cross a slot's edge.
        for left, right in itertools.pairwise(pieces):
            if isinstance(right, int) and (isinstance(left, int) or left[-1] in needle[:-1]):
                return False
            if isinstance(right, str) and right[0] in needle[1:]:
                return False
        self.absent.add(needle)
        return True
