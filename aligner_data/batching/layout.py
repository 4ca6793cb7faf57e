"""What the tensor layouts share: the rules of a micro-batch's shape, the order of its rows, and padding."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Side = tuple[np.ndarray, np.ndarray]  # ids, and whether each is a target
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
        filler = [(np.full(2, self.pad_id, np.int32), np.zeros(2, bool))] * (2 if self.task == "dpo" else 1)
        real = [sample or filler for sample in samples]
        if self.pack_to:
            micro_batch = self._packed([side for sample in real for side in sample])
        elif self.task == "ppo":
            micro_batch = self._prompts([ids for ((ids, _),) in real])
        else:
            micro_batch = self._padded([side for sides in zip(*real, strict=True) for side in sides])
        return {**micro_batch, **self._loss_scale(global_loss_tokens)}

    @abstractmethod
    def _padded(self, sides: Sequence[Side]) -> dict[str, Any]: ...

    @abstractmethod
    def _packed(self, sides: Sequence[Side]) -> dict[str, Any]: ...

    @abstractmethod
    def _prompts(self, prompts: Sequence[np.ndarray]) -> dict[str, Any]: ...

    def _loss_scale(self, global_loss_tokens: int) -> dict[str, Any]:
        return {}

    def _width(self, tokens: int) -> int:
        return self.pack_to if self.pack_to and self.pack_fixed_shape else round_up(tokens, self.multiple)


def round_up(value: Any, multiple: int) -> Any:
    """The next multiple, of an int or an array."""
    return -(-value // multiple) * multiple


def stack(rows: Sequence[np.ndarray], width: int, fill: int, dtype: type = np.int64) -> np.ndarray:
    """The rows in one array, padded on the right."""
    stacked: np.ndarray = np.full((len(rows), width), fill, dtype)
    for number, row in enumerate(rows):
        stacked[number, : len(row)] = row
    return stacked
