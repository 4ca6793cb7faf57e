"""What the tensor layouts share: the rules of a micro-batch's shape."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from aligner_data.batching.grid import Grid
from aligner_data.batching.sequences import Sequences
from aligner_data.errors import ConfigError

# What a model does with the sequences: predicts their tokens, scores each as a whole, or generates from them.
Use = Literal["predict", "score", "generate"]


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """Turns sequences into what a model takes. A column that it does not know is aligned as the labels are."""

    use: Use
    pad_id: int
    max_length: int
    pad_to_multiple_of: int = 1
    pack_to: int | None = None
    pack_fixed_shape: bool = False
    cp_rank: int = 0
    cp_size: int = 1

    def __post_init__(self) -> None:
        if self.pack_to and self.capacity != self.pack_to and (self.pack_fixed_shape or not self.capacity):
            raise ConfigError(
                f"data.pack_to={self.pack_to} is not a multiple of {self.multiple}, which pad_to_multiple_of and "
                f"the context-parallel size ask for. Use {round_up(self.pack_to, self.multiple)}."
            )

    @property
    def shift(self) -> int:
        """How many fewer slots than tokens a sequence takes."""
        return 0

    @property
    def sequence_multiple(self) -> int:
        """What the room of each sequence is a multiple of."""
        return 1

    @property
    def multiple(self) -> int:
        """What a micro-batch's length is a multiple of."""
        return math.lcm(self.pad_to_multiple_of, self.sequence_multiple)

    @property
    def capacity(self) -> int | None:
        """The tokens that a packed micro-batch may hold and, once padded, stay within `pack_to`."""
        return self.pack_to and self.pack_to - self.pack_to % self.multiple

    def padded_length(self, length: Any) -> Any:
        """The width of a padded micro-batch whose longest sequence has `length` tokens. It works on arrays too."""
        return round_up(self.packed_length(length), self.multiple)

    def packed_length(self, length: Any) -> Any:
        """The room that a sequence of `length` tokens takes in a pack. It works on arrays too."""
        return round_up(length - self.shift, self.sequence_multiple)

    @abstractmethod
    def micro_batches(self, sequences: Sequences, counts: Sequence[int]) -> list[dict[str, Any]]:
        """The micro-batches of one rank. The first takes the first `counts[0]` sequences, and so on."""

    def loss_scale(self, global_loss_tokens: int) -> dict[str, Any]:
        """The keys with which a model takes the mean over the whole step's targets by itself."""
        return {}

    def own_share(self, micro_batch: Any) -> Any:
        """What this context-parallel rank gets of a micro-batch that a user's Dataset made."""
        return micro_batch

    def import_dependencies(self) -> None:  # noqa: B027 (most layouts have none)
        """Load what `micro_batches` needs, so that a missing package is reported at the start and not by a worker."""

    def _grid(self, lengths: np.ndarray, counts: Sequence[int], *, pad_left: bool = False) -> Grid:
        """A row for each sequence or, with packing, for each micro-batch."""
        firsts = list(accumulate(counts[:-1], initial=0))
        if not self.pack_to:
            widths = round_up(np.maximum.reduceat(lengths, firsts), self.multiple)
            shapes = list(zip(counts, widths.tolist(), strict=True))
            return Grid(lengths, widths.repeat(counts), shapes, pad_left=pad_left)
        slots = round_up(lengths, self.sequence_multiple).copy()
        used = np.add.reduceat(slots, firsts)
        widths = np.full(len(counts), self.pack_to) if self.pack_fixed_shape else round_up(used, self.multiple)
        slots[np.cumsum(counts) - 1] += widths - used
        return Grid(lengths, slots, [(1, width) for width in widths.tolist()])


def round_up(value: Any, multiple: int) -> Any:
    """The next multiple, of an int or an array."""
    return value if multiple == 1 else -(-value // multiple) * multiple


def split_by(values: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
    """`values` in pieces of these sizes."""
    return [values[stop - count : stop] for count, stop in zip(counts, accumulate(counts), strict=True)]
