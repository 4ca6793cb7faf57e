"""All that code outside this package asks of a state, and the way to make a run's first one."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from aligner_data.errors import ConfigError
from aligner_data.order.budget import TokenBudget
from aligner_data.order.course import Course, Mix, Phase, Plan, shares_of
from aligner_data.order.record import Record, as_recorded
from aligner_data.order.schedule import Progress, StepSchedule
from aligner_data.order.source import SourceState
from aligner_data.order.state import DataState
from aligner_data.order.steps import Step, training_steps
from aligner_data.order.stream import stream_of


class TrainingSource(NamedTuple):
    """What a state records of a source."""

    size: int  # its samples to train on
    kept: str  # a digest of them
    entry: Mapping[str, Any]  # its content's digest, how it is read, and its hold-out


def first_state(
    *,
    seed: int,
    settings: Mapping[str, Any],
    sources: Mapping[str, TrainingSource],
    weights: Sequence[tuple[int, Mapping[str, Fraction]]],
    batch_sizes: Sequence[tuple[int, int]],
    last_batch: str,
    samples_per_epoch: int,
    budget: TokenBudget | None = None,
) -> DataState:
    """The state before a run's first step.

    `settings` is what a resume compares beside the sources, which include those that are never drawn. `weights` and
    `batch_sizes` start at 0 consumed samples. A `budget` takes the place of `batch_sizes`.
    """
    phases = tuple(Phase(start, shares_of(by_name)) for start, by_name in weights)
    sizes = ((0, 1),) if budget else tuple((start, size) for start, size in batch_sizes)
    schedule = StepSchedule(sizes, last_batch, samples_per_epoch, budget)
    mix = Mix({name: SourceState(sources[name].size, sources[name].kept) for name in sorted(sources)}, phases[0].shares)
    course = Course(Progress(), schedule, mix, phases, Plan(phases, samples_per_epoch))
    entries = {name: as_recorded(sources[name].entry) for name in sorted(sources)}
    return DataState(seed=seed, _record=Record(as_recorded(settings), entries, course))


class Timeline:
    """What a state has recorded, and what its run does next. Every answer is arithmetic, with no replay of steps.

    Steps that are counted in tokens need the samples' lengths, so ask about those through `Run.timeline`.
    """

    def __init__(self, state: DataState) -> None:
        self._state, self._course, self._at = state, state._record.course, state._progress
        self.settings, self.sources = state._record.settings, state._record.entries
        self.schedule = self._course.schedule

    @property
    def settings_in_force(self) -> dict[str, Any]:
        """What the state holds of the config, by key."""
        return {**self.settings, "rules_version": self._state.rules_version, "last_batch": self.schedule.last_batch}

    @property
    def batch_size(self) -> int | None:
        """The global batch size of the next step, or None under a token budget."""
        return None if self.schedule.budget else self.schedule.batch_size(self._at)

    @property
    def steps_left_in_epoch(self) -> int:
        """The steps to the end of the state's epoch: at least one."""
        return self._in_samples.steps_left_in_epoch(self._at)

    @property
    def drawn_sources(self) -> list[str]:
        """The sources that any phase draws, in the order of their names. A step's indices count through them."""
        return list(self._course.drawn_sources)

    @property
    def phases(self) -> list[Phase]:
        """The planned phases, past ones included, each with every source's share. There is at least one."""
        nothing = dict.fromkeys(self._course.mix.sources, Fraction(0))
        return [Phase(start, {**nothing, **shares}) for start, shares in self._course.phases]

    def kept(self, name: str) -> str:
        """The digest of the samples that the drawn source `name` trains on."""
        return self._course.drawn_sources[name].kept

    def steps(self) -> Iterator[Step]:
        """The steps from the state to the end of its epoch."""
        return training_steps(self._state, self._in_samples, stream_of(self._state))

    def skip(self, steps: int) -> DataState:
        """The state `steps` steps later. Raises a `ConfigError` beyond the end of the order."""
        at = self._in_samples.after(self._at, steps)
        if self._course.draw_at(at) >= 2**62:
            raise ConfigError(f"Step {at.step + 1} lies past the order's last sample, number 2^62. Use an earlier one.")
        return self._state._at(at)

    def at_consumed(self, consumed_samples: int) -> DataState:
        """The state of a run without changes after this many samples. Raises a `ConfigError` if no step ends there."""
        return self.skip(self._in_samples.at_consumed(consumed_samples).step - self._at.step)

    def reaching(self, consumed_samples: int) -> DataState:
        """The first state from this one on with at least so many samples, which is where a phase really starts."""
        return self._state._at(self._in_samples.reaching(self._at, consumed_samples))

    def total_steps(self, epochs: int) -> int:
        """The steps of a whole run of `epochs` epochs, following the recorded changes."""
        if not epochs:
            return 0
        record = self._state._record
        ends = [at.step for at in record.epoch_starts if at.epoch >= epochs][:1]
        for at, schedule, until in record.past:
            if epochs <= until.epoch:
                counted = until if schedule.budget else schedule.start_of_epoch(at, epochs)
                return min(*ends, counted.step, until.step)
        return ends[0] if ends else self._start_of_epoch(epochs)

    def steps_holding(self, name: str, index: int, last_step: int) -> list[int]:
        """The steps, from the next one to `last_step` and counted from 1, that hold a source's training sample.

        A step that holds it twice is listed twice.
        """
        course, schedule, found = self._course, self._in_samples, []
        ahead = range(max(0, last_step - self._at.step) + 1)

        def draws_before(steps: int) -> int:
            return course.draw_at(schedule.after(self._at, steps))

        for draw in stream_of(self._state).draws_of(name, index, draws_before(0), draws_before(ahead[-1])):
            at = schedule.after(self._at, bisect_right(ahead, draw, key=draws_before) - 1)
            if draw < course.draw_at(at) + schedule.real_samples(at):  # otherwise `drop` passed over it
                found.append(at.step + 1)
        return found

    def description(self) -> dict[str, Any]:
        """The state's rules, under labels for a message, so that the states of several ranks can be compared."""
        described = {"data.seed": self._state.seed, **{f"data.{key}": value for key, value in self.settings.items()}}
        described["the list of training sources"] = list(self.sources)
        plan = self._course.plan
        for name, source in self._course.mix.sources.items():
            entry = {**self.sources[name], "samples": source.size, "kept rows": source.kept}
            described |= {f"the {key} of source {name}": value for key, value in entry.items()}
            described[f"the weight of source {name}"] = str(plan.phases[0].shares.get(name, 0))
        return described | {
            "data.weight_schedule": [
                [start, {name: str(share) for name, share in shares.items()}] for start, shares in plan.phases[1:]
            ],
            "data.global_batch_size": self.schedule.batch_sizes[0][1],
            "data.global_batch_tokens": str(self.schedule.budget),
            "data.batch_size_schedule": [list(stage) for stage in self.schedule.batch_sizes[1:]],
            "data.last_batch": self.schedule.last_batch,
            "data.samples_per_epoch": plan.samples_per_epoch,
        }

    @property
    def _in_samples(self) -> StepSchedule:
        if self.schedule.budget:
            raise RuntimeError("These steps are counted in tokens, so their timeline must come from Run.timeline.")
        return self.schedule

    def _start_of_epoch(self, epoch: int) -> int:
        return self._in_samples.start_of_epoch(self._course.at, epoch).step
