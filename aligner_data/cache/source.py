"""A source's samples as the cache holds them, looked up by their index."""

import json
import weakref
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aligner_data.batching.grouping import inverse, places_by_value
from aligner_data.cache.counts import Counts
from aligner_data.cache.index import FILE, LINES_BEFORE, OPENED_AT_START, Index, index_path, open_index
from aligner_data.cache.unit import LENGTHS, LINE, LOSS_TOKENS, PART, ROW, Unit, first_samples_of_rows
from aligner_data.errors import DataError

# From so many samples for each unit on, it is faster to go unit by unit than sample by sample.
_SAMPLES_WORTH_A_CALL = 16
# For all sources together. Linux allows a process 65,530 maps by default.
_MOST_OPEN_UNITS = 2**14

_opened: deque[tuple[weakref.ref["_OpenUnits"], int]] = deque()


class Described(NamedTuple):
    """What is known of some samples before a token is read. Each array has a line for each sample."""

    rows: np.ndarray
    parts: np.ndarray
    lengths: np.ndarray  # a column for each sequence
    loss_tokens: np.ndarray


class _OpenUnits(dict[int, Unit]):
    """A source's units by number. Each is mapped at its first use, and later ones cost no call in Python."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def __missing__(self, number: int) -> Unit:
        self[number] = unit = self.borrow(number)
        _opened.append((weakref.ref(self), number))
        while len(_opened) > _MOST_OPEN_UNITS:
            owner, oldest = _opened.popleft()
            if (units := owner()) is not None:
                units.pop(oldest, None)
        return unit

    def borrow(self, number: int) -> Unit:
        """A unit for one look, which is not kept open."""
        if (unit := self.get(number)) is not None:
            return unit
        if not 0 <= number < len(self._index):
            raise IndexError("The source has no such sample.")
        path = self._index.path_of(number)
        try:
            stored = self._index.read_unit(number)
        except OSError as error:
            raise DataError(f"The cache file {path} cannot be read: {error.strerror}. Check its folder.") from error
        if stored is None:
            with suppress(OSError):  # A start looks only at some units, but without the index it looks at all.
                self._index.path.unlink()
            raise DataError(f"The cache file {path} was removed or damaged while in use. Start again to rebuild it.")
        return Unit(stored)


@dataclass(eq=False)
class CachedSource:
    """The samples of one source, numbered from 0 in the order of their rows and parts.

    It keeps no file open, and a pickle holds only paths and names. Every `indices` is an int64 array of sample numbers.

    Attributes:
        places: For each file, its name (None for records in memory) and the text before a line's number.
        fingerprint: What a data state records of the source.
        reused_units: How many units were in the cache before this start.
        repaired_units: How many were found damaged, and made again.
        kept_rows: The number of rows that gave a sample.
        kept_digest: A digest of those rows' content, in order.
        key: Names exactly these samples, for remembering what is derived from them.
        overlong_rows: The rows that lost a sample as too long.
        value_widths: For each column of values, each width that occurs, with the place where it first does.
        warnings: What the user should hear at every start.
    """

    index: Index
    places: Sequence[tuple[str | None, str]]
    fingerprint: dict[str, Any]
    files_left_out: dict[str, str]
    reused_units: int = 0
    repaired_units: int = 0

    def __post_init__(self) -> None:
        metadata = self.index.metadata
        self.counts = counts = Counts(**metadata["counts"])
        self.kept_rows, self.overlong_rows = counts.totals["kept"], counts.totals.get("overlong", 0)
        self.longest, self.fitting_length, self.votes = counts.longest, counts.fitting_length, counts.votes
        self.kept_digest: str = metadata["kept"]
        self.key: str = metadata["key"]
        self.sequences_per_sample: int = metadata["layout"]["sequences_per_sample"]
        self.warnings = metadata["warnings"] + [
            f"{', '.join(self._where(*place) for place in places)}: {text}" for text, places in counts.warnings.items()
        ]
        self.value_widths = {
            name: {int(width): self._where(*place) for width, place in widths.items()}
            for name, widths in counts.value_widths.items()
        }
        self._sequence_types = {name: np.dtype(kind) for name, kind in metadata["layout"]["sequences"].items()}
        self.units, self._units = len(self.index), _OpenUnits(self.index)
        for number in range(min(self.units, OPENED_AT_START)):
            self._units[number]

    def __len__(self) -> int:
        return self.counts.totals["samples"]

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedSource, tuple(getattr(self, field.name) for field in fields(self))

    def reference(self) -> dict[str, Any]:
        """As JSON, what `from_reference` needs to open these samples again."""
        return {"index": self.index.path.stem, "key": self.key, "places": self.places, "fingerprint": self.fingerprint}

    @classmethod
    def from_reference(cls, cache_dir: Path, reference: dict[str, Any]) -> "CachedSource | None":
        """The samples that `reference` described, or None if the cache no longer has them."""
        index = open_index(index_path(cache_dir, reference["index"]))
        if index is None or index.metadata["key"] != reference["key"]:
            return None
        return cls(index, reference["places"], reference["fingerprint"], {})

    def unmap(self) -> None:
        """Let go of the units until they are needed again, so that one pass over all takes bounded memory."""
        self._units.clear()

    def describe(self, indices: np.ndarray) -> Described:
        """The row, part, lengths and loss tokens of each of these samples."""
        numbers, own = self._locate(indices)
        entries = self._entries(numbers, own)
        rows = entries[:, ROW] + self.index.first_rows[numbers]
        return Described(rows, entries[:, PART], entries[:, LENGTHS:], entries[:, LOSS_TOKENS])

    def sequences(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Each column as a new flat array, sample after sample and sequence after sequence, in its stored type."""
        numbers, own = self._locate(indices)
        spans = [
            (unit.columns, slice(unit.starts[sample], unit.starts[sample + 1]))
            for unit, sample in zip(map(self._units.__getitem__, numbers.tolist()), own.tolist(), strict=True)
        ]
        return {
            name: np.frombuffer(bytearray().join([columns[name][span] for columns, span in spans]), kind)
            for name, kind in self._sequence_types.items()
        }

    def values(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Each column of values with a line for each sample. Raises `ValueError` if a column has several widths."""
        found = {}
        for name, kind in self.index.metadata["layout"]["values"].items():
            (width,) = self.value_widths[name]
            cells = self._cells(indices, f"values/{name}")
            found[name] = np.frombuffer(bytearray().join(cells), kind).reshape(len(cells), width)
        return found

    def documents(self, indices: np.ndarray, name: str) -> list[Any]:
        """The JSON value of this name for each of these samples, or `{}` where one has none."""
        if name not in self.index.metadata["documents"]:
            return [{} for _ in range(len(indices))]
        cells = self._cells(indices, f"documents/{name}")
        return json.loads(b"[%b]" % b",".join([cell or b"{}" for cell in cells]))

    def row_starts(self) -> np.ndarray:
        """Each kept row's first sample, and then the number of samples."""
        if self.kept_rows == len(self):
            return np.arange(len(self) + 1)
        starts = [first_samples_of_rows(unit.entries) + self.index.first_samples[n] for n, unit in self._each_unit()]
        return np.concatenate([*starts, [len(self)]])

    def row_hashes(self, kind: str) -> np.ndarray:
        """A uint64 for each kept row: of its "content" or "prompt", or of a kind that `open_source` was asked for."""
        hashes, start = np.empty(self.kept_rows, np.uint64), 0
        for _, unit in self._each_unit():
            own = unit.arrays[f"hashes/{kind}"]
            hashes[start : start + len(own)] = own
            start += len(own)
        return hashes

    def later_prompts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each part with another prompt than its row's first: the row's place among the kept, and the hash."""
        places, hashes, start = [], [], 0
        for _, unit in self._each_unit():
            places.append(unit.arrays["later_prompts"][:, 0].astype(np.int64) + start)
            hashes.append(unit.arrays["later_prompts"][:, 1].copy())
            start += len(unit.arrays["hashes/prompt"])
        return np.concatenate(places), np.concatenate(hashes)

    def samples_of(self, row_number: int) -> range:
        """The samples of a row that is numbered among all records. There are none if it was dropped or is not there."""
        if (found := self._unit_of_row(row_number)) is None:
            return range(0)
        number, row = found
        # numpy's search would first copy the column.
        rows, first = self._units[number].entries[:, ROW], self.index.first_samples.item(number)
        return range(first + bisect_left(rows, row), first + bisect_right(rows, row))

    def why_dropped(self, row_number: int) -> tuple[str, str] | None:
        """The reason and the place, if that row was dropped."""
        if (found := self._unit_of_row(row_number)) is None:
            return None
        number, row = found
        unit = self._units[number]
        dropped = unit.arrays["dropped"]
        for _, line, reason in dropped[dropped[:, 0] == row].tolist():
            return list(unit.metadata["counts"]["dropped"])[reason], self._where(*self._file_and_line(number, line))
        return None

    def location(self, index: int) -> tuple[str | None, int]:
        """A sample's file (None for records in memory), and its line or its record's number."""
        file, line = self._place_of(index)
        return self.places[file][0], line

    def where(self, index: int) -> str:
        """A sample's place, for a message."""
        return self._where(*self._place_of(index))

    def report(self) -> dict[str, Any]:
        """What became of every record."""
        counts = self.counts
        locations = {
            reason: [self._where(file, line) + (detail and f": {detail}") for file, line, detail in places]
            for reason, places in counts.locations.items()
        }
        return {
            **{name: counts.totals.get(name, 0) for name in ("rows", "kept", "cut")},
            "dropped": {**counts.dropped},
            "notes": {**counts.notes},
            "locations": locations,
            **{name: counts.totals[name] for name in ("samples", "tokens", "loss_tokens")},
            **{name: counts.totals[name] for name in ("images", "image_tokens") if name in counts.totals},
            "dropped_parts": {**counts.dropped_parts},
            "unused_columns": [*counts.unused_columns],
            "files_left_out": {**self.files_left_out},
        }

    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's unit, and its place in that unit."""
        numbers = self.index.first_samples.searchsorted(indices, "right")
        numbers -= 1
        return numbers, indices - self.index.first_samples[numbers]

    def _entries(self, numbers: np.ndarray, own: np.ndarray) -> np.ndarray:
        if len(own) < _SAMPLES_WORTH_A_CALL * self.units:
            width, units = LENGTHS + self.sequences_per_sample, self._units
            size = 8 * width
            places = zip(numbers.tolist(), (own * size).tolist(), strict=True)
            joined = bytearray().join([units[number].entry_bytes[start : start + size] for number, start in places])
            return np.frombuffer(joined, np.int64).reshape(-1, width)
        if self.units == 1:
            return self._units[0].entries.take(own, axis=0)
        groups = list(places_by_value(numbers))
        found = [self._units[number].entries.take(own.take(places), axis=0) for number, places in groups]
        return np.concatenate(found).take(inverse(np.concatenate([places for _, places in groups])), axis=0)

    def _cells(self, indices: np.ndarray, column: str) -> list[memoryview | bytes]:
        numbers, own = self._locate(indices)
        places = zip(numbers.tolist(), own.tolist(), strict=True)
        return [self._units[number].cell(column, sample) for number, sample in places]

    def _each_unit(self) -> Iterator[tuple[int, Unit]]:
        return ((number, self._units.borrow(number)) for number in range(self.units))

    def _unit_of_row(self, row_number: int) -> tuple[int, int] | None:
        first_rows = self.index.first_rows
        if not 0 <= row_number < first_rows.item(-1):
            return None
        number = int(first_rows.searchsorted(row_number, "right")) - 1
        return number, row_number - first_rows.item(number)

    def _place_of(self, index: int) -> tuple[int, int]:
        numbers, own = self._locate(np.array([index]))
        return self._file_and_line(numbers.item(), self._units[numbers.item()].entries.item(own.item(), LINE))

    def _file_and_line(self, unit: int, line: int) -> tuple[int, int]:
        return self.index.units.item(unit, FILE), self.index.units.item(unit, LINES_BEFORE) + line

    def _where(self, file: int, line: int) -> str:
        return f"{self.places[file][1]}{line}"
