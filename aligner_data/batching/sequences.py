"""Token sequences laid end to end, with any columns. Nothing here knows what a column means."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

INPUT_IDS = "input_ids"
LOSS_MASK = "loss_mask"
FILLER_LENGTH = 2  # one input and one label, which is the least that gives no NaN


class Sequences(NamedTuple):
    """Each column has a value for each token of all the sequences, one sequence after another."""

    columns: Mapping[str, np.ndarray]
    lengths: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        """Where each sequence starts in the columns."""
        return self.lengths.cumsum() - self.lengths

    def take(self, order: np.ndarray) -> "Sequences":
        """The sequences with these numbers, in this order."""
        lengths = self.lengths[order]
        return Sequences(self.slices(self.starts[order], lengths), lengths)

    def slices(self, starts: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
        """These stretches of each column, joined."""
        stretches = list(map(slice, starts.tolist(), (starts + lengths).tolist()))
        return {name: np.concatenate([*map(column.__getitem__, stretches)]) for name, column in self.columns.items()}


def concatenate(parts: Sequence[Sequences]) -> Sequences:
    """The sequences of all parts, which have the same columns."""
    if len(parts) == 1:
        return parts[0]
    columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
    return Sequences(columns, np.concatenate([part.lengths for part in parts]))


def filler(like: Mapping[str, np.ndarray], count: int, pad_id: int) -> Sequences:
    """`count` sequences of pad tokens, with columns `like` these. Every other column is zero, so none is a target."""
    tokens = count * FILLER_LENGTH
    columns = {name: np.zeros((tokens, *column.shape[1:]), column.dtype) for name, column in like.items()}
    columns[INPUT_IDS][:] = pad_id
    return Sequences(columns, np.full(count, FILLER_LENGTH))
