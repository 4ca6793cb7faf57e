"""Some samples of some sources, counted one after another: what a training mix or a validation set draws from."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np

from aligner_data.batching.batch import SampleId
from aligner_data.batching.grouping import inverse, places_by_value
from aligner_data.cache.remember import Arrays
from aligner_data.dataset.opened import Indices, OpenedSource, Remember

_KEPT_INDEXES = 64


class Samples(NamedTuple):
    """What is known of some samples before a token is read. Each array has a line for each sample."""

    sources: np.ndarray  # the source's number among all that are open
    indices: np.ndarray  # among its source's samples
    rows: np.ndarray
    parts: np.ndarray
    lengths: np.ndarray  # a column for each sequence, so none for a user's Dataset
    loss_tokens: np.ndarray

    def between(self, start: int, stop: int) -> "Samples":
        """The samples from place `start` up to `stop`."""
        return Samples._make([array[start:stop] for array in self])


class SampleIds:
    """The ids of some samples, made each time that they are iterated over."""

    def __init__(self, names: np.ndarray, sources: np.ndarray, rows: np.ndarray) -> None:
        self._names, self._sources, self._rows = names, sources, rows

    def __iter__(self) -> Iterator[SampleId]:
        # The same as SampleId(source, row) for each, without a call in Python.
        pairs = zip(self._names[self._sources].tolist(), self._rows.tolist(), strict=True)
        return map(tuple.__new__, repeat(SampleId), pairs)


class Selection:
    """Looks up samples by their index among the `chosen` ones of some of the `sources`."""

    def __init__(self, sources: Mapping[str, OpenedSource], chosen: Mapping[str, Indices]) -> None:
        self.chosen = chosen
        numbers = {name: number for number, name in enumerate(sources)}
        self._sources = [(numbers[name], sources[name], own) for name, own in chosen.items()]
        self._firsts = np.cumsum([0, *map(len, chosen.values())])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @cached_property
    def key(self) -> list[str]:
        """Names these very samples and their tokens, for the cache."""
        return [
            f"{source.key} {len(own) if isinstance(own, range) else hashlib.sha256(own.tobytes()).hexdigest()}"
            for _, source, own in self._sources
        ]

    def describe(self, indices: np.ndarray) -> Samples:
        """One or more samples of the selection. The work in Python goes by source, not by sample."""
        if len(self._sources) == 1:
            return self._describe(0, indices)
        groups = list(places_by_value(self._firsts.searchsorted(indices, "right") - 1))
        found = [self._describe(number, indices[places] - self._firsts[number]) for number, places in groups]
        order = inverse(np.concatenate([places for _, places in groups]))
        return Samples._make(np.concatenate(arrays).take(order, axis=0) for arrays in zip(*found, strict=True))

    def _describe(self, number: int, indices: np.ndarray) -> Samples:
        number_among_all, source, chosen = self._sources[number]
        own = indices if isinstance(chosen, range) else chosen[indices]
        return Samples(np.full(len(own), number_among_all, np.int32), own, *source.describe(own))


class SampleLengths:
    """`order.token_steps.Lengths` over the cache. An index takes one or two bytes a step there."""

    def __init__(self, selection: Selection, remember: Remember) -> None:
        self._selection, self._remember = selection, remember
        self._ends: dict[Hashable, np.ndarray] = {}

    def of(self, indices: np.ndarray) -> np.ndarray:
        return self._selection.describe(indices).lengths

    def step_ends(self, name: Hashable, key: Callable[[], object], sizes: Callable[[], list[int]]) -> np.ndarray:
        def compute() -> Arrays:
            found = sizes()
            return Arrays({"sizes": np.array([0, *found], np.min_scalar_type(max(found)))}, {})

        if name not in self._ends:
            if len(self._ends) == _KEPT_INDEXES:
                self._ends.popitem()
            stored = self._remember(["steps", self._selection.key, key()], compute)
            self._ends[name] = stored.arrays["sizes"].cumsum(dtype=np.int64)
        return self._ends[name]
