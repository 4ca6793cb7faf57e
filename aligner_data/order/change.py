"""The rules of a run's order: the sources, their shares in each phase, and the batch sizes."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from aligner_data.order.blend import Mix, Share
from aligner_data.order.schedule import Progress, StepSchedule


class Phase(NamedTuple):
    """The sources' shares, from the first step that starts with at least `start` consumed samples."""

    start: int
    shares: Mapping[str, Fraction]


@dataclass(frozen=True)
class Change:
    """The rules that hold from `at` until the next change. A run's first change is its start.

    Attributes:
        at: Where the change was made.
        draw: The draws that `mix` had made by then.
        schedule: How the stream is cut into steps and epochs.
        mix: Every source, with its share at `at`.
        what: What differed from the rules before, in words.
        phases: The whole weight schedule, past phases included, without shares of 0. Empty if there is none.
    """

    at: Progress
    draw: int
    schedule: StepSchedule
    mix: Mix
    what: tuple[str, ...] = ()
    phases: tuple[Phase, ...] = field(default=(), hash=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Change, tuple(getattr(self, each.name) for each in fields(self))

    def __setstate__(self, values: list[Any]) -> None:
        # Only the first release's pickles come here. They hold a list of these five fields and then the checksum.
        vars(self).update(zip(("at", "draw", "schedule", "mix", "what"), values, strict=False))

    @cached_property
    def checksum(self) -> int:
        """Tells apart the batches of runs that have other rows or shares."""
        parts = [f"{source.kept} {source.share}" for source in self.mix]
        parts += [f"{phase.start} {name} {share}" for phase in self.phases for name, share in phase.shares.items()]
        return zlib.crc32(" ".join(parts).encode())

    @cached_property
    def plan(self) -> tuple[Phase, ...]:
        """The phases. Without a weight schedule there is one."""
        return self.phases or (Phase(0, shares_of(self.mix)),)

    @cached_property
    def drawn_sources(self) -> dict[str, Share]:
        """The sources that any phase draws, in the order of their names."""
        return {each.name: each for each in self.mix if any(each.name in phase.shares for phase in self.plan)}

    def shares_at(self, at: Progress) -> Mapping[str, Fraction]:
        """The shares of the step that starts at `at`."""
        return next(phase.shares for phase in reversed(self.plan) if phase.start <= at.consumed_samples)

    def draw_at(self, at: Progress) -> int:
        """The draws before `at`, counted as `draw` is, with those that `drop` passed over."""
        return self.draw + self.schedule.draws_between(self.at, at)


def shares_of(mix: Mix) -> dict[str, Fraction]:
    """The shares that are not 0, by source."""
    return {source.name: source.share for source in mix if source.share}
