"""A source's kept rows, looked up by their index among the kept ones."""

import json
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from aligner_data.cache.arrays import Arrays, open_arrays
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.shards import (
    EXTRAS_START,
    EXTRAS_STOP,
    FILE,
    LINE,
    OFFSETS,
    ROW,
    TARGETS,
    dropped_of,
    entries_of,
)
from aligner_data.errors import DataError
from aligner_data.records.source import Source


class CachedRows:
    """Tokenized rows in a memory map. A row has one side, or two for a pair."""

    def __init__(self, path: Path, stored: Arrays, *, source: Source, fingerprint: dict[str, Any]) -> None:
        self.source, self.fingerprint = source, fingerprint
        self._attach(path, stored)

    def __len__(self) -> int:
        return len(self._entries)

    def __getstate__(self) -> Path:
        # A spawned worker maps the file itself, and has no use for the records.
        return self._path

    def __setstate__(self, path: Path) -> None:
        if (stored := open_arrays(path)) is None:
            raise DataError(f"The cache file {path} was removed while in use. Start again to rebuild it.")
        self._attach(path, stored)

    def _attach(self, path: Path, stored: Arrays) -> None:
        self._path, (self._arrays, self.facts) = path, stored
        self._entries = entries_of(self._arrays)
        self.tokens, self.mask = self._arrays["tokens"], self._arrays["mask"]
        self.entry_size: int = self._entries.shape[1]
        self.sides = self.entry_size - OFFSETS - 1
        self.kept_digest: str = self.facts["kept"]

    def entries(self, indices: np.ndarray) -> np.ndarray:
        """These rows' entries, which say where all of each one is."""
        return self._entries.take(indices, axis=0)

    def fetch(self, entry: list[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each side's ids and loss mask, as views of the map."""
        return [(self.tokens[start:stop], self.mask[start:stop]) for start, stop in pairwise(entry[OFFSETS:])]

    def extras(self, entry: list[int]) -> dict[str, Any]:
        """The columns that the schema did not use."""
        start, stop = entry[EXTRAS_START], entry[EXTRAS_STOP]
        return json.loads(str(self._arrays["extras"].data[start:stop], "ascii")) if stop > start else {}

    def hashes(self) -> np.ndarray:
        """Each row's content hash."""
        return self._arrays["hashes"]

    def lengths(self) -> np.ndarray:
        """A line for each row, a column for each side."""
        return np.diff(self._entries[:, OFFSETS:])

    def targets(self) -> np.ndarray:
        """Each row's targets after the shift."""
        return self._entries[:, TARGETS]

    def index_of(self, row_number: int) -> int | None:
        """The index of a row that is numbered among all records; None if it was dropped or does not exist."""
        return find_in(self._entries[:, ROW], row_number)

    def where(self, index: int) -> str:
        """The row's file and line, for a message."""
        return self.source.where(self._entries.item(index, FILE), self._entries.item(index, LINE))

    def why_dropped(self, row_number: int) -> tuple[str, str] | None:
        """The reason and the location, if that row was dropped."""
        dropped = dropped_of(self._arrays)
        if (found := find_in(dropped["row"], row_number)) is None:
            return None
        _, file, line, reason = dropped.item(found)
        return reason.decode(), self.source.where(file, line)

    def report(self) -> dict[str, Any]:
        """What became of every record."""
        locations = {
            reason: [self.source.where(file, line) + (detail and f": {detail}") for file, line, detail in places]
            for reason, places in self.facts["locations"].items()
        }
        counts = {"rows": self.facts["rows"], "kept": len(self), "cut": self.facts["cut"]}
        return {
            **counts,
            "dropped": {**self.facts["dropped"]},
            "notes": {**self.facts["notes"]},
            "locations": locations,
        }


class OpaqueRows:
    """A user's torch Dataset. Nothing is known of a row but its number, which stands in for its content."""

    entry_size = 1

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.fingerprint = {"content": "dataset"}
        self.kept_digest = digest(len(dataset))

    def __len__(self) -> int:
        return len(self.dataset)

    def hashes(self) -> np.ndarray:
        return np.arange(len(self), dtype=np.uint64)

    def entries(self, indices: np.ndarray) -> np.ndarray:
        return indices[:, None]

    def index_of(self, row_number: int) -> int | None:
        return row_number if 0 <= row_number < len(self) else None

    def fetch(self, entry: list[int]) -> Any:
        return self.dataset[entry[ROW]]

    def extras(self, entry: list[int]) -> dict[str, Any]:
        return {}

    def report(self) -> dict[str, Any]:
        return {"rows": len(self), "kept": len(self), "cut": 0, "dropped": {}, "notes": {}, "locations": {}}


Rows = CachedRows | OpaqueRows


def find_in(ascending: np.ndarray | range, value: int) -> int | None:
    """The place of `value`, if it is there."""
    place = bisect_left(ascending, value)  # numpy's search would first copy a column of the table
    return place if place < len(ascending) and ascending[place] == value else None
