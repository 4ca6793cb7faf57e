"""A source's index: a line for each of its units, and the totals. It holds nothing for a single row."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aligner_data.cache.array_file import ArrayFile, Arrays, mark_as_used, read_array_file
from aligner_data.cache.counts import Counts
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.pieces import SourcePiece
from aligner_data.cache.unit_files import UnitFiles, unit_path
from aligner_data.errors import DataError
from aligner_data.reading.files.pieces import short_digest

# The columns of the table `units`.
FILE, LINES_BEFORE, FIRST_ROW_IN_PIECE, CHECKSUM, SIZE, MODIFIED = range(6)
# A start looks at no more units than this, so that its time does not grow with the source.
_CHECKED_AT_START = 256
# The first units are mapped at once, so that a small source outlives the removal of its cache folder.
OPENED_AT_START = 8


class Index:
    """An index file, opened. Its pickle holds only its name."""

    def __init__(self, path: Path, stored: ArrayFile) -> None:
        self.path, self.metadata = path, stored.metadata
        self._keys, self.units = stored.arrays["keys"], stored.arrays["units"]
        # Each unit's first sample and row in the source, and then their numbers. Dropped rows count too.
        self.first_samples, self.first_rows = stored.arrays["first_samples"], stored.arrays["first_rows"]

    def __len__(self) -> int:
        return len(self.units)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.path, self.metadata["key"])

    def path_of(self, unit: int) -> Path:
        """The file of the unit with this number."""
        first_row = self.units.item(unit, FIRST_ROW_IN_PIECE)
        return unit_path(self.path.parents[1], self._keys[unit].tobytes().hex(), first_row)

    def read_unit(self, unit: int, *, verify: bool = False) -> ArrayFile | None:
        """A unit's contents, or None if they are gone, damaged, or not those that this index was made from."""
        stored = read_array_file(self.path_of(unit), verify=verify)
        return stored if stored and stored.checksum == self.units.item(unit, CHECKSUM) else None

    def has_its_units(self, *, verify: bool) -> bool:
        """Whether the units are as they were, by a look at some of them, or with `verify` at every byte of all."""
        if verify:
            return all(self.read_unit(unit, verify=True) for unit in range(len(self)))
        if not all(map(self.read_unit, range(min(len(self), OPENED_AT_START)))):
            return False
        for unit in range(OPENED_AT_START, len(self), -(-len(self) // _CHECKED_AT_START)):
            try:
                status = self.path_of(unit).stat()
            except FileNotFoundError:
                return False
            is_untouched = [status.st_size, status.st_mtime_ns] == self.units[unit, SIZE:].tolist()
            if not (is_untouched or self.read_unit(unit)):
                return False
        return True


def index_path(cache_dir: Path, key: str) -> Path:
    """The file of the index that is named `key`."""
    return cache_dir / "sources" / f"{key}.index"


def open_index(path: Path, *, verify: bool = False) -> Index | None:
    """The index at `path`, or None if it or one of its units is missing or damaged. `verify` checks every byte."""
    stored = read_array_file(path, verify=verify, hold=True)
    index = stored and Index(path, stored)
    mark_as_used(path)
    return index if index and index.has_its_units(verify=verify) else None


def key_table(keys: Sequence[str]) -> np.ndarray:
    """Keys as an array, with a line of bytes for each."""
    return np.frombuffer(bytes.fromhex("".join(keys)), np.uint8).reshape(len(keys), -1)


def make_index(pieces: Sequence[SourcePiece], files: UnitFiles, **more_metadata: Any) -> Arrays | None:
    """The contents of an index file, from the metadata and the rows' hashes of each unit. None if one is missing."""
    counts, kept, details, whole_pieces = Counts(), hashlib.sha256(), 0, 0
    keys, units, first_samples, first_rows = [], [], [0], [0]
    layouts: list[dict[str, Any]] = []
    documents: set[str] = set()
    for number, piece in enumerate(pieces):
        for key, first_row, path, (arrays, metadata, checksum) in files.of_piece(number):
            status = path.stat()
            keys.append(key)
            units.append((piece.file, piece.lines_before, first_row, checksum, status.st_size, status.st_mtime_ns))
            kept.update(arrays["hashes/content"].astype("<u8").data)
            # The sum of each row's hash times (row + 1), with the rows numbered through the whole source.
            details += first_rows[-1] * metadata["details"][0] + metadata["details"][1]
            counts.add(Counts(**metadata["counts"]), piece.file, piece.lines_before)
            first_samples.append(counts.totals["samples"])
            first_rows.append(counts.totals["rows"])
            whole_pieces += metadata["is_last"]
            documents.update(metadata["documents"])
            if len(arrays["entries"]) and metadata["layout"] not in layouts:
                layouts.append(metadata["layout"])
    if whole_pieces < len(pieces):
        return None
    if len(layouts) > 1:
        raise ValueError(f"All samples of a task must have the same columns of the same types, and not {layouts}.")
    table = np.array(units, np.int64)
    arrays = {
        "keys": key_table(keys),
        "units": table,
        "first_samples": np.array(first_samples, np.int64),
        "first_rows": np.array(first_rows, np.int64),
    }
    totals = {
        "counts": counts.to_json(),
        "layout": layouts[0] if layouts else metadata["layout"],
        "documents": sorted(documents),
        "kept": short_digest(kept),
        "details": details,
        "key": digest(keys, table[:, FIRST_ROW_IN_PIECE : CHECKSUM + 1]),
        "size": int(table[:, SIZE].sum()),
    }
    return Arrays(arrays, {**totals, **more_metadata})


def _unpickled(path: Path, key: str) -> Index:
    if (stored := read_array_file(path, hold=True)) is None or stored.metadata["key"] != key:
        raise DataError(
            f"The cache file {path} was removed while in use, or this machine does not see it. Start again to "
            "rebuild it, with data.cache_dir set to a folder that all processes share."
        )
    return Index(path, stored)
