"""Which source each draw takes.

Sources are the leaves of a Huffman tree. Each fork splits its draws between its children by a rounded
straight line, so any draw is found by arithmetic, and no table grows with the run.
"""

import heapq
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from aligner_data.order.permutation import hash_at, hashes_at, stream_key

MOST_DRAWS = 2**16  # the most draws that are split among the sources at once
_LARGEST_PERIOD = 2**46  # keeps the arithmetic on that many draws within int64


@dataclass(frozen=True, slots=True)
class _Fork:
    """Gives `taken` of every `period` draws to `lighter`. A child is a fork or a source's name."""

    lighter: "_Fork | str"
    heavier: "_Fork | str"
    taken: int
    period: int
    key: int

    def _coin(self, period_number: int) -> int:
        # Exact halves round either way by period. Otherwise `drop` could cut off the same source in every epoch.
        return hash_at(self.key, period_number) & 1

    def lighter_count(self, draws: int) -> int:
        """How many of the first `draws` draws go to the lighter child."""
        count, rest = divmod(2 * draws * self.taken + self.period, 2 * self.period)
        return count if rest else count - self._coin(draws // self.period)

    def places(self, start: int, child_draws: range, *, lighter: bool) -> np.ndarray:
        """`parent_draw` for successive draws of a child, counted from this fork's draw `start`."""
        taken, period = self.taken if lighter else self.period - self.taken, self.period
        first = period * child_draws.start + (period - 1) // 2 - start * taken
        places = np.arange(first, first + period * len(child_draws), period) // taken
        # Only the middle draw of an even period lies on an exact half, which the coin may move one place on.
        halves = range((taken // 2 - child_draws.start) % taken, len(child_draws), taken) if period % 2 == 0 else ()
        if halves:
            first_period = (child_draws.start + halves[0]) // taken
            coins = (hashes_at(self.key, np.arange(first_period, first_period + len(halves))) & 1).view(np.int64)
            places[halves[0] :: taken] += coins if lighter else 1 - coins
        return places

    def parent_draw(self, child_draw: int, *, lighter: bool) -> int:
        """Which of this fork's draws is a child's draw number `child_draw`."""
        taken = self.taken if lighter else self.period - self.taken
        coin = self._coin(child_draw // taken)
        return (self.period * (2 * child_draw + 1) + (coin if lighter else 1 - coin) - 1) // (2 * taken)


class Blend:
    """Splits draws among sources by their shares."""

    def __init__(self, shares: Mapping[str, Fraction], seed: int) -> None:
        self.shares, self._root = shares, _grow_tree(shares, seed)

    def route(self, start: int, count: int) -> Iterator[tuple[str, range, np.ndarray]]:
        """Split up to `MOST_DRAWS` successive draws: each source, its own draws, and the places that they fill."""
        pending = [(self._root, range(start, start + count), np.arange(count))]
        while pending:
            node, draws, places = pending.pop()
            if isinstance(node, str):
                yield node, draws, places
                continue
            light = range(node.lighter_count(draws.start), node.lighter_count(draws.stop))
            heavy = range(draws.start - light.start, draws.stop - light.stop)
            if light and heavy:
                pending.append((node.lighter, light, places.take(node.places(draws.start, light, lighter=True))))
                pending.append((node.heavier, heavy, places.take(node.places(draws.start, heavy, lighter=False))))
            else:
                pending.append((node.lighter, light, places) if light else (node.heavier, heavy, places))

    def counts(self, draws: int) -> dict[str, int]:
        """How many of the first `draws` draws each source gets."""
        counts, pending = {}, [(self._root, draws)]
        while pending:
            node, count = pending.pop()
            if isinstance(node, str):
                counts[node] = count
            else:
                lighter = node.lighter_count(count)
                pending += [(node.lighter, lighter), (node.heavier, count - lighter)]
        return counts

    def draw_of(self, name: str, own_draw: int) -> int:
        """Which of the blend's draws is a source's draw number `own_draw`."""
        for fork, lighter in _path_to(self._root, name) or ():
            own_draw = fork.parent_draw(own_draw, lighter=lighter)
        return own_draw


def _grow_tree(shares: Mapping[str, Fraction], seed: int) -> _Fork | str:
    """Merge the two lightest nodes until one is left. A node goes by its smallest name, which breaks ties."""
    scale = math.lcm(*(share.denominator for share in shares.values()))
    heap: list[tuple[int, str, _Fork | str]] = [
        (share.numerator * (scale // share.denominator), name, name) for name, share in shares.items()
    ]
    heapq.heapify(heap)
    while len(heap) > 1:
        light_weight, light_name, lighter = heapq.heappop(heap)
        heavy_weight, heavy_name, heavier = heapq.heappop(heap)
        share = Fraction(light_weight, light_weight + heavy_weight).limit_denominator(_LARGEST_PERIOD)
        key = stream_key("blend", seed, json.dumps([light_name, heavy_name]))
        fork = _Fork(lighter, heavier, share.numerator, share.denominator, key)
        heapq.heappush(heap, (light_weight + heavy_weight, min(light_name, heavy_name), fork))
    return heap[0][2]


def _path_to(node: _Fork | str, name: str) -> list[tuple[_Fork, bool]] | None:
    """The forks from a source up to `node`, each with whether the source is under its lighter child."""
    if isinstance(node, str):
        return [] if node == name else None
    for child, lighter in ((node.lighter, True), (node.heavier, False)):
        if (path := _path_to(child, name)) is not None:
            return [*path, (node, lighter)]
    return None
