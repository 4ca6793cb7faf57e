"""What a format's reader is given, and what it yields."""

from collections.abc import Collection, Generator, Mapping
from typing import Any, NamedTuple

from blake3 import blake3

from aligner_data.errors import BadRow, show
from aligner_data.reading.files.data_file import DataFile
from aligner_data.reading.files.pieces import Piece, short_digest


class FileInput(NamedTuple):
    """A file, or one piece of it, with the source's options for reading it."""

    file: DataFile
    number: int  # the file's place in its source, for `Record.file`
    encoding: str  # Python's own name for it
    known_columns: Collection[str]  # in lower case; they tell a table's header from a title
    format_is_guessed: bool  # neither the source nor the file's name says what the file holds
    rules_version: int
    piece: Piece | None
    index_file: DataFile | None = None  # the .idx of a Megatron .bin

    @property
    def lines_before(self) -> int:
        """The lines or records of the file that come before those to be read."""
        return self.piece.lines_before if self.piece else 0

    def chunks(self) -> Generator[bytes, None, None]:
        """Stream the bytes to be read."""
        if self.piece is None:
            yield from self.file.chunks()
            return
        found = blake3()
        for chunk in self.file.chunks(self.piece.start, self.piece.stop):
            found.update(chunk)
            yield chunk
        if short_digest(found) != self.piece.checksum:
            raise self.file.changed_error()


class Record(NamedTuple):
    """One row as it was read."""

    file: int  # an index into `RecordReader.files`; 0 for `records`
    line: int  # from 1: the line that the record starts on, or its number in a format that has no lines
    value: Any  # a dict, or a `BadRow` for a malformed row that could be stepped over
    size: int = 0  # about how many bytes it holds
    warnings: tuple[tuple[int, str], ...] = ()  # a line near it, and a fixed text on what may be misread there


def as_row(value: Any) -> dict[str, Any] | BadRow:
    """Give a value the form of `Record.value`."""
    if type(value) is dict or isinstance(value, BadRow):
        return value
    return dict(value) if isinstance(value, Mapping) else BadRow(f"the row is {show(value)}, but must be an object.")
