"""All that code outside this package asks of a state, and the way to make a run's first one."""

import functools
import logging
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from aligner_data.errors import ConfigError
from aligner_data.order import resume, versions
from aligner_data.order.blend import Share
from aligner_data.order.change import Change, Phase
from aligner_data.order.schedule import Progress, StepSchedule
from aligner_data.order.state import DataState
from aligner_data.order.steps import Step, training_steps
from aligner_data.order.stream import Stream

logger = logging.getLogger("aligner_data")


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
    samples_per_epoch: int | None = None,
) -> DataState:
    """Make the state before a run's first step.

    Args:
        seed: The seed of the order.
        settings: What a resume compares beside the sources, as JSON values. Here and in the sources' entries, a key
            that format 1 lacks is left out if it is None or has the value that gives the old behaviour.
        sources: Every training source by name, including those that are never drawn.
        weights: For each phase, the consumed samples at which it starts and the sources' weights. The starts rise
            from 0. A source that a phase leaves out has the weight 0.
        batch_sizes: Pairs of consumed samples and global batch size, rising from 0 samples.
        last_batch: `drop`, `pad` or `carry`.
        samples_per_epoch: The draws of an epoch. The default is all samples of the sources that any phase draws.

    Returns:
        The state at step 0.
    """
    names, phases = sorted(sources), []
    for start, by_name in weights:
        total = sum(by_name.values())
        phases.append(Phase(start, {name: Fraction(by_name[name], total) for name in names if by_name.get(name)}))
    mix = tuple(
        Share(name, sources[name].size, phases[0].shares.get(name, Fraction(0)), kept=sources[name].kept)
        for name in names
    )
    drawn = {name for phase in phases for name in phase.shares}
    samples_per_epoch = samples_per_epoch or sum(sources[name].size for name in drawn)
    schedule = StepSchedule(tuple((start, size) for start, size in batch_sizes), last_batch, samples_per_epoch)
    return DataState(
        seed=seed,
        _changes=(Change(Progress(), 0, schedule, mix, phases=tuple(phases) if len(phases) > 1 else ()),),
        _settings=versions.without_old_values(settings, versions.FORMAT_1_SETTINGS),
        _sources={
            name: versions.without_old_values(sources[name].entry, versions.FORMAT_1_SOURCE_KEYS) for name in names
        },
    )


class Timeline:
    """What a state has recorded, and what its run does next. Every answer is arithmetic, with no replay of steps.

    Args:
        state: The state to ask about.

    Attributes:
        settings: The settings that a resume compares.
        sources: The entry of every source that the run has ever had, by name.
        schedule: The batch sizes, `last_batch` and `samples_per_epoch` that are in force.
    """

    def __init__(self, state: DataState) -> None:
        self._state, self._change, self._at = state, state._changes[-1], state._progress
        self.settings, self.sources, self.schedule = state._settings, state._sources, self._change.schedule

    @property
    def settings_in_force(self) -> dict[str, Any]:
        """What the state holds of the config, by key."""
        return {**self.settings, "rules_version": self._state.rules_version, "last_batch": self.schedule.last_batch}

    @property
    def batch_size(self) -> int:
        """The global batch size of the next step."""
        return self.schedule.batch_size(self._at)

    @property
    def steps_left_in_epoch(self) -> int:
        """The steps to the end of the state's epoch: at least one."""
        return self.schedule.steps_left_in_epoch(self._at)

    @property
    def drawn_sources(self) -> list[str]:
        """The sources that any phase draws, in the order of their names. A step's indices count through them."""
        return list(self._change.drawn_sources)

    @property
    def phases(self) -> list[Phase]:
        """The planned phases, past ones included, each with every source's share. There is at least one."""
        nothing = {source.name: Fraction(0) for source in self._change.mix}
        return [Phase(start, {**nothing, **shares}) for start, shares in self._change.plan]

    def kept(self, name: str) -> str:
        """The digest of the samples that the drawn source `name` trains on."""
        return self._change.drawn_sources[name].kept

    def counts(self) -> dict[str, int]:
        """How often each source has been drawn so far, including the draws that `drop` passed over."""
        blend, draws = self._stream().blend_before(self._change.draw_at(self._at))
        return {source.name: source.drawn for source in blend.mix} | blend.counts(draws)

    def steps(self) -> Iterator[Step]:
        """The steps from the state to the end of its epoch."""
        return training_steps(self._state, self._stream())

    def skip(self, steps: int) -> DataState:
        """The state `steps` steps later. Raises a `ConfigError` beyond the end of the order."""
        at = self.schedule.after(self._at, steps)
        if self._change.draw_at(at) >= 2**62:
            raise ConfigError(f"Step {at.step + 1} lies past the order's last sample, number 2^62. Use an earlier one.")
        return self._state._at(at)

    def at_consumed(self, consumed_samples: int) -> DataState:
        """The state of a run without changes after this many samples. Raises a `ConfigError` if no step ends there."""
        return self.skip(self.schedule.at_consumed(consumed_samples).step - self._at.step)

    def reaching(self, consumed_samples: int) -> DataState:
        """The first state from this one on with at least so many samples, which is where a phase really starts."""
        return self._state._at(self.schedule.reaching(self._at, consumed_samples))

    def total_steps(self, epochs: int) -> int:
        """The steps of a whole run of `epochs` epochs, following the recorded changes."""
        changes = self._state._changes
        ends = [change.schedule.start_of_epoch(change.at, epochs).step for change in changes]
        return next((end for end, later in zip(ends, changes[1:], strict=False) if end <= later.at.step), ends[-1])

    def steps_holding(self, name: str, index: int, last_step: int) -> list[int]:
        """Find the steps that hold one sample.

        Args:
            name: The sample's source.
            index: The sample's place among those that the source trains on.
            last_step: The last step to search. The search starts at the state's next step.

        Returns:
            The steps, counted from 1 and rising. A step that holds the sample twice is listed twice.
        """
        change, schedule, found = self._change, self.schedule, []
        ahead = range(max(0, last_step - self._at.step) + 1)

        def draws_before(steps: int) -> int:
            return change.draw_at(schedule.after(self._at, steps))

        for draw in self._stream().draws_of(name, index, draws_before(0), draws_before(ahead[-1])):
            at = schedule.after(self._at, bisect_right(ahead, draw, key=draws_before) - 1)
            if draw < change.draw_at(at) + schedule.real_samples(at):  # otherwise `drop` passed over it
                found.append(at.step + 1)
        return found

    def differences(self, current: DataState) -> list[str]:
        """How `current`, the first state of a configuration, differs from the state's rules. Empty if it does not."""
        return [difference.text for difference in resume.differences(self._state, current)]

    def resume(self, current: DataState, *, accept_changes: bool) -> DataState:
        """Carry the state over to a configuration, and log whatever changed.

        Args:
            current: The first state of that configuration, made with the saved run's hold-out cutoffs.
            accept_changes: Whether `on_change` is `continue`.

        Returns:
            The state itself if nothing differs, and otherwise one that has recorded the change.

        Raises:
            ResumeError: Something differs that may not.
        """
        state = resume.resume(self._state, current, accept_changes=accept_changes)
        if state is not self._state:
            logger.warning("Resuming after step %d with changes: %s.", state.step, "; ".join(state._changes[-1].what))
            for risk in resume.hold_out_risks(self._state, current):
                logger.warning(risk)
        return state

    def description(self) -> dict[str, Any]:
        """The state's rules, under labels for a message, so that the states of several ranks can be compared."""
        described = {"data.seed": self._state.seed, **{f"data.{key}": value for key, value in self.settings.items()}}
        described["the list of training sources"] = list(self.sources)
        for source in self._change.mix:
            entry = {**self.sources[source.name], "samples": source.size, "kept rows": source.kept}
            described |= {f"the {key} of source {source.name}": value for key, value in entry.items()}
            described[f"the weight of source {source.name}"] = str(source.share)
        return described | {
            "data.weight_schedule": [
                [start, {name: str(share) for name, share in shares.items()}]
                for start, shares in self._change.phases[1:]
            ],
            "data.global_batch_size": self.schedule.batch_sizes[0][1],
            "data.batch_size_schedule": [list(stage) for stage in self.schedule.batch_sizes[1:]],
            "data.last_batch": self.schedule.last_batch,
            "data.samples_per_epoch": self.schedule.samples_per_epoch,
        }

    def _stream(self) -> Stream:
        return _stream(self._change, self._state.seed, self.settings["shuffle"])


@functools.lru_cache(maxsize=4)
def _stream(change: Change, seed: int, shuffle: bool) -> Stream:
    return Stream(change, seed=seed, shuffle=shuffle)
