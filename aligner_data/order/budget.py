"""How many samples fit a step of so many packs. This rule is a stored format, which docs/formats.md describes."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

_FIRST_BLOCK, _LARGEST_BLOCK = 256, 2**16
_ZERO = np.zeros(1, np.int64)


class TokenBudget(NamedTuple):
    """A step's packs, and the room that a sequence takes in one: its tokens less `shift`, rounded up to `multiple`."""

    packs: int
    capacity: int
    shift: int = 0
    multiple: int = 1

    def __str__(self) -> str:
        layout = f" (shifted by {self.shift}, in multiples of {self.multiple})" if self[2:] != (0, 1) else ""
        return f"{self.packs} pack{'s' * (self.packs > 1)} of {self.capacity} tokens{layout}"

    def costs(self, lengths: np.ndarray) -> np.ndarray:
        """The room of each sample, from the lengths of its sequences."""
        return (-((self.shift - lengths) // self.multiple) * self.multiple).sum(axis=1)

    def fits(self, costs: np.ndarray) -> bool:
        """Whether all find room if each, longest first, goes into the fullest pack that can take it."""
        ordered = np.sort(costs)
        rising, sums = ordered.data, np.concatenate([_ZERO, ordered]).cumsum().data
        rooms, left = [self.capacity] * self.packs, len(rising)
        while left:
            if (tightest := bisect_left(rooms, rising[left - 1])) == len(rooms):
                return False
            # That pack takes sample after sample, until it is full or a fuller one has room for the next.
            room = rooms.pop(tightest)
            rest = bisect_left(sums, sums[left] - room, 0, left)
            if tightest and rising[rest] <= rooms[tightest - 1]:
                rest = bisect_right(rising, rooms[tightest - 1], rest, left)
            insort(rooms, room - sums[left] + sums[rest])
            left = rest
        return True

    def taken(self, costs: np.ndarray) -> int:
        """How many of these next samples a step takes. Best fit is not monotonic, so the search is part of the rule."""
        count, failed, given_back = len(costs), len(costs), 1
        while not self.fits(costs[:count]):
            count, failed, given_back = max(1, len(costs) - given_back), count, 2 * given_back
        while failed - count > 1:
            middle = (count + failed) // 2
            count, failed = (middle, failed) if self.fits(costs[:middle]) else (count, middle)
        return count

    def cut(
        self,
        indices_of: Callable[[int, int], np.ndarray],
        lengths_of: Callable[[np.ndarray], np.ndarray],
        draws: int,
        *,
        overrun: bool = False,
    ) -> Iterator[np.ndarray]:
        """The samples of each step that starts within so many draws. With `overrun`, the last may go beyond them.

        `indices_of(first, count)` gives the samples of some draws.
        """
        tokens, done, block = self.packs * self.capacity, 0, _FIRST_BLOCK
        while done < draws:
            count = block if overrun else min(block, draws - done)
            indices, is_all = indices_of(done, count), not overrun and done + count == draws
            costs, first = self.costs(lengths_of(indices)), 0
            ends = np.concatenate([_ZERO, costs]).cumsum().data
            # A step can be decided once the samples at hand exceed its budget.
            while done < draws and (is_all or ends[-1] - ends[first] > tokens):
                count = self.taken(costs[first : bisect_right(ends, ends[first] + tokens) - 1])
                yield indices[first : first + count]
                first, done = first + count, done + count
            # A small block at first, so that a resume starts at once; then larger ones, which are faster.
            block = 4 * block if block < max(_LARGEST_BLOCK, 4 * (len(costs) - first)) else block
