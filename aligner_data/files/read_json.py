"""Streams JSON records: lines, one array, or objects one after another.

orjson parses ordinary lines. The standard library's decoder takes the rest, since orjson cannot tell where a value
ends, refuses NaN, and turns an integer of over 64 bits into a float without a word.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import orjson

from aligner_data.errors import BadRow, DataError
from aligner_data.files.limits import MAX_RECORD_BYTES, NOT_UTF8, TOO_DEEP, TOO_LARGE, UNDECODED_BYTE
from aligner_data.files.text_files import open_text

_CHUNK_CHARACTERS = 1 << 17
# Longer than any token but a string, so an error further than this from the window's end is no cut-off token.
_MARGIN = 16
# Files that were joined with `cat` have a byte-order mark between records.
_SPACE = re.compile("[ \t\n\ufeff]*")
_SPACE_IN_LINE = re.compile("[ \t]*")
_LIST_ON_A_LINE_BEFORE_AN_OBJECT = re.compile(r"\[[^\n]*\][ \t]*\n\s*\{")
_NEXT_LINE_OPENS_A_RECORD = re.compile(r"[^\n]*+\s*(\n\{|\Z)")
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_DIGITS_OF_A_64_BIT_NUMBER = b"0" * 19
_decode = json.JSONDecoder().raw_decode


class _Unreadable(Exception):
    """No value can be read at the position. `line` is where the trouble is."""

    def __init__(self, problem: str, line: int) -> None:
        self.problem, self.line = problem, line


class _Window:
    """The part of a file that is in memory, with a position in it and that position's line."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.text = ""
        self.position = 0
        self.line = 1
        self._may_hold_long_numbers: bool | None = None

    def extend(self) -> bool:
        """Forget what is behind the position and read on. False at the end of the file."""
        rest = self.text[self.position :]
        # Doubling keeps the retries on a long record linear.
        more = self.stream.read(max(_CHUNK_CHARACTERS, min(len(rest), MAX_RECORD_BYTES - len(rest))))
        self.text, self.position = rest + more, 0
        self._may_hold_long_numbers = None
        return bool(more)

    def move_to(self, position: int) -> None:
        """Go forward within the window."""
        if self.text.find("\n", self.position, position) >= 0:  # far faster than counting
            self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self, space: re.Pattern[str] = _SPACE) -> str:
        """Move past white space and give the next character, or "" at the end of the file."""
        while True:
            self.move_to(space.match(self.text, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.text):
                return self.text[self.position]
            if not self.extend():
                return ""

    def skip_line(self) -> None:
        """Move to the end of this line, however long it is."""
        while (end := self.text.find("\n", self.position)) < 0:
            self.position = len(self.text)
            if not self.extend():
                return
        self.position = end

    def take_ordinary_lines(self) -> list[tuple[int, Any]]:
        """Parse the lines from the position on for as long as each is one whole value. This is the fast way."""
        text, position, line = self.text, self.position, self.line
        if self._may_hold_long_numbers is None:
            zeros = text.encode(errors="surrogateescape").translate(_DIGITS_TO_ZEROS)
            self._may_hold_long_numbers = _DIGITS_OF_A_64_BIT_NUMBER in zeros
        values = []
        while not self._may_hold_long_numbers and (end := text.find("\n", position)) >= 0:
            try:
                values.append((line, orjson.loads(text[position:end])))
            except orjson.JSONDecodeError:
                break
            position, line = end + 1, line + 1
        self.position, self.line = position, line
        return values

    def take_value(self) -> Any:
        """Parse the value at the position and move past it, or raise `_Unreadable` and stay."""
        more_to_read = True
        while True:
            try:
                value, end = _decode(self.text, self.position)
                if end < len(self.text) - _MARGIN or not more_to_read:
                    self.move_to(end)
                    return value
            except json.JSONDecodeError as error:
                cut_off = error.pos >= len(self.text) - _MARGIN or error.msg.startswith("Unterminated")
                if not (cut_off and more_to_read):
                    raise self._explain(error) from None
            except RecursionError:
                raise _Unreadable(TOO_DEEP, self.line) from None
            except ValueError:
                raise _Unreadable("a number has too many digits.", self.line) from None
            if len(self.text) - self.position > MAX_RECORD_BYTES:
                raise _Unreadable(TOO_LARGE, self.line)
            more_to_read = self.extend()

    def _explain(self, error: json.JSONDecodeError) -> _Unreadable:
        line = self.line + self.text.count("\n", self.position, error.pos)
        if UNDECODED_BYTE.match(self.text, error.pos) or self.text.startswith("\0", error.pos):
            return _Unreadable(NOT_UTF8, line)
        if self.text.startswith("\n", error.pos) or error.msg.startswith("Unterminated"):
            return _Unreadable("the JSON is not valid: a string is still open at the end of the line.", line)
        if error.pos == len(self.text):
            return _Unreadable("the JSON is not valid: the file ends before the record does.", line)
        found = self.text[error.pos : error.pos + 30].partition("\n")[0]
        reason = error.msg.removesuffix(" at")
        return _Unreadable(f"the JSON is not valid: {reason[0].lower()}{reason[1:]} at {found!r}.", line)


def read_json(path: Path) -> Iterator[tuple[int, Any]]:
    """Each record with the line that it starts on. A broken line comes as a `BadRow`."""
    with open_text(path) as stream:
        window = _Window(stream)
        try:
            if window.peek() == "[" and not _LIST_ON_A_LINE_BEFORE_AN_OBJECT.match(window.text, window.position):
                yield from _array_items(window)
            else:
                yield from _successive_values(window)
        except _Unreadable as error:
            raise DataError(
                f"{path}:{error.line}: {error.problem} Fix the file: the records after this place cannot be found."
            ) from None


def _array_items(window: _Window) -> Iterator[tuple[int, Any]]:
    window.position += 1
    following = window.peek()
    while following != "]":
        yield window.line, window.take_value()
        following = window.peek()
        if following == ",":
            window.position += 1
            window.peek()
        elif not following:
            raise _Unreadable('the file ends before the "]" that closes its array.', window.line)
        elif following != "]":
            raise _Unreadable(f"the JSON is not valid: expecting a comma at {following!r}.", window.line)
    window.position += 1
    if window.peek():
        raise _Unreadable(
            "more follows the array. A file holds either one array of records, or records that are objects.",
            window.line,
        )


def _successive_values(window: _Window) -> Iterator[tuple[int, Any]]:
    while window.peek():
        if values := window.take_ordinary_lines():
            yield from values
            continue
        line = window.line
        try:
            value = window.take_value()
        except _Unreadable as error:
            if error.line == line:
                problem = error.problem
            elif _NEXT_LINE_OPENS_A_RECORD.match(window.text, window.position):
                problem = "the JSON is not valid: the line ends before the record does."
            else:
                raise  # a record of several lines, so the next line is no fresh start
            yield line, BadRow(problem)
            window.skip_line()
            continue
        following = window.peek(_SPACE_IN_LINE)
        if following not in ("\n", "", "{", "\ufeff"):
            value = BadRow(f"the JSON is not valid: {following!r} follows the record on its line.")
            window.skip_line()
        yield line, value
