"""Where the units of a source's pieces lie, and which of them are there."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from aligner_data.cache.array_file import ArrayFile, Arrays, read_array_file, write_array_file
from aligner_data.cache.fingerprints import digest
from aligner_data.encoding.lengths import LengthRules


class StoredUnit(NamedTuple):
    """A unit as it was found. Its `first_row` counts from the start of its piece."""

    key: str
    first_row: int
    path: Path
    contents: ArrayFile


def unit_path(cache_dir: Path, key: str, first_row: int) -> Path:
    """The file of the unit that starts at this row of the piece with this key."""
    return cache_dir / f"units/{key}-{first_row}.unit"


class UnitFiles:
    """A piece is a chain of units, usually of one. A damaged unit counts as missing, and writing replaces it.

    Each piece has two keys. A unit in which the length rules changed nothing lies under the one that leaves them
    out, and so serves every limit that its rows fit. Any other lies under the key that covers those rules too.

    Attributes:
        keys: The two keys of each piece, in that order.
        damaged: The units that were found damaged. With `verify`, every byte of each is checked.
    """

    def __init__(self, cache_dir: Path, keys: Sequence[str], lengths: LengthRules, *, verify: bool) -> None:
        self._cache_dir, self._lengths, self._verify = cache_dir, lengths, verify
        self.keys = [(key, digest(key, lengths.key)) for key in keys]
        self.damaged: set[Path] = set()
        self._next_rows: dict[tuple[int, int], int | None] = {}  # after each unit that was found

    def claim_path(self, piece: int, row: int) -> Path:
        """What to claim before making the unit that starts at this row."""
        return unit_path(self._cache_dir, self.keys[piece][1], row)

    def exists(self, piece: int, row: int) -> bool:
        """Whether the unit that starts at this row is there."""
        return (piece, row) in self._next_rows or self._open(piece, row) is not None

    def first_missing(self, piece: int, row: int | None = 0) -> int | None:
        """The first row from `row` on that no unit holds, or None."""
        while row is not None and self.exists(piece, row):
            row = self._next_rows[piece, row]
        return row

    def of_piece(self, piece: int) -> Iterator[StoredUnit]:
        """A piece's units in order, as far as they are there."""
        row: int | None = 0
        while row is not None and (unit := self._open(piece, row)):
            yield unit
            row = self._next_rows[piece, row]

    def present(self) -> set[Path]:
        """The units that are there, also those behind a gap in their chain."""
        pieces = {key: piece for piece, keys in enumerate(self.keys) for key in keys}
        if not any(unit_path(self._cache_dir, key, 0).exists() for key in pieces):
            return set()  # A new source need not list the whole cache.
        return {unit.path for key, row in self._listed() if key in pieces and (unit := self._open(pieces[key], row))}

    def write(self, piece: int, row: int, unit: Arrays) -> None:
        """Publish a unit under the key that suits it."""
        general, own = (unit_path(self._cache_dir, key, row) for key in self.keys[piece])
        if self._lengths.leaves_alone(*unit.metadata["longest"]):
            write_array_file(general, *unit)
        # A transform that draws random numbers may have put longer rows under the first key.
        if not self.exists(piece, row):
            write_array_file(own, *unit)

    def remove(self, pieces: Iterable[int]) -> None:
        """Remove all that is stored for these pieces."""
        keys = {key for piece in pieces for key in self.keys[piece]}
        for key, row in self._listed() if keys else ():
            if key in keys:
                unit_path(self._cache_dir, key, row).unlink(missing_ok=True)

    def _listed(self) -> list[tuple[str, int]]:
        names = (path.stem.partition("-") for path in (self._cache_dir / "units").glob("*.unit"))
        return [(key, int(row)) for key, _, row in names if row.isdecimal()]

    def _open(self, piece: int, row: int) -> StoredUnit | None:
        was_found = (piece, row) in self._next_rows
        for key, is_own in zip(self.keys[piece], (False, True), strict=True):
            if not (path := unit_path(self._cache_dir, key, row)).exists():
                continue
            if (stored := read_array_file(path, verify=self._verify and not was_found)) is None:
                self.damaged.add(path)
            elif is_own or self._lengths.leaves_alone(*stored.metadata["longest"]):
                end = row + stored.metadata["counts"]["totals"]["rows"]
                self._next_rows[piece, row] = None if stored.metadata["is_last"] else end
                return StoredUnit(key, row, path, stored)
        self._next_rows.pop((piece, row), None)
        return None
