"""The course that follows a change: which blend comes next, and how much is left of the epoch."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from aligner_data.errors import ConfigError, NoStepFitsError
from aligner_data.order.course import Course, Detour, Mix, Phase, Plan, Shares, shares_at, shares_of
from aligner_data.order.permutation import hash_at, stream_key
from aligner_data.order.source import SourceOrder, SourceState
from aligner_data.order.state import DataState
from aligner_data.order.stream import Stream, stream_of


class Sizing(NamedTuple):
    """What in a config's plan follows from the sources' sizes."""

    passes: Mapping[str, Fraction] | None = None  # over each source in an epoch, if those decide the shares
    has_fixed_epoch: bool = True

    def plan_for(self, plan: Plan, sizes: Mapping[str, int]) -> Plan:
        """The plan for other sizes of its sources. A source of size 0 leaves its share to the others."""
        if self.passes is None:
            weights = [{name: share * bool(sizes[name]) for name, share in each.shares.items()} for each in plan.phases]
        else:
            sizes = {name: draws_in_epoch(size, self.passes.get(name, Fraction(1))) for name, size in sizes.items()}
            weights = [{name: Fraction(size) for name, size in sizes.items()}]
        phases = tuple(Phase(phase.start, shares_of(own)) for phase, own in zip(plan.phases, weights, strict=False))
        return Plan(phases, plan.samples_per_epoch if self.has_fixed_epoch else sum(sizes.values()))

    def counts_passes(self, course: Course) -> bool:
        """Whether an epoch of this course is so many passes over each source, as one of the config's is."""
        sizes = {name: source.size for name, source in course.drawn_sources.items()}
        return self.passes is not None and not self.has_fixed_epoch and self.plan_for(course.plan, sizes) == course.plan


def draws_in_epoch(size: int, passes: Fraction) -> int:
    """A source's draws in an epoch, in a blend without weights."""
    return max(round(size * passes), int(size * passes > 0))


class Turn:
    """The place of `state`, where a run leaves its course.

    With `restart`, a change of the blend starts the epoch's count again, also where an epoch is counted in passes.
    """

    def __init__(self, state: DataState, sizing: Sizing, *, restart: bool = False) -> None:
        record = state._record
        if sizing.passes is not None:  # a source that is being removed is no longer in the config
            saved = {name: Fraction(str(entry.get("passes", 1))) for name, entry in record.entries.items()}
            sizing = sizing._replace(passes=saved | {name: passes for name, passes in sizing.passes.items() if passes})
        self._before, self._at, self._sizing = record.course, state._progress, sizing
        self._seed, self._shuffle, self._restart = state.seed, record.settings["shuffle"], restart
        self.mix = stream_of(state).mix_at(record.course.draw_at(self._at))
        self._stream = Stream(self.mix, seed=self._seed, shuffle=self._shuffle)
        self.counts_passes = not restart and sizing.counts_passes(record.course)

    def order_of(self, name: str, state: SourceState | None = None) -> SourceOrder:
        """The source's order from here on, as it was or from another state."""
        return SourceOrder(name, state, seed=self._seed, shuffle=self._shuffle) if state else self._stream.orders[name]

    def pass_number(self, name: str) -> int:
        """The source's current pass. One that has ended stays current while the other sources finish the epoch."""
        source = self.mix.sources[name]
        is_waiting = self.counts_passes and name in self._before.drawn_sources and not self._due[name]
        return max(0, source.drawn - is_waiting) // source.size

    def course(self, wanted: Course, changed: Mapping[str, SourceState]) -> Course:
        """The course with the plan and the batch sizes of `wanted`, in which these sources have new states."""
        before, at, old = self._before, self._at, self.mix
        sources = dict(sorted({**old.sources, **changed}.items()))
        phases, length = self._sizing.plan_for(wanted.plan, {name: sources[name].live for name in wanted.drawn_sources})
        if not all(phase.shares for phase in phases):
            raise ConfigError("Without the excluded rows, there is nothing left to train on. Exclude fewer, or stop.")
        schedule, shares = replace(wanted.schedule, samples_per_epoch=length), shares_at(phases, at)
        if schedule.last_batch == "drop" and (largest := max(size for _, size in schedule.batch_sizes)) > length:
            raise NoStepFitsError(
                f"Without the excluded rows an epoch has {length} samples, so data.last_batch=drop leaves no step "
                f"of {largest}. Exclude fewer, or use last_batch=pad or carry."
            )
        is_edited = any(sources[name] != old.sources[name] for name in old.shares)
        # The draws that `drop` passes over still belong to the blend of the step before.
        mix = ending = old._replace(sources=sources)
        if shares == old.shares and not is_edited:
            mix = ending = mix._replace(detours=old.detours if len(phases) == 1 else ())
        elif self.counts_passes:
            left = {name: self._left_in_epoch(name, sources[name]) for name in shares}
            mix = ending = Mix(sources, shares, 0, self._detours(left, shares))
            at = at._replace(offset=max(0, length - sum(left.values())))
        elif is_edited and not self._restart and before.drawn_sources.keys() == wanted.drawn_sources.keys():
            mix = ending = Mix(sources, shares, old.draw if shares == old.shares else self._any_draw(2**32))
        else:
            mix = Mix(sources, shares)
            at = at if len(phases) > 1 or len(before.phases) > 1 else at._replace(offset=0)
        if at.offset >= length:
            at = at._replace(epoch=at.epoch + 1, offset=0)
        settled = schedule.settle(at)
        if passed_over := schedule.draws_between(at, settled):
            ending = ending if all(sources[name].live for name in ending.shares) else mix
            moved = Stream(ending, seed=self._seed, shuffle=self._shuffle).mix_at(passed_over)
            mix = moved if ending is mix else mix._replace(sources=moved.sources)
        return Course(settled, schedule, mix, phases, wanted.plan)

    @cached_property
    def _due(self) -> Mapping[str, int]:
        """The draws that each source would have had in the rest of the epoch."""
        return self._stream.counts(self._before.schedule.samples_per_epoch - self._at.offset)

    def _left_in_epoch(self, name: str, source: SourceState) -> int:
        """The rest of the source's pass as it is now, and as many further passes as were due."""
        order = self.order_of(name, source)
        if name not in self._before.drawn_sources:
            whole = draws_in_epoch(source.live, (self._sizing.passes or {}).get(name, Fraction(1)))
            return max(0, whole - source.live + order.left_in_pass(source.drawn // source.size))
        old, number, due = self.order_of(name), self.pass_number(name), self._due[name]
        then, now = old.left_in_pass(number), order.left_in_pass(number)
        if due < then:
            return round(Fraction(due * now, then))
        return now + round(Fraction((due - then) * source.live, max(1, old.state.live)))

    def _detours(self, left: Mapping[str, int], shares: Shares) -> tuple[Detour, ...]:
        """A blend that gives each source just what it has left, entered at a random draw and gone through once."""
        if (total := sum(left.values())) == 0 or shares_of(left) == shares:
            return ()
        first = self._any_draw(total)
        detours = Detour(shares_of(left), first, total - first), Detour(shares_of(left), 0, first)
        return detours if first else detours[:1]

    def _any_draw(self, below: int) -> int:
        """A blend's first draws go to its large sources, so one that began anew at every step would starve the rest."""
        return hash_at(stream_key("turn", self._seed), self._at.step) % below
