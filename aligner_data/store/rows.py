"""A source's kept rows, looked up by their index among the kept ones."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from aligner_data.errors import DataError
from aligner_data.records.source import Source
from aligner_data.store.arrays import Arrays, open_arrays
from aligner_data.store.fingerprints import digest


class CachedRows:
    """Tokenized rows in a memory map. A row has one side, or two for a pair."""

    def __init__(self, path: Path, stored: Arrays, *, source: Source, fingerprint: dict[str, Any]) -> None:
        self.path, self.source, self.fingerprint = path, source, fingerprint
        self.arrays, self.facts = stored
        self.sides = (len(self.arrays["offsets"]) - 1) // max(1, len(self))
        self.kept_digest: str = self.facts["kept"]

    def __len__(self) -> int:
        return len(self.arrays["row"])

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the file itself, and has no use for the records.
        return {"path": self.path, "sides": self.sides}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (stored := open_arrays(self.path)) is None:
            raise DataError(f"The cache file {self.path} was removed while in use. Start again to rebuild it.")
        self.arrays, self.facts = stored

    def hashes(self) -> np.ndarray:
        """Each row's content hash."""
        return self.arrays["hash"]

    def row_number(self, index: int) -> int:
        """The number among all the source's records."""
        return int(self.arrays["row"].item(index))

    def index_of(self, row_number: int) -> int | None:
        """The inverse of `row_number`; None for a row that was dropped or does not exist."""
        return _find(self.arrays["row"], row_number)

    def size(self, index: int) -> tuple[list[int], int]:
        """The length of each side, and the row's targets after the shift."""
        offset, first = self.arrays["offsets"].item, index * self.sides
        lengths = [offset(side + 1) - offset(side) for side in range(first, first + self.sides)]
        return lengths, self.arrays["targets"].item(index)

    def all_lengths(self) -> np.ndarray:
        """A line for each row, a column for each side."""
        return np.diff(self.arrays["offsets"]).reshape(len(self), self.sides)

    def fetch(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each side's ids and loss mask, as views of the map."""
        offset, first = self.arrays["offsets"].item, index * self.sides
        spans = [slice(offset(side), offset(side + 1)) for side in range(first, first + self.sides)]
        return [(self.arrays["tokens"][span], self.arrays["mask"][span]) for span in spans]

    def extras(self, index: int) -> dict[str, Any]:
        """The columns that the schema did not use."""
        offset = self.arrays["extras_offsets"].item
        start, stop = offset(index), offset(index + 1)
        return json.loads(str(self.arrays["extras"].data[start:stop], "ascii")) if stop > start else {}

    def place(self, index: int) -> tuple[int, int]:
        """The number of the row's file, and its line."""
        return self.arrays["file"].item(index), self.arrays["line"].item(index)

    def where(self, index: int) -> str:
        """The row's file and line, for a message."""
        return self.source.where(*self.place(index))

    def why_dropped(self, row_number: int) -> tuple[str, str] | None:
        """The reason and the location, if that row was dropped."""
        if (found := _find(self.arrays["dropped_row"], row_number)) is None:
            return None
        file, line, reason = (self.arrays[f"dropped_{name}"].item(found) for name in ("file", "line", "reason"))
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

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.fingerprint = {"content": "dataset"}
        self.kept_digest = digest(len(dataset))

    def __len__(self) -> int:
        return len(self.dataset)

    def hashes(self) -> np.ndarray:
        return np.arange(len(self), dtype=np.uint64)

    def row_number(self, index: int) -> int:
        return index

    def index_of(self, row_number: int) -> int | None:
        return row_number if 0 <= row_number < len(self) else None

    def fetch(self, index: int) -> Any:
        return self.dataset[index]

    def extras(self, index: int) -> dict[str, Any]:
        return {}

    def report(self) -> dict[str, Any]:
        return {"rows": len(self), "kept": len(self), "cut": 0, "dropped": {}, "notes": {}, "locations": {}}


Rows = CachedRows | OpaqueRows


def _find(ascending: np.ndarray, value: int) -> int | None:
    place = int(ascending.searchsorted(value))
    return place if place < len(ascending) and ascending[place] == value else None
