"""The one stream of samples: blend after blend, in each of which every source goes on from its own count."""

import functools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from aligner_data.order.blend import MOST_DRAWS, Blend
from aligner_data.order.course import Course, Detour, Mix, Shares
from aligner_data.order.schedule import Progress
from aligner_data.order.source import SourceOrder, samples_of_each
from aligner_data.order.state import DataState


class _Leg(NamedTuple):
    """The draws that one blend makes."""

    start: int  # among the stream's draws
    blend: Blend
    shift: int  # from a draw of the stream to that of the blend
    offsets: Mapping[str, int]  # from a source's count in the blend to its count in the stream

    def counts(self, draw: int) -> Counter[str]:
        counts = Counter(self.offsets)
        counts.update(self.blend.counts(draw + self.shift))
        return counts


class Stream:
    """The draws from `mix` on, counted from 0.

    `later` has the shares from some later draws on. A sample's index counts through the `indexed` sources.
    """

    def __init__(
        self,
        mix: Mix,
        *,
        seed: int,
        shuffle: bool,
        later: Mapping[int, Shares] | None = None,
        indexed: Sequence[str] = (),
    ) -> None:
        self._mix, self._seed = mix, seed
        self.orders = {name: SourceOrder(name, each, seed=seed, shuffle=shuffle) for name, each in mix.sources.items()}
        firsts = accumulate((mix.sources[name].size for name in indexed), initial=0)
        self._first_indices = dict(zip(indexed, firsts, strict=False))
        self._legs: list[_Leg] = []
        start = 0
        for detour in mix.detours:
            self._add_leg(start, detour.shares, detour.first_draw)
            start += detour.draws
        self._add_leg(start, mix.shares, mix.draw)
        for start, shares in (later or {}).items():
            if shares != self._legs[-1].blend.shares:
                self._add_leg(start, shares, 0)
        self._starts = [leg.start for leg in self._legs]

    def indices(self, start: int, count: int) -> np.ndarray:
        """The samples of `count` draws from draw `start` on."""
        pieces = [
            self._indices(leg, first, min(MOST_DRAWS, draws.stop - first))
            for leg, draws in self._by_leg(start, start + count)
            for first in draws[::MOST_DRAWS]
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def draws_of(self, name: str, index: int, start: int, stop: int) -> Iterator[int]:
        """The draws in range(start, stop) that take sample `index` of the source `name`."""
        for leg, draws in self._by_leg(start, stop):
            if name in leg.blend.shares:
                own = range(leg.counts(draws.start)[name], leg.counts(draws.stop)[name])
                for draw in self.orders[name].draws_of(index, own):
                    yield leg.blend.draw_of(name, draw - leg.offsets[name]) - leg.shift

    def counts(self, draws: int) -> Counter[str]:
        """How many of the first `draws` draws each source gets."""
        return self._legs[bisect_right(self._starts, draws) - 1].counts(draws)

    def mix_at(self, draw: int) -> Mix:
        """The place after so many draws. A phase that begins just there has not yet taken over."""
        counts, mix = self.counts(draw), self._mix
        sources = {name: order.after(counts[name]) for name, order in self.orders.items()}
        detours = []
        for detour, start in zip(mix.detours, self._starts, strict=False):
            if (done := max(0, draw - start)) < detour.draws:
                detours.append(Detour(detour.shares, detour.first_draw + done, detour.draws - done))
        leg = self._legs[max(len(mix.detours), bisect_left(self._starts, draw) - 1)]
        return Mix(sources, leg.blend.shares, max(draw, leg.start) + leg.shift, tuple(detours))

    def _add_leg(self, start: int, shares: Shares, first_draw: int) -> None:
        blend, offsets = Blend(shares, self._seed), self._legs[-1].counts(start) if self._legs else Counter()
        offsets.subtract(blend.counts(first_draw))
        self._legs.append(_Leg(start, blend, first_draw - start, offsets))

    def _by_leg(self, start: int, stop: int) -> Iterator[tuple[_Leg, range]]:
        for number in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
            leg = self._legs[number]
            yield leg, range(max(start, leg.start), min([stop, *self._starts[number + 1 : number + 2]]))

    def _indices(self, leg: _Leg, start: int, count: int) -> np.ndarray:
        names, ranges, places = zip(*leg.blend.route(start + leg.shift, count), strict=True)
        offsets = map(leg.offsets.__getitem__, names)
        draws = [range(own.start + offset, own.stop + offset) for own, offset in zip(ranges, offsets, strict=True)]
        found = samples_of_each([self.orders[name] for name in names], draws)
        if len(names) == 1:
            found += self._first_indices[names[0]]
            return found
        found += np.repeat([self._first_indices[name] for name in names], [*map(len, ranges)])
        indices = np.empty(count, np.int64)
        indices[np.concatenate(places)] = found
        return indices


def stream_of(state: DataState) -> Stream:
    """The stream of the state's course, with its phases. Draws are numbered as `Course.draw_at` numbers them."""
    return _stream_of(state._record.course, state.seed, state._record.settings["shuffle"], state._record.epoch_starts)


@functools.lru_cache(maxsize=4)
def _stream_of(course: Course, seed: int, shuffle: bool, epoch_starts: tuple[Progress, ...]) -> Stream:
    def first_draw(start: int) -> int:
        # Under a token budget, only the recorded `epoch_starts` tell how many draws `drop` has passed over.
        known = [course.at, *(at for at in epoch_starts if at.step > course.at.step and at.consumed_samples <= start)]
        return course.draw_at(course.schedule.reaching(known[-1], start))

    # Of several phases that are reached within one step, only the last gets a draw.
    later = {first_draw(start): shares for start, shares in course.phases if start > course.at.consumed_samples}
    return Stream(course.mix, seed=seed, shuffle=shuffle, later=later, indexed=list(course.drawn_sources))
