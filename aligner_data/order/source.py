"""The samples that one source gives, pass after pass, without those that are excluded."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from aligner_data.order.passes import Pass, Revision, Taken
from aligner_data.order.permutation import Draws, hash_at, shuffle_ranges, source_key

# Each change or exclusion makes a source's order anew, which then finds the passes that the one before still holds.
_PASSES: WeakValueDictionary[object, Pass] = WeakValueDictionary()


class SourceState(NamedTuple):
    """Where a source stands. One that was removed stays in the state, to go on from here if it is brought back."""

    size: int  # its samples to train on, excluded ones too
    kept: str  # a digest of them
    drawn: int = 0  # its next slot is `drawn` mod `size`, in the pass `drawn` div `size`
    revisions: tuple[Revision, ...] = ()  # those of one pass
    excluded: bytes = b""  # samples, as rising int64
    excluded_rows: bytes = b""  # their rows' identities, as rising uint64, which outlast any change of the files

    @property
    def live(self) -> int:
        """The samples of a whole pass."""
        return self.size - len(self.excluded) // 8

    def revisions_of(self, pass_number: int) -> tuple[Revision, ...]:
        """The changes within that pass."""
        return self.revisions if self.revisions and self.revisions[0].pass_number == pass_number else ()


class SourceOrder:
    """A source's draws, counted from where its state stands. Any of them is found by arithmetic."""

    def __init__(self, name: str, state: SourceState, *, seed: int, shuffle: bool) -> None:
        self.state, self._key, self._shuffle = state, source_key(seed, name), shuffle
        self._is_plain = shuffle and not (state.revisions or state.excluded)
        self._passes: dict[int, Pass] = {}

    def pass_of(self, number: int) -> Pass:
        """The pass with this number."""
        if number not in self._passes:
            name = hash_at(self._key, number), self.state.size, self._shuffle, self.state.revisions_of(number)
            _PASSES[name] = found = _PASSES.get(name) or Pass(*name)
            self._passes = dict([*self._passes.items()][-2:]) | {number: found}
        return self._passes[number]

    def left_in_pass(self, number: int) -> int:
        """The draws to the end of this pass, which is the current one or has just ended."""
        return self._live_from(number, self.state.drawn - number * self.state.size)

    def after(self, draws: int) -> SourceState:
        """The source's state after so many draws."""
        state, drawn = self.state, self._drawn_after(draws)
        # A pass that has just ended can still gain samples, if its epoch goes on.
        is_over = state.revisions and drawn > (state.revisions[0].pass_number + 1) * state.size
        return state._replace(drawn=drawn, revisions=() if is_over else state.revisions)

    def samples(self, draws: range) -> np.ndarray:
        """The sample that each of these draws takes."""
        state, start, stop = self.state, self._drawn_after(draws.start), self._drawn_after(draws.stop)
        number, slot = divmod(start, state.size)
        revised = min(stop - start, state.size - slot) if state.revisions_of(number) else 0
        pieces = [self.pass_of(number).samples(np.arange(slot, slot + revised))] if revised else []
        if rest := range(start + revised, stop):
            plain = Draws(self._key, state.size, rest)
            pieces.append(shuffle_ranges([plain]) if self._shuffle else np.arange(rest.start, rest.stop) % state.size)
        found = np.concatenate(pieces)
        if not state.excluded:
            return found
        excluded = np.frombuffer(state.excluded, np.int64)
        return found[excluded.take(excluded.searchsorted(found), mode="clip") != found]

    def draws_of(self, sample: int, draws: range) -> Iterator[int]:
        """Those of these draws that take the sample. It costs one look-up for each pass."""
        state, start, stop = self.state, self._drawn_after(draws.start), self._drawn_after(draws.stop)
        if sample in np.frombuffer(state.excluded, np.int64):
            return
        for number in range(start // state.size, -(-stop // state.size)):
            slot = self.pass_of(number).slots(np.array([sample])).item()
            if slot >= 0 and start <= number * state.size + slot < stop:
                yield self._live_before(number * state.size + slot) - self._live_before(state.drawn)

    def _live_before(self, drawn: int) -> int:
        """A count that grows by one with each slot that is not excluded, and by `live` with each pass."""
        number, slot = divmod(drawn, self.state.size)
        return (number + 1) * self.state.live - self._live_from(number, slot)

    def _live_from(self, number: int, slot: int) -> int:
        taken = self._taken(number).places
        return self.state.size - slot - len(taken) + int(taken.searchsorted(slot))

    def _drawn_after(self, draws: int) -> int:
        state = self.state
        if not (state.excluded and state.live):
            return state.drawn + draws
        number, done = divmod(self._live_before(state.drawn) + draws, state.live)
        if not done or (not draws and number == state.drawn // state.size):
            return max(number * state.size, state.drawn)
        # Counted from the pass's end, since a revised pass has no first slots.
        taken = self._taken(number)
        free = state.size - len(taken.places) - state.live + done
        return number * state.size + int(taken.free_place(np.array(free)))

    def _taken(self, number: int) -> Taken:
        return self.pass_of(number).taken_by(self.state.excluded)


def samples_of_each(orders: Sequence[SourceOrder], draws: Sequence[range]) -> np.ndarray:
    """The samples of some draws of each source, source after source."""
    pairs = list(zip(orders, draws, strict=True))
    if not all(order._is_plain for order in orders):
        return np.concatenate([order.samples(own) for order, own in pairs])
    # Short ranges share one trip through the permutation.
    slots = [range(order.state.drawn + own.start, order.state.drawn + own.stop) for order, own in pairs]
    return shuffle_ranges([Draws(order._key, order.state.size, own) for order, own in zip(orders, slots, strict=True)])
