"""The cells of all of a rank's micro-batches as one flat array, so that a column is laid out in a few numpy calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class Grid:
    """Says which cells the tokens take. The cells run row after row and micro-batch after micro-batch.

    A sequence has `lengths` tokens in `slots` cells, and `shapes` has the rows and the width of each micro-batch.
    """

    def __init__(
        self, lengths: np.ndarray, slots: np.ndarray, shapes: Sequence[tuple[int, int]], *, pad_left: bool = False
    ) -> None:
        self.lengths, self.slots, self.shapes = lengths, slots, shapes
        runs, is_token = np.empty((len(lengths), 2), np.intp), np.zeros((len(lengths), 2), bool)
        tokens = int(pad_left)
        runs[:, tokens], runs[:, 1 - tokens], is_token[:, tokens] = lengths, slots - lengths, True
        self.occupied = is_token.repeat(runs.ravel())

    def spread(self, column: np.ndarray, fill: float = 0, dtype: Any = None) -> np.ndarray:
        """The cells, with the column's values where the tokens are and `fill` in the padding."""
        cells = np.empty((len(self.occupied), *column.shape[1:]), dtype or column.dtype)
        cells.fill(fill)
        cells[self.occupied] = column
        return cells

    def tensors(self, cells: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        """A dict of tensors for each micro-batch. They share the arrays' memory."""
        from torch import from_numpy  # a command that only looks at a step never loads torch

        micro_batches, stop = [], 0
        for shape in self.shapes:
            start, stop = stop, stop + shape[0] * shape[1]
            micro_batches.append(
                {name: from_numpy(array[start:stop].reshape(shape + array.shape[1:])) for name, array in cells.items()}
            )
        return micro_batches


def positions(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2 and so on within each of these stretches, one stretch after another."""
    ends = lengths.cumsum()
    return np.arange(ends[-1]) - (ends - lengths).repeat(lengths)
