"""All that a format's reader is given."""

from collections.abc import Collection, Generator
from dataclasses import dataclass

from blake3 import blake3

from aligner_data.reading.files.data_file import DataFile
from aligner_data.reading.files.pieces import Piece, short_digest


@dataclass(frozen=True, kw_only=True)
class FileInput:
    """A file, or one piece of it, with the source's options for reading it."""

    file: DataFile
    number: int  # the file's place in its source, for `Record.file`
    encoding: str  # Python's own name for it
    known_columns: Collection[str]  # in lower case; they tell a table's header from a title
    format_is_guessed: bool  # neither the source nor the file's name says what the file holds
    rules_version: int
    index_file: DataFile | None = None  # the .idx of a Megatron .bin
    piece: Piece | None = None

    @property
    def lines_before(self) -> int:
        """The lines or records of the file that come before those to be read."""
        return self.piece.lines_before if self.piece else 0

    @property
    def is_at_start(self) -> bool:
        """Whether reading begins where the file does."""
        return self.piece is None or self.piece.start == 0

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
