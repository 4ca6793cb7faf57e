"""The stream of samples across the phases of a weight schedule, and across a change on resume."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction

import numpy as np

from aligner_data.order.blend import Blend, Mix, Share
from aligner_data.order.change import Change, shares_of
from aligner_data.order.schedule import Progress


class Stream:
    """The samples from a change on. Each phase is a blend in which every source goes on from its own count.

    Draws are numbered as `Change.draw_at` numbers them. Indices count through the sources that any phase draws.
    """

    def __init__(self, change: Change, *, seed: int, shuffle: bool) -> None:
        def blend_of(mix: Mix) -> Blend:
            return Blend(mix, seed=seed, shuffle=shuffle, indexed=change.drawn_sources)

        # Of several phases that are reached within one step, only the last gets a draw.
        shares_from = {
            change.draw_at(change.schedule.reaching(change.at, phase.start)): phase.shares
            for phase in change.phases
            if phase.start > change.at.consumed_samples
        }
        self._first_draws, self._blends = [0], [blend_of(change.mix)]
        for first_draw, shares in shares_from.items():
            last = self._blends[-1]
            if shares != shares_of(last.mix):
                counts = last.counts(first_draw - self._first_draws[-1])
                self._first_draws.append(first_draw)
                self._blends.append(blend_of(_carry_counts(last.mix, counts, _with_shares(last.mix, shares))))

    def indices(self, start: int, count: int) -> np.ndarray:
        """The samples of `count` draws from draw `start` on."""
        pieces = [blend.indices(first, last - first) for blend, _, first, last in self._pieces(start, start + count)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def draws_of(self, name: str, index: int, start: int, stop: int) -> Iterator[int]:
        """The draws in range(start, stop) that take sample `index` of the source `name`."""
        for blend, first_draw, first, last in self._pieces(start, stop):
            if name in shares_of(blend.mix):
                yield from (first_draw + draw for draw in blend.draws_of(name, index, first, last))

    def blend_before(self, draw: int) -> tuple[Blend, int]:
        """The blend that made the last draw before `draw`, and how many draws it has made by then."""
        number = max(0, bisect_left(self._first_draws, draw) - 1)
        return self._blends[number], draw - self._first_draws[number]

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[Blend, int, int, int]]:
        """Cut range(start, stop) by phase: each blend, its first draw, and the piece's ends among its own draws."""
        for number in range(bisect_right(self._first_draws, start) - 1, bisect_left(self._first_draws, stop)):
            first_draw = self._first_draws[number]
            end = min([stop, *self._first_draws[number + 1 : number + 2]])
            yield self._blends[number], first_draw, max(0, start - first_draw), end - first_draw


def next_change(before: Change, at: Progress, wanted: Change, *, seed: int, what: tuple[str, ...]) -> Change:
    """The change that leaves the rules `before` at `at`, for the sources, phases and batch sizes of `wanted`.

    A stored state is checked by computing its changes again, so this function is part of the stored format.
    """
    blend, draw = Stream(before, seed=seed, shuffle=False).blend_before(before.draw_at(at))
    mix, schedule = _with_shares(wanted.mix, wanted.shares_at(at)), wanted.schedule
    same_blend = _in_force(blend.mix) == _in_force(mix)
    if not (same_blend or before.phases or wanted.phases):
        at = at._replace(offset=0)
    elif at.offset >= schedule.samples_per_epoch:
        at = at._replace(epoch=at.epoch + 1, offset=0)
    settled = schedule.settle(at)
    draw += schedule.draws_between(at, settled)
    if same_blend:
        # The blend goes on from its draw. Only the sources that other phases draw can be new.
        mix = _carry_counts(blend.mix, {}, (source for source in mix if source.name in wanted.drawn_sources))
    else:
        draw, mix = 0, _carry_counts(blend.mix, blend.counts(draw), mix)
    return Change(settled, draw, schedule, mix, what, wanted.phases)


def _with_shares(mix: Mix, shares: Mapping[str, Fraction]) -> Mix:
    return tuple(source._replace(share=shares.get(source.name, Fraction(0)), drawn=0) for source in mix)


def _in_force(mix: Mix) -> list[Share]:
    return [source._replace(drawn=0) for source in mix if source.share]


def _carry_counts(old: Mix, counts: Mapping[str, int], new: Iterable[Share]) -> Mix:
    """The new mix, in which a source whose kept rows are the same goes on from its own count."""
    sources = {each.name: each._replace(share=Fraction(0), drawn=counts.get(each.name, each.drawn)) for each in old}
    for source in new:
        earlier = sources.get(source.name)
        same_rows = earlier is not None and (earlier.size, earlier.kept) == (source.size, source.kept)
        sources[source.name] = source._replace(drawn=earlier.drawn) if earlier and same_rows else source
    return tuple(sorted(sources.values()))
