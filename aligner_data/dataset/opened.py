"""What the rest of the library asks of an opened source, whether it is tokenized rows or a user's torch Dataset."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aligner_data.cache.fingerprints import digest
from aligner_data.cache.remember import Arrays
from aligner_data.cache.source import CachedSource, Described

# Ascending numbers of some of a source's kept rows or samples. A range stands for all of them, or for none.
Indices = np.ndarray | range
# `Corpus.remember`: from a key and a way to compute some arrays, to those arrays.
Remember = Callable[[object, Callable[[], Arrays]], Arrays]


class TorchSource:
    """A user's torch Dataset, as a `CachedSource`. An item is one sample, and its number stands in for its content."""

    warnings = ()

    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self.dataset, self.kept_rows = name, dataset, len(dataset)
        self.fingerprint = {"content": "dataset"}
        self.key = self.kept_digest = digest(len(dataset))

    def __len__(self) -> int:
        return self.kept_rows

    def describe(self, indices: np.ndarray) -> Described:
        zeros = np.zeros(len(indices), np.int64)
        return Described(indices, zeros, np.empty((len(indices), 0), np.int64), zeros)

    def row_starts(self) -> np.ndarray:
        return np.arange(len(self) + 1)

    def row_hashes(self, kind: str) -> np.ndarray:
        return np.arange(len(self), dtype=np.uint64)

    def samples_of(self, row_number: int) -> range:
        return range(len(self))[row_number : row_number + 1]

    def location(self, index: int) -> tuple[None, int]:
        return None, index + 1

    def where(self, index: int) -> str:
        return f"{self.name}, item {index}"

    def why_dropped(self, row_number: int) -> None:
        return None

    def report(self) -> dict[str, Any]:
        counts = {"rows": len(self), "kept": len(self), "cut": 0, "samples": len(self)}
        empty = ("dropped", "dropped_parts", "notes", "locations", "files_left_out")
        return {**counts, "tokens": None, "loss_tokens": None, **{key: {} for key in empty}, "unused_columns": []}


OpenedSource = CachedSource | TorchSource


def samples_of_rows(source: OpenedSource, rows: np.ndarray) -> np.ndarray:
    """The indices of all the samples of these kept rows."""
    if len(source) == source.kept_rows:
        return rows
    is_chosen = np.zeros(source.kept_rows, bool)
    is_chosen[rows] = True
    return np.flatnonzero(is_chosen.repeat(np.diff(source.row_starts())))


def first_sample(source: OpenedSource, row: int) -> int:
    """The index of a kept row's first sample."""
    return int(row if len(source) == source.kept_rows else source.row_starts()[row])


def described_in_blocks(source: OpenedSource, samples: Indices) -> Iterator[Described]:
    """`describe` for more samples than should be in memory at once."""
    block = 2**16
    for start in range(0, len(samples), block):
        indices = samples[start : start + block]
        yield source.describe(np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices)


def totals(source: OpenedSource, samples: Indices) -> dict[str, int]:
    """The `samples`, `tokens` and `loss_tokens` of these samples."""
    found = {"samples": len(samples), "tokens": 0, "loss_tokens": 0}
    for described in described_in_blocks(source, samples):
        found["tokens"] += int(described.lengths.sum())
        found["loss_tokens"] += int(described.loss_tokens.sum())
    return found


def is_among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """For each hash, whether the sorted array has it. `np.isin` would sort both, in several times the memory."""
    if not len(ascending):
        return np.zeros(len(values), bool)
    return ascending.take(ascending.searchsorted(values), mode="clip") == values
