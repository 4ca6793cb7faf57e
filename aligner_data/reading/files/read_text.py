"""Plain text, as one row for each line or as one row for the whole file."""

import re
from collections.abc import Iterator

from aligner_data.errors import BadRow
from aligner_data.reading.files.limits import MAX_RECORD_BYTES, TOO_LARGE
from aligner_data.reading.files.pieces import CutFile
from aligner_data.reading.files.record import FileInput, Record
from aligner_data.reading.files.text_files import cut_text, decoded, text_chunks

_LINE_END = re.compile(rb"\n(?=.)", re.DOTALL)
_ANY_OPENING = re.compile(b"")


def read_lines(given: FileInput) -> Iterator[Record]:
    """Each line that is not blank as a `text` row, without its line end."""
    with decoded(text_chunks(given), given.encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES + 1), ""), given.lines_before + 1):
            # Files that were joined with `cat` have a byte-order mark at the start of a line.
            text = line.removesuffix("\n").lstrip("\ufeff")
            if len(line.removesuffix("\n")) > MAX_RECORD_BYTES:
                while line and not line.endswith("\n"):
                    line = stream.readline(MAX_RECORD_BYTES)
                yield Record(given.number, number, BadRow(TOO_LARGE))
            elif text.strip():
                yield Record(given.number, number, {"text": text}, len(text))


def cut_text_lines(given: FileInput, piece_bytes: int) -> CutFile:
    return cut_text(given, piece_bytes, _LINE_END, _ANY_OPENING)


def read_document(given: FileInput) -> Iterator[Record]:
    """The whole file as one `text` row, unless it is blank."""
    with decoded(text_chunks(given), given.encoding) as stream:
        text = stream.read(MAX_RECORD_BYTES + 1)
    if len(text) > MAX_RECORD_BYTES:
        yield Record(given.number, 1, BadRow(TOO_LARGE))
    elif (text := text.lstrip("\ufeff")).strip():
        yield Record(given.number, 1, {"text": text}, len(text))
