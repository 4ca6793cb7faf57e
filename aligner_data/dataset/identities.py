"""What a sample is known by when its source changes. The identities are a stored format.

A row's identity is its content hash, moved on for each earlier row with that hash. A sample's is its row's, moved on by
its part. The cache keeps each list of them under the digest that a state records, so that a resume can compare.
"""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from aligner_data.cache.array_file import write_array_file
from aligner_data.cache.fingerprints import digest, digest_of_hashes
from aligner_data.cache.remember import Arrays, recall
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.filters import TrainingRows
from aligner_data.dataset.opened import Indices, described_in_blocks

_PER_REPEAT, _PER_PART = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)


class Identities:
    """Those of the samples that one source trains on, in their order. Nothing is read before it is asked for."""

    def __init__(self, corpus: Corpus, name: str, trained: TrainingRows) -> None:
        self._corpus, self._source, self._trained = corpus, corpus.sources[name], trained
        self._is_whole_dataset = name not in corpus.tokenized and isinstance(trained.rows, range)
        self._has_parts = len(self._source) != self._source.kept_rows or bool(self._source.report()["dropped_parts"])
        self.unit = "sample" if self._has_parts else "row"  # for messages

    @cached_property
    def kept(self) -> str:
        """The digest that a state records. From rules version 2 on, it also tells which parts each row has."""
        if not self._has_parts or self._corpus.config.rules_version == 1:
            return self._trained.digest

        def compute() -> Arrays:
            is_split = bool(self._parts.any())
            return Arrays({}, {"kept": digest_of_hashes([self._computed()]) if is_split else self._trained.digest})

        return str(self._corpus.remember(["kept", self._source.key, self._trained.digest], compute).metadata["kept"])

    @cached_property
    def samples(self) -> np.ndarray:
        """Each sample's identity."""
        stored = self._stored(self.kept, len(self._trained.samples))
        return self._computed() if stored is None else stored

    @property
    def rows(self) -> np.ndarray:
        """The identity of each sample's row."""
        return self.samples - self._parts * _PER_PART if self._has_parts else self.samples

    def store(self) -> None:
        """Leave the list in the cache for a later change. A cache that cannot be written is only asked then."""
        path = self._path(self.kept, len(self._trained.samples))
        if not (self._is_whole_dataset or path.exists()) and os.access(self._corpus.cache_dir, os.W_OK):
            with suppress(OSError):
                write_array_file(path, {"identities": self._computed()}, {})

    def is_numbered_like(self, kept: str, size: int) -> bool:
        """Whether this is a whole torch Dataset, and an earlier version was one too."""
        return self._is_whole_dataset and kept == digest(size)

    def earlier(self, kept: str, size: int) -> np.ndarray | None:
        """The list of an earlier version of the source, from the cache or because today's begins with it."""
        if kept == digest(size):  # a whole torch Dataset
            return np.arange(size, dtype=np.uint64)
        if (stored := self._stored(kept, size)) is not None or size > len(self.samples):
            return stored
        rows = np.searchsorted(self._samples_of_rows().cumsum(), size) + 1
        beginnings = self._row_hashes()[:rows], self.samples[:size]
        is_row_end = self._samples_of_rows()[:rows].sum() == size
        return self.samples[:size] if is_row_end and kept in (digest_of_hashes([each]) for each in beginnings) else None

    def find(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of these samples of the source, the places of those that are trained on, and their rows' identities."""
        places, trained = samples, self._trained.samples
        if not isinstance(trained, range):
            places = trained.searchsorted(samples)
            is_trained = trained.take(places, mode="clip") == samples
            places, samples = places[is_trained], samples[is_trained]
        if self._is_whole_dataset or not len(places):
            return places, places.astype(np.uint64)
        return places, self.samples[places] - self._source.describe(samples).parts.astype(np.uint64) * _PER_PART

    def _path(self, kept: str, size: int) -> Path:
        return self._corpus.cache_dir / "row-hashes" / f"{digest(kept, size)}.arrays"

    def _stored(self, kept: str, size: int) -> np.ndarray | None:
        stored = recall(self._path(kept, size), verify=True)
        return stored.arrays["identities"] if stored else None

    def _computed(self) -> np.ndarray:
        rows = _told_apart(self._row_hashes())
        return rows.repeat(self._samples_of_rows()) + self._parts * _PER_PART if self._has_parts else rows

    def _row_hashes(self) -> np.ndarray:
        return _chosen(self._source.row_hashes("content"), self._trained.rows)

    def _samples_of_rows(self) -> np.ndarray:
        return _chosen(np.diff(self._source.row_starts()), self._trained.rows)

    @property
    def _parts(self) -> np.ndarray:
        blocks = described_in_blocks(self._source, self._trained.samples)
        return np.concatenate([block.parts.astype(np.uint64) for block in blocks])


def _chosen(values: np.ndarray, indices: Indices) -> np.ndarray:
    return values if isinstance(indices, range) else values[indices]


def _told_apart(hashes: np.ndarray) -> np.ndarray:
    """Move each hash on by the number of equal ones before it, in place."""
    ascending = np.sort(hashes)
    if len(repeated := ascending[1:][ascending[1:] == ascending[:-1]]):
        (places,) = (repeated.take(repeated.searchsorted(hashes), mode="clip") == hashes).nonzero()
        places = places[hashes[places].argsort(kind="stable")]
        earlier = np.arange(len(places)) - hashes[places].searchsorted(hashes[places])
        hashes[places] += earlier.astype(np.uint64) * _PER_REPEAT
    return hashes
