"""The layout of a unit: one file with the samples of a run of records, which knows nothing of its place in a source.

A column is all samples' numbers end to end, beside an array that says where each sample's begin. The columns of the
sequences share one such array. A document is a column of bytes, which hold JSON.
"""

import json
from collections.abc import Sequence
from hashlib import sha256
from itertools import pairwise
from typing import Any

import numpy as np

from aligner_data.batching.sequences import INPUT_IDS, LOSS_MASK
from aligner_data.cache.array_file import ArrayFile, Arrays
from aligner_data.cache.encode import EncodedRows
from aligner_data.reading.records.hashes import to_json
from aligner_data.tasks.sample import Sample

LAYOUT_VERSION = 8  # part of every name in the cache
# A sample's entry is a line of the table `entries`. From LENGTHS on it has the length of each sequence.
ROW, LINE, PART, LOSS_TOKENS, LENGTHS = range(5)


class Unit:
    """A unit's file, opened. Slices of a memoryview cost a third of those of an array, and a step takes many."""

    __slots__ = ("arrays", "columns", "entries", "entry_bytes", "metadata", "starts")

    def __init__(self, stored: ArrayFile) -> None:
        self.arrays, self.metadata = stored.arrays, stored.metadata
        self.entries = self.arrays["entries"]
        self.entry_bytes = self.entries.reshape(-1).view(np.uint8).data
        self.starts = self.arrays["starts"].view(np.uint8).data.cast("q")
        self.columns = {name: self.arrays[f"sequences/{name}"].data for name in self.metadata["layout"]["sequences"]}

    def cell(self, column: str, sample: int) -> memoryview | bytes:
        """One sample's part of a column of values or documents, which is empty if the unit has no such column."""
        if (starts := self.arrays.get(f"starts/{column}")) is None:
            return b""
        return self.arrays[column].data[starts.item(sample) : starts.item(sample + 1)]


def lay_out(rows: EncodedRows, *, is_last: bool, compared_documents: Sequence[str] | None) -> Arrays:
    """The contents of a unit's file."""
    samples, counts = rows.samples, rows.counts
    columns, lengths = _sequence_columns(samples)
    starts = _starts(lengths.sum(axis=1))
    origins = np.array(rows.origins, np.int64).reshape(-1, 3)
    entries = np.column_stack([origins, _loss_tokens(columns.get(LOSS_MASK), lengths), lengths])
    reasons = {reason: number for number, reason in enumerate(counts.dropped)}
    arrays = {
        "entries": entries,
        "starts": starts,
        "dropped": np.array([(row, line, reasons[why]) for row, line, why in rows.dropped], np.int64).reshape(-1, 3),
        "later_prompts": np.array(rows.later_prompts, np.uint64).reshape(-1, 2),
        **{f"hashes/{kind}": np.array(hashes, np.uint64) for kind, hashes in rows.hashes.items()},
        **{f"sequences/{name}": column for name, column in columns.items()},
    }
    values = list(samples[0].values) if samples else []
    for name in values:
        cells = [sample.values[name] for sample in samples]
        widths = np.fromiter(map(len, cells), np.int64)
        arrays[f"values/{name}"], arrays[f"starts/values/{name}"] = np.concatenate(cells), _starts(widths)
        firsts = np.sort(np.unique(widths, return_index=True)[1])
        counts.value_widths[name] = {str(widths[first]): [0, entries.item(first, LINE)] for first in firsts}
    documents = sorted({name for sample in samples for name in sample.documents})
    for name in documents:
        texts = [to_json(sample.documents[name]) if name in sample.documents else "" for sample in samples]
        arrays[f"documents/{name}"] = np.frombuffer("".join(texts).encode("ascii"), np.uint8)
        arrays[f"starts/documents/{name}"] = _starts(np.fromiter(map(len, texts), np.int64))
    if compared_documents is not None:
        arrays["hashes/samples"] = _sample_hashes(arrays, compared_documents)
    counts.totals.update(samples=len(samples), tokens=int(starts[-1]), loss_tokens=int(entries[:, LOSS_TOKENS].sum()))
    if "image_places" in documents:
        tokens = [count for each in samples for side in each.documents.get("image_places", ()) for _, count in side]
        counts.totals.update(images=len(tokens), image_tokens=sum(tokens))
    counts.longest = int(np.diff(starts).max(initial=0))
    layout = {
        "sequences": {name: column.dtype.str for name, column in columns.items()},
        "sequences_per_sample": lengths.shape[1],
        "values": {name: arrays[f"values/{name}"].dtype.str for name in values},
    }
    metadata = {"counts": counts.to_json(), "layout": layout, "documents": documents, "details": rows.details}
    longest = [max(rows.longest[0], int(lengths.max(initial=0))), rows.longest[1]]
    return Arrays(arrays, {**metadata, "longest": longest, "is_last": is_last})


def first_samples_of_rows(entries: np.ndarray) -> np.ndarray:
    """The place of each kept row's first sample in a unit's table of entries."""
    return np.flatnonzero(np.diff(entries[:, ROW], prepend=-1))


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(1, np.int64), sizes.ravel().cumsum()])


def _sequence_columns(samples: list[Sample]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each column end to end, and the lengths with a line for each sample."""
    if not samples:
        return {}, np.zeros((0, 0), np.int64)
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    lengths = np.array([len(sequence[INPUT_IDS]) for sequence in sequences], np.int64)
    columns = {name: np.concatenate([sequence[name] for sequence in sequences]) for name in sequences[0]}
    if any(len(column) != len(columns[INPUT_IDS]) for column in columns.values()):
        raise ValueError("Every column of a sequence must have one value for each token.")
    return columns, lengths.reshape(len(samples), len(samples[0].sequences))


def _loss_tokens(mask: np.ndarray | None, lengths: np.ndarray) -> np.ndarray:
    """Each sample's targets. Nothing predicts the first token of a sequence."""
    found = np.zeros(lengths.size, np.int64)
    if mask is not None and len(mask):
        has_loss, is_filled = mask.astype(bool, copy=False), lengths.ravel() > 0
        firsts = _starts(lengths)[:-1][is_filled]
        found[is_filled] = np.add.reduceat(has_loss, firsts, dtype=np.int32) - has_loss[firsts]
    return found.reshape(lengths.shape).sum(axis=1)


def _sample_hashes(arrays: dict[str, np.ndarray], documents: Sequence[str]) -> np.ndarray:
    """For each kept row, 64 bits of all that its samples hold."""
    entries = arrays["entries"]
    edges = np.append(first_samples_of_rows(entries), len(entries))

    def by_row(column: np.ndarray, starts: np.ndarray) -> list[Any]:
        view = column.data
        return [view[start:stop] for start, stop in pairwise(starts[edges].tolist())]

    lengths = entries[:, LENGTHS:]
    cells = [by_row(lengths.flatten(), np.arange(len(entries) + 1) * lengths.shape[1])]
    for name in sorted(arrays):
        kind, _, column = name.partition("/")
        if kind in ("sequences", "values"):
            cells.append(by_row(arrays[name], arrays.get(f"starts/{name}", arrays["starts"])))
        elif kind == "documents" and column in (*documents, "image_places"):
            view, starts = arrays[name].data, arrays[f"starts/{name}"].tolist()
            texts = [_with_sorted_keys(view[start:stop]) for start, stop in pairwise(starts)]
            cells.append([b"".join(texts[start:stop]) for start, stop in pairwise(edges.tolist())])
    digests = b"".join([sha256(b"".join(row)).digest() for row in zip(*cells, strict=True)])
    return np.frombuffer(digests, np.uint64)[::4]


def _with_sorted_keys(document: memoryview) -> bytes:
    return json.dumps(json.loads(bytes(document)), sort_keys=True).encode() if document else b""
