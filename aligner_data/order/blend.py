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

from aligner_data.order.permutation import (
    LARGEST_BLOCK,
    Draws,
    hash_at,
    hashes_at,
    shuffle_draws,
    slot_of,
    stream_key,
)

_LARGEST_PERIOD = 2**46  # keeps a block's arithmetic within int64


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
        return (2 * draws * self.taken + self.period - self._coin(draws // self.period)) // (2 * self.period)

    def goes_lighter(self, start: int, count: int) -> np.ndarray:
        """For `count` draws from `start` on, whether `lighter_count` rises."""
        period_number, phase = divmod(start, self.period)
        offsets = np.arange(count + 1)
        line = offsets * (2 * self.taken) + (2 * phase * self.taken + self.period) % (2 * self.period)
        if self.period % 2 == 0:  # an odd period has no exact half
            line -= (hashes_at(self.key, (offsets + phase) // self.period + period_number) & 1).view(np.int64)
        counts = line // (2 * self.period)
        return counts[1:] > counts[:-1]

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
        indices = np.empty(count, np.int64)
        for done in range(0, count, LARGEST_BLOCK):
            places = np.arange(done, min(count, done + LARGEST_BLOCK))
            parts = list(_route(self._root, start + done, places))
            wanted = []
            for number, first, places in parts:
                source = self._sources[number]
                draws = np.arange(source.drawn + first, source.drawn + first + len(places))
                wanted.append(Draws(self._keys[number], source.size, draws))
            found = shuffle_draws(wanted) if self._shuffle else [each.draws % each.size for each in wanted]
            for (number, _, places), within_source in zip(parts, found, strict=True):
                indices[places] = within_source + self._first_indices[number]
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


def _route(root: _Fork | int, start: int, places: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Split successive draws among the sources: each one's number, its first draw, and the places that it fills."""
    pending = [(root, start, places)]
    while pending:
        node, start, places = pending.pop()
        if not len(places):
            continue
        if isinstance(node, int):
            yield node, start, places
        else:
            before, lighter = node.lighter_count(start), node.goes_lighter(start, len(places))
            pending += [(node.lighter, before, places[lighter]), (node.heavier, start - before, places[~lighter])]


def _path_to(node: _Fork | int, source_number: int) -> list[tuple[_Fork, bool]] | None:
    """The forks from a source up to `node`, each with whether the source is under its lighter child."""
    if isinstance(node, int):
        return [] if node == source_number else None
    for child, lighter in ((node.lighter, True), (node.heavier, False)):
        if (path := _path_to(child, source_number)) is not None:
            return [*path, (node, lighter)]
    return None
