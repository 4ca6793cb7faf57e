"""Some samples of some sources, counted one after another: what a training mix or a validation set draws from."""

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import NamedTuple

import numpy as np

from aligner_data.batching.batch import SampleId
from aligner_data.dataset.opened import Indices, OpenedSource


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
    """Looks up samples by their index among the chosen ones.

    Args:
        sources: All open sources.
        chosen: For some of them, the samples that belong to the selection.
    """

    def __init__(self, sources: Mapping[str, OpenedSource], chosen: Mapping[str, Indices]) -> None:
        numbers = {name: number for number, name in enumerate(sources)}
        self._parts = [(sources[name], own) for name, own in chosen.items()]
        self._numbers = np.array([numbers[name] for name in chosen])
        self._firsts = np.cumsum([0, *map(len, chosen.values())])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def describe(self, indices: np.ndarray) -> Samples:
        """One or more samples of the selection. The work in Python goes by source, not by sample."""
        parts = self._firsts.searchsorted(indices, "right") - 1
        indices, found = indices - self._firsts[parts], []
        groups = list(places_by_value(parts))
        for part, places in groups:
            source, chosen = self._parts[part]
            own = indices[places] if isinstance(chosen, range) else chosen[indices[places]]
            found.append((own, *source.describe(own)))
        if len(groups) == 1:
            return Samples(self._numbers[parts], *found[0])
        order = inverse(np.concatenate([places for _, places in groups]))
        return Samples(self._numbers[parts], *(np.concatenate(arrays)[order] for arrays in zip(*found, strict=True)))


def places_by_value(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value, with the places that hold it."""
    order = values.argsort(kind="stable")
    if values[order[0]] == values[order[-1]]:
        yield int(values[0]), order
        return
    for places in np.split(order, np.flatnonzero(np.diff(values[order])) + 1):
        yield int(values[places[0]]), places


def inverse(order: np.ndarray) -> np.ndarray:
    """The permutation that undoes `order`."""
    result = np.empty_like(order)
    result[order] = np.arange(len(order))
    return result
