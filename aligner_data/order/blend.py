"""The one stream of samples: which source, and which of its samples, each draw takes.

Sources are the leaves of a Huffman tree. Each fork splits its draws between its children by a rounded
straight line, so any draw is found by arithmetic, and no table grows with the run.
"""

import heapq
import json
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from aligner_data.order.permutation import Draws, hash_at, hashes_at, shuffle_ranges, slot_of, stream_key

MOST_DRAWS = 2**16  # the most draws that are split among the sources at once
_LARGEST_PERIOD = 2**46  # keeps the arithmetic on that many draws within int64
_FEW_COINS = 8  # up to here, Python hashes faster than numpy


class Share(NamedTuple):
    """A source's part in a mix. A source that was removed stays, with a share of 0, to keep its count."""

    name: str
    size: int
    share: Fraction
    drawn: int = 0  # its draws before this mix began
    kept: str = ""  # fingerprint of the rows that `size` counts


Mix = tuple[Share, ...]  # in the order of the names


def source_key(seed: int, name: str) -> int:
    """The key from which each pass over a source gets its own."""
    return stream_key("source", seed, name)


@dataclass(frozen=True, slots=True)
class _Fork:
    """Gives `taken` of every `period` draws to `lighter`. A child is a fork or a source's number."""

    lighter: "_Fork | int"
    heavier: "_Fork | int"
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
            if len(halves) > _FEW_COINS:
                coins = (hashes_at(self.key, np.arange(first_period, first_period + len(halves))) & 1).view(np.int64)
                places[halves[0] :: taken] += coins if lighter else 1 - coins
            else:
                for period_number, half in enumerate(halves, first_period):
                    places[half] += self._coin(period_number) == lighter
        return places

    def parent_draw(self, child_draw: int, *, lighter: bool) -> int:
        """Which of this fork's draws is a child's draw number `child_draw`."""
        taken = self.taken if lighter else self.period - self.taken
        coin = self._coin(child_draw // taken)
        return (self.period * (2 * child_draw + 1) + (coin if lighter else 1 - coin) - 1) // (2 * taken)


class Blend:
    """The stream of a mix. A sample's index counts through the drawn sources and the `indexed` ones, in turn."""

    def __init__(self, mix: Mix, *, seed: int, shuffle: bool, indexed: Container[str] = ()) -> None:
        self.mix = mix
        self._sources = [source for source in mix if source.share]
        self._shuffle = shuffle
        self._keys = [source_key(seed, source.name) for source in self._sources]
        counted = [source for source in mix if source.share or source.name in indexed]
        firsts = accumulate((source.size for source in counted), initial=0)
        self._first_indices = [first for source, first in zip(counted, firsts, strict=False) if source.share]
        self._root = _grow_tree(self._sources, seed)

    def indices(self, start: int, count: int) -> np.ndarray:
        """The samples of `count` draws from draw `start` on."""
        if count > MOST_DRAWS:
            blocks = range(0, count, MOST_DRAWS)
            return np.concatenate([self.indices(start + done, min(MOST_DRAWS, count - done)) for done in blocks])
        numbers, ranges, places = zip(*_route(self._root, start, count), strict=True)
        wanted = []
        for number, draws in zip(numbers, ranges, strict=True):
            source = self._sources[number]
            own_draws = range(source.drawn + draws.start, source.drawn + draws.stop)
            wanted.append(Draws(self._keys[number], source.size, own_draws))
        if self._shuffle:
            found = shuffle_ranges(wanted)
        else:
            found = np.concatenate([np.arange(draws.start, draws.stop) % size for _, size, draws in wanted])
        if len(numbers) == 1:
            found += self._first_indices[numbers[0]]
            return found
        found += np.repeat([self._first_indices[number] for number in numbers], [*map(len, ranges)])
        indices = np.empty(count, np.int64)
        indices[np.concatenate(places)] = found
        return indices

    def counts(self, draws: int) -> dict[str, int]:
        """Each drawn source's count, earlier mixes included, after the first `draws` draws."""
        counts, pending = {}, [(self._root, draws)]
        while pending:
            node, count = pending.pop()
            if isinstance(node, int):
                counts[self._sources[node].name] = self._sources[node].drawn + count
            else:
                lighter = node.lighter_count(count)
                pending += [(node.lighter, lighter), (node.heavier, count - lighter)]
        return counts

    def draws_of(self, name: str, index: int, start: int, stop: int) -> Iterator[int]:
        """The draws in range(start, stop) that take sample `index` of the source `name`. One look-up a pass."""
        number = [source.name for source in self._sources].index(name)
        source = self._sources[number]
        first, last = self.counts(start)[name], self.counts(stop)[name]
        path = _path_to(self._root, number) or []
        for pass_number in range(first // source.size, -(-last // source.size)):
            slot = slot_of(hash_at(self._keys[number], pass_number), source.size, index) if self._shuffle else index
            draw = pass_number * source.size + slot
            if first <= draw < last:
                draw -= source.drawn
                for fork, lighter in path:
                    draw = fork.parent_draw(draw, lighter=lighter)
                yield draw


def _grow_tree(sources: Sequence[Share], seed: int) -> _Fork | int:
    """Merge the two lightest nodes until one is left. A node goes by its smallest name, which breaks ties."""
    scale = math.lcm(*(source.share.denominator for source in sources))
    heap: list[tuple[int, str, _Fork | int]] = [
        (source.share.numerator * (scale // source.share.denominator), source.name, number)
        for number, source in enumerate(sources)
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


def _route(root: _Fork | int, start: int, count: int) -> Iterator[tuple[int, range, np.ndarray]]:
    """Split successive draws among the sources: each one's number, its own draws, and the places that they fill."""
    pending = [(root, range(start, start + count), np.arange(count))]
    while pending:
        node, draws, places = pending.pop()
        if isinstance(node, int):
            yield node, draws, places
            continue
        light = range(node.lighter_count(draws.start), node.lighter_count(draws.stop))
        heavy = range(draws.start - light.start, draws.stop - light.stop)
        if light and heavy:
            pending.append((node.lighter, light, places.take(node.places(draws.start, light, lighter=True))))
            pending.append((node.heavier, heavy, places.take(node.places(draws.start, heavy, lighter=False))))
        else:
            pending.append((node.lighter, light, places) if light else (node.heavier, heavy, places))


def _path_to(node: _Fork | int, source_number: int) -> list[tuple[_Fork, bool]] | None:
    """The forks from a source up to `node`, each with whether the source is under its lighter child."""
    if isinstance(node, int):
        return [] if node == source_number else None
    for child, lighter in ((node.lighter, True), (node.heavier, False)):
        if (path := _path_to(child, source_number)) is not None:
            return [*path, (node, lighter)]
    return None
