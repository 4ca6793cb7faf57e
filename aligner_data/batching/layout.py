"""What the tensor layouts share: the rules of a micro-batch's shape, the order of its rows, and padding."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

Side = tuple[np.ndarray, np.ndarray]  # int32 ids, and whether each is a target
Sample = Sequence[Side]  # one side, or chosen and rejected


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """Turns a micro-batch's samples into what a model takes."""

    task: str
    pad_id: int
    max_length: int
    pad_to_multiple_of: int = 1
    pack_to: int | None = None
    pack_fixed_shape: bool = False
    cp_rank: int = 0
    cp_size: int = 1

    @property
    def multiple(self) -> int:
        """What a micro-batch's length is a multiple of."""
        return self.pad_to_multiple_of

    @property
    def capacity(self) -> int | None:
        """The tokens that a packed micro-batch may hold and, once padded, stay within `pack_to`."""
        return self.pack_to and self.pack_to - self.pack_to % self.multiple

    def packed_length(self, length: Any) -> Any:
        """The room that a side of `length` tokens takes in a pack. It works on arrays too."""
        return length

    def collate(self, samples: Sequence[Sample | None], global_loss_tokens: int) -> dict[str, Any]:
        """One micro-batch. None is filler: two attended tokens with no target, which cannot give a NaN."""
        real = [sample or self._filler() for sample in samples]
        if self.pack_to:
            micro_batch = self._packed([side for sample in real for side in sample])
        else:
            chosen_first = [side for sides in zip(*real, strict=True) for side in sides]
            micro_batch = self._prompts(chosen_first) if self.task == "ppo" else self._padded(chosen_first)
        return {**micro_batch, **self._loss_scale(global_loss_tokens)}

    @abstractmethod
    def _padded(self, sides: Sequence[Side]) -> dict[str, Any]: ...

    @abstractmethod
    def _packed(self, sides: Sequence[Side]) -> dict[str, Any]: ...

    @abstractmethod
    def _prompts(self, sides: Sequence[Side]) -> dict[str, Any]: ...

    def _filler(self) -> Sample:
        return [(np.full(2, self.pad_id, np.int32), np.zeros(2, bool))] * (2 if self.task == "dpo" else 1)

    def _loss_scale(self, global_loss_tokens: int) -> dict[str, Any]:
        return {}

    def _width(self, tokens: int) -> int:
        return self.pack_to if self.pack_to and self.pack_fixed_shape else round_up(tokens, self.multiple)


def round_up(value: Any, multiple: int) -> Any:
    """The next multiple, of an int or an array."""
    return -(-value // multiple) * multiple


def joined(sides: Sequence[Side]) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """All ids one after another, the same for the masks, and each side's length."""
    ids, masks = zip(*sides, strict=True)
    all_ids = np.frombuffer(b"".join(ids), np.int32).astype(np.int64)
    return all_ids, np.frombuffer(b"".join(masks), bool), [*map(len, ids)]


def padded(values: np.ndarray, spans: Iterable[tuple[int, int]], width: int, fill: int, *, left: bool = False) -> Any:
    """A tensor with a row for each (start, stop) of `values`."""
    # Joining bytes writes each cell once, and takes two thirds of the time of filling an array and copying into it.
    cells, padding = values.data, np.full(width, fill, values.dtype).data
    pieces: list[memoryview] = []
    for start, stop in spans:
        row, rest = cells[start:stop], padding[stop - start :]
        pieces += (rest, row) if left else (row, rest)
    return torch.from_numpy(np.frombuffer(bytearray().join(pieces), values.dtype).reshape(-1, width))


def spans_of(lengths: Iterable[int]) -> list[tuple[int, int]]:
    """Where each side is among the joined ones."""
    return list(pairwise(accumulate(lengths, initial=0)))
