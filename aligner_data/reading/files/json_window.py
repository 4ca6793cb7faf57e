"""Streams any JSON that a file of records may hold, and says exactly where it is broken.

It feeds the standard library's decoder, since orjson cannot tell where a value ends, refuses NaN, and turns an integer
of over 64 bits into a float. ijson 3.6 is a tenth faster on an array, but it turns half a surrogate pair into "?"
without a word, refuses NaN, and gives no line numbers. json-stream 2.5 is nine times as slow. Neither can go on after a
broken line.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from aligner_data.errors import BadRow
from aligner_data.reading.files.limits import (
    MAX_RECORD_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    TOO_MANY_VALUES,
    UNDECODED_BYTE,
    has_more_values,
    wrong_encoding,
)

_CHUNK_CHARACTERS = 1 << 17
# Longer than any token but a string, so an error further than this from the window's end is no cut-off token.
_MARGIN = 16
# Files that were joined with `cat` have a byte-order mark between records.
_SPACE = re.compile("[ \t\n\ufeff]*")
_SPACE_IN_LINE = re.compile("[ \t]*")
_LIST_ON_A_LINE_BEFORE_AN_OBJECT = re.compile(r"\[[^\n]*\][ \t]*\n\s*\{")
_NEXT_LINE_OPENS_A_RECORD = re.compile(r"[^\n]*+\s*(\n\{|\Z)")
_STILL_OPEN = "the JSON is not valid: a record is still open where the next one starts or the file ends."
_decode = json.JSONDecoder().raw_decode


class UnreadableJson(Exception):
    """No value can be read at the position. `line` is where the trouble is."""

    def __init__(self, problem: str, line: int) -> None:
        self.problem, self.line = problem, line


class _Window:
    """The part of a file that is in memory, with a position in it and that position's line."""

    def __init__(self, stream: TextIO, line: int, most_values: float) -> None:
        self.stream, self.most_values = stream, most_values
        self.text = ""
        self.position = 0
        self.line = line

    def extend(self) -> bool:
        """Forget what is behind the position and read on. False at the end of the file."""
        rest = self.text[self.position :]
        # Doubling keeps the retries on a long record linear.
        more = self.stream.read(max(_CHUNK_CHARACTERS, min(len(rest), MAX_RECORD_BYTES - len(rest))))
        self.text, self.position = rest + more, 0
        return bool(more)

    def move_to(self, position: int) -> None:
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

    def take_value(self) -> tuple[Any, int]:
        """Move past the value at the position and give it with its length, or raise `UnreadableJson` and stay."""
        more_to_read = True
        while True:
            try:
                value, end = _decode(self.text, self.position)
                if end < len(self.text) - _MARGIN or not more_to_read:
                    if (length := end - self.position) > self.most_values:
                        self._check_values(end)
                    self.move_to(end)
                    return value, length
            except json.JSONDecodeError as error:
                cut_off = error.pos >= len(self.text) - _MARGIN or error.msg.startswith("Unterminated")
                if not (cut_off and more_to_read):
                    raise self._explain(error) from None
            except RecursionError:
                raise UnreadableJson(TOO_DEEP, self.line) from None
            except ValueError:
                raise UnreadableJson("a number has too many digits.", self.line) from None
            if len(self.text) - self.position > MAX_RECORD_BYTES:
                raise UnreadableJson(TOO_LARGE, self.line)
            self._check_values(len(self.text))
            more_to_read = self.extend()

    def _check_values(self, end: int) -> None:
        if has_more_values(self.text[self.position : end], self.most_values):
            raise UnreadableJson(TOO_MANY_VALUES, self.line)

    def _explain(self, error: json.JSONDecodeError) -> UnreadableJson:
        line = self.line + self.text.count("\n", self.position, error.pos)
        if UNDECODED_BYTE.match(self.text, error.pos) or self.text.startswith("\0", error.pos):
            return UnreadableJson(wrong_encoding(), line)
        if self.text.startswith("\n", error.pos) or error.msg.startswith("Unterminated"):
            return UnreadableJson("the JSON is not valid: a string is still open at the end of the line.", line)
        if error.pos == len(self.text) or self.text.startswith("\n{", error.pos - 1):
            return UnreadableJson(_STILL_OPEN, line)
        found = self.text[error.pos : error.pos + 30].partition("\n")[0]
        reason = error.msg.removesuffix(" at")
        return UnreadableJson(f"the JSON is not valid: {reason[0].lower()}{reason[1:]} at {found!r}.", line)


def json_values(stream: TextIO, most_values: float, line: int, may_be_array: bool) -> Iterator[tuple[int, Any, int]]:
    """The line, the value and the length of each record, in one array or one after another.

    A broken line gives a `BadRow`, and damage that hides where the next record starts raises `UnreadableJson`.
    """
    window = _Window(stream, line, most_values)
    is_list = may_be_array and window.peek() == "["
    if is_list and not _LIST_ON_A_LINE_BEFORE_AN_OBJECT.match(window.text, window.position):
        return _array_items(window)
    return _successive_values(window)


def _array_items(window: _Window) -> Iterator[tuple[int, Any, int]]:
    window.position += 1
    following = window.peek()
    while following != "]":
        yield window.line, *window.take_value()
        following = window.peek()
        if following == ",":
            window.position += 1
            window.peek()
        elif not following:
            raise UnreadableJson('the file ends before the "]" that closes its array.', window.line)
        elif following != "]":
            raise UnreadableJson(f"the JSON is not valid: expecting a comma at {following!r}.", window.line)
    window.position += 1
    if window.peek():
        raise UnreadableJson(
            "more follows the array. A file holds either one array of records, or records that are objects.",
            window.line,
        )


def _successive_values(window: _Window) -> Iterator[tuple[int, Any, int]]:
    while window.peek():
        line = window.line
        try:
            value, length = window.take_value()
        except UnreadableJson as error:
            if error.line == line:
                problem = error.problem
            elif _NEXT_LINE_OPENS_A_RECORD.match(window.text, window.position):
                problem = "the JSON is not valid: the line ends before the record does."
            else:
                raise  # a record of several lines, so the next line is no fresh start
            yield line, BadRow(problem), 0
            window.skip_line()
            continue
        following = window.peek(_SPACE_IN_LINE)
        if following not in ("\n", "", "{", "\ufeff"):
            value = BadRow(f"the JSON is not valid: {following!r} follows the record on its line.")
            window.skip_line()
        yield line, value, length
