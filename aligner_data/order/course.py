"""What a run draws from its last change on: the sources, their shares in each phase, and the batch sizes."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from aligner_data.order.schedule import Progress, StepSchedule
from aligner_data.order.source import SourceState

Shares = Mapping[str, Fraction]  # in the order of the names, and without shares of 0


class Phase(NamedTuple):
    """The sources' shares, from the first step that starts with at least `start` consumed samples."""

    start: int
    shares: Shares


class Plan(NamedTuple):
    """What a config asks for, which is what a resume compares. Excluded rows make the course differ from it."""

    phases: tuple[Phase, ...]
    samples_per_epoch: int


class Detour(NamedTuple):
    """Some draws of another blend. After a change, they give each source what is left of its pass."""

    shares: Shares
    first_draw: int
    draws: int


class Mix(NamedTuple):
    """A place in the stream: the `detours` come next, and then the blend of `shares` from its draw `draw` on."""

    sources: Mapping[str, SourceState]  # all that the run has ever had
    shares: Shares
    draw: int = 0
    detours: tuple[Detour, ...] = ()


@dataclass(frozen=True)
class Course:
    """The order from `at` on. `phases` is the whole weight schedule, past phases included."""

    at: Progress
    schedule: StepSchedule
    mix: Mix = field(hash=False)
    phases: tuple[Phase, ...] = field(hash=False)
    plan: Plan = field(hash=False)

    @cached_property
    def checksum(self) -> int:
        """Tells apart the batches of runs that have other rows or shares."""
        parts = [f"{source.kept} {source.drawn} {zlib.crc32(source.excluded)}" for source in self.mix.sources.values()]
        parts += [f"{phase.start} {name} {share}" for phase in self.phases for name, share in phase.shares.items()]
        return zlib.crc32(f"{self.at.step} {self.schedule.budget} {' '.join(parts)}".encode())

    @cached_property
    def drawn_sources(self) -> dict[str, SourceState]:
        """The sources that any phase of the plan draws, in the order of their names."""
        names = {name for phase in self.plan.phases for name in phase.shares}
        return {name: self.mix.sources[name] for name in sorted(names)}

    def draw_at(self, at: Progress) -> int:
        """The draws from the course's start to `at`, with those that `drop` passed over."""
        return self.schedule.draws_between(self.at, at)


def shares_of(weights: Mapping[str, Fraction | int]) -> Shares:
    """The weights divided by their sum."""
    total = sum(weights.values())
    return {name: Fraction(weights[name], total) for name in sorted(weights) if weights[name]}


def shares_at(phases: tuple[Phase, ...], at: Progress) -> Shares:
    """The shares of the step that starts at `at`."""
    return next(phase.shares for phase in reversed(phases) if phase.start <= at.consumed_samples)
