"""Streams JSON records: lines, one array, or objects one after another.

Inside valid JSON, "}" is never followed by a line end and "{": a string holds no line end, and two values need a comma.
So such a place always lies between two records, even where records span lines. A file is cut there into pieces, and is
read in small sections that end there too. orjson parses a section's lines, and `json_window` takes over where it fails.
"""

import io
import re
from collections.abc import Generator, Iterable, Iterator
from itertools import chain

import orjson

from aligner_data.errors import BadRow, DataError
from aligner_data.reading.files.json_window import UnreadableJson, json_values
from aligner_data.reading.files.limits import MAX_RECORD_BYTES, MAX_VALUES, most_values
from aligner_data.reading.files.pieces import CutFile, split_at
from aligner_data.reading.files.record import FileInput, Record, as_row
from aligner_data.reading.files.text_files import cut_text, decoded, text_chunks

_SECTION_BYTES = 1 << 15
_BETWEEN_RECORDS = re.compile(rb"\}[ \t\r\n]{0,64}[\r\n](?=\{)")
_OPENS_NO_ARRAY = re.compile(rb"[ \t\r\n\xef\xbb\xbf]*+[^\[]")
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_DIGITS_OF_A_64_BIT_NUMBER = b"0" * 19
_OTHER_FORMATS = (
    " The file is read as JSON, since its name tells no format. If it holds something else, set the source's `format`, "
    "as in {path: FILE, format: lines}: lines makes a row of each line, document a row of each file, "
    "and csv reads a table."
)


def read_json(given: FileInput) -> Iterator[Record]:
    """Each record with the line that it starts on. A broken line comes as a `BadRow`."""
    chunks = text_chunks(given)
    head = next(chunks, b"")
    chunks = chain([head], chunks)
    try:
        if given.encoding == "utf-8" and _OPENS_NO_ARRAY.match(head):
            yield from _read_sections(chunks, given)
        else:
            yield from _records(chunks, given, 1, may_be_array=True)
    except UnreadableJson as error:
        raise DataError(
            f"{given.file}:{error.line}: {error.problem} Fix the file: the records after this place cannot be found."
            + _OTHER_FORMATS * given.format_is_guessed
        ) from None


def cut_json(given: FileInput, piece_bytes: int) -> CutFile:
    """Cut a file of JSON records, unless it is one array."""
    return cut_text(given, piece_bytes, _BETWEEN_RECORDS, _OPENS_NO_ARRAY)


def _read_sections(chunks: Iterator[bytes], given: FileInput) -> Iterator[Record]:
    line = given.lines_before + 1
    fragments = split_at(_BETWEEN_RECORDS, chunks, _SECTION_BYTES)
    held: list[bytes] = []
    for fragment, ends_section in fragments:
        held.append(fragment)
        if ends_section:
            line += yield from _read_section(held, line, given)
        elif sum(map(len, held)) > MAX_RECORD_BYTES:
            yield from _records(chain(held, (fragment for fragment, _ in fragments)), given, line)
            return


def _read_section(held: list[bytes], first_line: int, given: FileInput) -> Generator[Record, None, int]:
    """Empty `held` into records, and return its number of lines."""
    section = b"".join(held)
    held.clear()
    # The same lines either way, but `readlines` is much faster.
    lines = section.splitlines(keepends=True) if b"\r" in section else io.BytesIO(section).readlines()
    number, new_record, parse = given.number, tuple.__new__, orjson.loads
    line = first_line
    if len(section) <= MAX_VALUES and _DIGITS_OF_A_64_BIT_NUMBER not in section.translate(_DIGITS_TO_ZEROS):
        for text in lines:
            try:
                value = parse(text)
            except orjson.JSONDecodeError:
                if text.strip(b" \t\r\n"):
                    break
            else:
                if type(value) is not dict:
                    break
                yield new_record(Record, (number, line, value, len(text), ()))
            line += 1
    if rest := lines[line - first_line :]:
        yield from _records([b"".join(rest)], given, line)
    return len(lines)


def _records(chunks: Iterable[bytes], given: FileInput, line: int, *, may_be_array: bool = False) -> Iterator[Record]:
    stream = decoded(chunks, given.encoding)
    for start, value, length in json_values(stream, most_values(given.rules_version), line, may_be_array):
        row = as_row(value)
        if given.format_is_guessed and isinstance(row, BadRow):
            row = BadRow(f"{row}{_OTHER_FORMATS}")
        yield Record(given.number, start, row, length)
