"""The lengths of a selection's samples, and the indexes of steps that are counted in tokens."""

from collections.abc import Callable, Hashable

import numpy as np

from aligner_data.cache.remember import Arrays
from aligner_data.dataset.opened import Remember
from aligner_data.dataset.selection import Selection

_KEPT_INDEXES = 64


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
