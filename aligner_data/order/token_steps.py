"""Steps that are counted in tokens. Where one ends follows from the samples' lengths, and not from arithmetic.

Iterating reads only the next lengths. To count or skip steps takes an index: the samples of each step of an epoch.
"""

from collections.abc import Callable, Hashable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from aligner_data.errors import ConfigError
from aligner_data.order.budget import TokenBudget
from aligner_data.order.permutation import ORDER_VERSION, hash_at, permute, stream_key
from aligner_data.order.record import Record
from aligner_data.order.schedule import Progress
from aligner_data.order.state import DataState
from aligner_data.order.steps import Step
from aligner_data.order.stream import stream_of
from aligner_data.order.timeline import Timeline


class Lengths(Protocol):
    """The lengths of the samples that a step's indices count through, and a cache of what follows from them."""

    def of(self, indices: np.ndarray) -> np.ndarray:
        """A line for each sample, with a column for each of its sequences."""

    def step_ends(self, name: Hashable, key: Callable[[], object], sizes: Callable[[], list[int]]) -> np.ndarray:
        """0 and the running sum of `sizes()`. `name` finds it again in this process, and `key()` in the cache."""


class _Epoch(NamedTuple):
    """The steps from `start` to the end of its epoch. `ends[n]` is the samples of the first n."""

    start: Progress
    ends: np.ndarray

    @property
    def last_step(self) -> int:
        return self.start.step + len(self.ends) - 1


class TokenTimeline(Timeline):
    """The timeline of a state that has a token budget. Its `schedule` counts single draws."""

    def __init__(self, state: DataState, budget: TokenBudget, lengths: Lengths) -> None:
        super().__init__(state)
        self._budget, self._lengths = budget, lengths

    @property
    def steps_left_in_epoch(self) -> int:
        return self._epoch(self._state).last_step - self._at.step

    def steps(self) -> Iterator[Step]:
        state, rotation_key = self._state, stream_key("ranks", self._state.seed)
        for indices, passed_over in self._cut(state):
            span = (*state._span_at(state._progress)[:-1], len(indices), passed_over)
            rotation = hash_at(rotation_key, state.step)
            yield Step(indices, len(indices), state.consumed_samples, rotation, span, self._budget.packs)
            state = state._after_tokens(1, len(indices), passed_over)

    def skip(self, steps: int) -> DataState:
        goal = self._at.step + steps
        return self._walk(lambda state: state.step >= goal, lambda _: goal)

    def at_consumed(self, consumed_samples: int) -> DataState:
        found = self.reaching(consumed_samples)
        if found.consumed_samples != consumed_samples:
            raise ConfigError(
                f"consumed_samples={consumed_samples} is not the end of a step, so no run gets there with steps of "
                f"{self._budget}. Use {self.skip(found.step - 1 - self._at.step).consumed_samples} or "
                f"{found.consumed_samples}. Count real samples over all ranks; only a DataState survives a change."
            )
        return found

    def reaching(self, consumed_samples: int) -> DataState:
        return self._walk(
            lambda state: state.consumed_samples >= consumed_samples,
            lambda epoch: (
                epoch.start.step + int(epoch.ends.searchsorted(consumed_samples - epoch.start.consumed_samples))
            ),
        )

    def steps_holding(self, name: str, index: int, last_step: int) -> list[int]:
        state, found = self._state, []
        while state.step < last_step:
            start, ends = epoch = self._epoch(state)
            first, stop = self._course.draw_at(start), min(last_step, epoch.last_step)
            draws = first + int(ends[state.step - start.step]), first + int(ends[stop - start.step])
            own = [draw - first for draw in stream_of(state).draws_of(name, index, *draws)]
            found += (start.step + ends.searchsorted(own, "right")).tolist()
            state = self._moved(state, epoch, stop)
        return found

    def _start_of_epoch(self, epoch: int) -> int:
        return self._walk(lambda state: state.epoch >= epoch, lambda own: own.last_step).step

    def _walk(self, is_there: Callable[[DataState], bool], step_in: Callable[[_Epoch], int]) -> DataState:
        state = self._state
        while not is_there(state):
            epoch = self._epoch(state)
            state = self._moved(state, epoch, min(step_in(epoch), epoch.last_step))
        return state

    def _moved(self, state: DataState, epoch: _Epoch, step: int) -> DataState:
        samples = int(epoch.ends[step - epoch.start.step] - epoch.ends[state.step - epoch.start.step])
        rest = max(0, self.schedule.samples_per_epoch - state._offset - samples)
        return state._after_tokens(step - state.step, samples, rest if step == epoch.last_step else 0)

    def _epoch(self, state: DataState) -> _Epoch:
        """The index that holds the state's next step. All states of an epoch share the one from its start."""
        start = max([self._course.at, *state._record.epoch_starts[-1:]], key=lambda at: at.step)
        ends, done = self._ends_from(state._at(start)), state.step - start.step
        if done < len(ends) - 1 and start.offset + ends[done] == state._offset:
            return _Epoch(start, ends)
        return _Epoch(state._progress, self._ends_from(state))  # an upgrade has changed some lengths

    def _ends_from(self, start: DataState) -> np.ndarray:
        order = [ORDER_VERSION, start.seed, self.settings["shuffle"], *start._progress]
        return self._lengths.step_ends(
            (self._course, *order),
            lambda: [*order, Record({}, {}, self._course).text],
            lambda: [len(indices) for indices, _ in self._cut(start)],
        )

    def _cut(self, state: DataState) -> Iterator[tuple[np.ndarray, int]]:
        """Each step to the end of the epoch, with the draws that `drop` passes over after it."""
        budget, stream, first = self._budget, stream_of(state), self._course.draw_at(state._progress)
        left, last_batch = self.schedule.samples_per_epoch - state._offset, self.schedule.last_batch
        steps = budget.cut(
            lambda start, count: stream.indices(first + start, count),
            self._lengths.of,
            left,
            overrun=last_batch == "carry",
        )
        if last_batch != "drop":
            yield from ((indices, 0) for indices in steps)
            return
        smaller = budget._replace(packs=budget.packs - 1)
        for indices, following in pairwise(chain(steps, [np.empty(0, np.int64)])):
            left -= len(indices)
            if 0 < left == len(following) and smaller.fits(budget.costs(self._lengths.of(following))):
                yield indices, left
                return
            yield indices, 0


def timeline_of(state: DataState, lengths: Lengths) -> Timeline:
    """The timeline that can count the state's steps, be they of samples or of tokens."""
    budget = state._record.course.schedule.budget
    return TokenTimeline(state, budget, lengths) if budget else Timeline(state)


class TokenValidation:
    """A validation set that is cut into steps once, so that every run has as many. Runs take windows of those steps."""

    def __init__(self, *, name: str, rows: int, mode: str, seed: int, budget: TokenBudget, lengths: Lengths) -> None:
        self._key, self._rows, self._mode, self._packs = stream_key("validation", seed, name), rows, mode, budget.packs
        key = (ORDER_VERSION, self._key, mode == "none", budget)
        self._ends = lengths.step_ends(
            key, lambda: key, lambda: [*map(len, budget.cut(self._indices, lengths.of, rows))]
        )

    def __len__(self) -> int:
        return len(self._ends) - 1

    def steps(self, count: int, run: int) -> Iterator[Step]:
        """A run of `count` steps. The set's last step, which may be short, comes last."""
        run, numbers, done = run if self._mode == "fresh" else 0, np.arange(count), 0
        run_key = hash_at(self._key, run)
        if self._mode != "none":
            numbers = (run * count % len(self) + permute(run_key, count, numbers)) % len(self)
        for number in sorted(numbers.tolist(), key=lambda number: number == len(self) - 1):
            first, stop = self._ends[number : number + 2].tolist()
            indices = self._indices(first, stop - first)
            if self._mode != "none":
                indices = indices[permute(hash_at(run_key, number), len(indices), np.arange(len(indices)))]
            yield Step(indices, len(indices), done, hash_at(self._key, done), None, self._packs)
            done += len(indices)

    def _indices(self, first: int, count: int) -> np.ndarray:
        slots = np.arange(first, first + count)
        return slots if self._mode == "none" else permute(self._key, self._rows, slots)
