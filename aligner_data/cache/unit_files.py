"""Where the units of a source's pieces lie, and which of them are there."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from aligner_data.cache.array_file import ArrayFile, Arrays, read_array_file, write_array_file
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.lock import PATIENCE_SECONDS, claiming
from aligner_data.cache.unit import chained_units, unit_path
from aligner_data.encoding.lengths import LengthRules


class StoredUnit(NamedTuple):
    """A unit as it was found. `first_row` is None if it holds its whole piece."""

    key: str
    first_row: int | None
    path: Path
    contents: ArrayFile


class UnitFiles:
    """Each piece has two keys. A unit in which the length rules changed nothing lies under the one that leaves them
    out, and so serves every limit that its rows fit. Any other lies under the key that covers those rules too.

    Attributes:
        keys: The two keys of each piece, in that order.
        damaged: The units that were found damaged, and removed.
    """

    def __init__(self, cache_dir: Path, keys: Sequence[str], lengths: LengthRules) -> None:
        self._cache_dir, self._lengths = cache_dir, lengths
        self.keys = [(key, digest(key, lengths.key)) for key in keys]
        self._path = functools.cache(functools.partial(unit_path, cache_dir))  # Making a path takes as long as a look.
        self._fits: dict[tuple[int, int | None], bool] = {}
        self.damaged: set[Path] = set()

    def claim_path(self, piece: int, row: int) -> Path:
        """What to claim before making the unit that starts at this row."""
        return self._path(self.keys[piece][1], row)

    def exists(self, piece: int, first_row: int | None = None) -> bool:
        """Whether a file is there for this unit."""
        return self._place(piece, first_row)[1].exists()

    def is_begun(self, piece: int) -> bool:
        """Whether the piece's first unit is there."""
        return self.exists(piece) or self.exists(piece, 0)

    def write(self, piece: int, first_row: int | None, unit: Arrays) -> None:
        """Publish a unit under the key that suits it."""
        general, own = (self._path(key, first_row) for key in self.keys[piece])
        if self._lengths.leaves_alone(*unit.metadata["longest"]):
            write_array_file(general, *unit)
        # A transform that draws random numbers may have put longer rows under the first key.
        if not self.exists(piece, first_row):
            write_array_file(own, *unit)

    def of_piece(self, piece: int, *, row: int = 0) -> Iterator[StoredUnit]:
        """A piece's units from the one at `row` on, as far as they are there. A damaged one is removed."""
        if not row and (whole := self._open(piece, None)):
            yield whole
            return
        while unit := self._open(piece, row):
            yield unit
            if unit.contents.metadata["is_last"]:
                return
            row += unit.contents.metadata["counts"]["totals"]["rows"]

    def first_missing(self, piece: int, row: int = 0) -> int | None:
        """The first row from `row` on that no unit holds, or None. A whole piece's unit is taken on trust."""
        if not row and self.exists(piece):
            return None
        for unit in self.of_piece(piece, row=row):
            if unit.contents.metadata["is_last"]:
                return None
            row += unit.contents.metadata["counts"]["totals"]["rows"]
        return row

    def present(self, *, verify: bool) -> set[Path]:
        """The units that are there. With `verify`, every byte is checked, and damaged units are removed."""
        found: list[tuple[int, int | None]] = []
        chains: dict[str, int] = {}
        for piece, keys in enumerate(self.keys):
            if self.exists(piece):
                found.append((piece, None))
            elif verify or self.exists(piece, 0) or self._path(keys[0], 0).exists():
                chains |= dict.fromkeys(keys, piece)
        if chains:  # Following a chain would stop at its first gap.
            found += [(chains[key], row) for key, row in chained_units(self._cache_dir) if key in chains]
        found = [each for each in found if (self._open(*each, verify=True) if verify else self.exists(*each))]
        return {self._place(*each)[1] for each in found}

    def remove(self, pieces: Iterable[int]) -> None:
        """Remove all that is stored for these pieces."""
        keys = {key for piece in pieces for key in self.keys[piece]}
        chained = [(key, row) for key, row in chained_units(self._cache_dir) if key in keys] if keys else []
        for key, row in [*chained, *((key, None) for key in keys)]:
            self._path(key, row).unlink(missing_ok=True)

    def _place(self, piece: int, first_row: int | None) -> tuple[str, Path]:
        """The key and the path under which to look for a unit."""
        general, own = self.keys[piece]
        path = self._path(general, first_row)
        if (piece, first_row) not in self._fits and path.exists():
            if (stored := read_array_file(path)) is None:
                return general, path  # for `_open` to remove
            self._fits[piece, first_row] = self._lengths.leaves_alone(*stored.metadata["longest"])
        if self._fits.get((piece, first_row)) and path.exists():
            return general, path
        return own, self._path(own, first_row)

    def _open(self, piece: int, first_row: int | None, *, verify: bool = False) -> StoredUnit | None:
        key, path = self._place(piece, first_row)
        contents = read_array_file(path, verify=verify)
        if contents is None and path.exists():
            with claiming(self.claim_path(piece, first_row or 0), PATIENCE_SECONDS):  # Another may have repaired it.
                if (contents := read_array_file(path, verify=verify)) is None:
                    path.unlink(missing_ok=True)
                    self.damaged.add(path)
                    self._fits.pop((piece, first_row), None)
        return contents and StoredUnit(key, first_row, path, contents)
