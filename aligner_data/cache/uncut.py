"""Presents each file of a source as one piece, for readers that cannot cut files."""

from collections.abc import Generator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from aligner_data.cache.fingerprints import digest, file_digest, stamp
from aligner_data.errors import DataError
from aligner_data.records.source import Source


class Piece(NamedTuple):
    digest: str
    size: int
    lines_before: int = 0


class CutFile(NamedTuple):
    digest: str
    pieces: list[Piece]

    def to_json(self) -> Any:
        return self

    @classmethod
    def from_json(cls, stored: Any) -> "CutFile":
        return cls(stored[0], [Piece(*each) for each in stored[1]])


class _Record(NamedTuple):
    file: int
    line: int
    value: Any
    size: int
    notes: tuple[str, ...] = ()


class _File:
    def __init__(self, path: Path) -> None:
        self.path, self.stamp, self.size = path, stamp(path), path.stat().st_size

    def check_unchanged(self) -> None:
        if stamp(self.path) != self.stamp:
            raise DataError(f"{self.path} changed while it was read. Run again once it is finished.")


class Uncut:
    def __init__(self, source: Source, cache_dir: Path) -> None:
        self._source, self._cache_dir = source, cache_dir
        self.files = [_File(path) for path in source.files]
        self.read, self.where, self.detected = source.read, source.where, source.detected

    def cut_key(self, file: int) -> str:
        return digest(str(self.files[file].path), self.files[file].stamp)

    def cut(self, file: int, piece_bytes: int) -> CutFile:
        listed = self.files[file]
        found = file_digest(listed.path, self._cache_dir)
        return CutFile(found, [Piece(digest(found, listed.path.suffixes[-2:]), listed.size)])

    def read_piece(self, file: int, piece: Piece | None) -> Generator[_Record, None, None]:
        return (_Record(*record[:3], len(str(record.value))) for record in self._source.read_file(file))

    def read_records(self, start: int, stop: int) -> Generator[_Record, None, None]:
        yield from islice(self.read_piece(0, None), start, stop)
