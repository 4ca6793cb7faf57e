"""All that a state holds beside its position, and the JSON text in which format 3 stores that."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from aligner_data.order.budget import TokenBudget
from aligner_data.order.course import Course, Detour, Mix, Phase, Plan, Shares
from aligner_data.order.passes import Revision
from aligner_data.order.schedule import Progress, StepSchedule
from aligner_data.order.source import SourceState

# What a setting or a source's key means when it is left out. Any other is None then. A new key gets the value that
# keeps saved runs as they are.
WHEN_ABSENT: dict[str, Any] = {
    "rules_version": 1,
    "match_inference": False,
    "hold_out_by": "row",
    "validation_by_source": False,
    "weight_by": "samples",
    "encoding": "utf-8",
    "passes": 1,
}


class PastCourse(NamedTuple):
    """The steps of an earlier course in which an epoch ended."""

    at: Progress
    schedule: StepSchedule
    until: Progress


@dataclass(frozen=True)
class Record:
    """What a resume compares, the order from the last change on, and what became of the earlier ones."""

    settings: Mapping[str, Any] = field(hash=False)
    entries: Mapping[str, Mapping[str, Any]] = field(hash=False)  # of every source that the run has ever had
    course: Course
    past: tuple[PastCourse, ...] = field(default=(), hash=False)
    changes: tuple[tuple[int, str], ...] = field(default=(), hash=False)  # the step, and what changed after it
    epoch_starts: tuple[Progress, ...] = ()  # under a token budget, where no arithmetic finds them again

    def turned_to(self, course: Course) -> "Record":
        """The record with a new course. The old one leaves a trace only if an epoch ended in it."""
        old = self.course
        ended = (PastCourse(old.at, old.schedule, course.at),) if course.at.epoch > old.at.epoch else ()
        return replace(self, course=course, past=self.past + ended)

    @cached_property
    def text(self) -> str:
        """The record as JSON."""
        course, mix = self.course, self.course.mix
        stored = {
            "settings": self.settings,
            "sources": self.entries,
            "changes": self.changes,
            "past": [[each.at, _schedule_json(each.schedule), each.until] for each in self.past],
            "epoch_starts": self.epoch_starts,
            "at": course.at,
            "schedule": _schedule_json(course.schedule),
            "plan": course.plan,
            "phases": course.phases,
            "places": {name: _source_json(source) for name, source in mix.sources.items()},
            "blend": [mix.shares, mix.draw],
            "detours": mix.detours,
        }
        return json.dumps(stored, sort_keys=True, separators=(",", ":"), default=_as_text)

    @classmethod
    def from_text(cls, text: str) -> "Record":
        """The inverse of `text`."""
        stored = json.loads(text)
        (shares, draw), (planned, samples_per_epoch) = stored["blend"], stored["plan"]
        sources = {name: _source(**each) for name, each in stored["places"].items()}
        detours = tuple(Detour(_shares(own), first, draws) for own, first, draws in stored["detours"])
        course = Course(
            at=Progress(*stored["at"]),
            schedule=_schedule(**stored["schedule"]),
            mix=Mix(sources, _shares(shares), draw, detours),
            phases=_phases(stored["phases"]),
            plan=Plan(_phases(planned), samples_per_epoch),
        )
        past = tuple(PastCourse(Progress(*at), _schedule(**own), Progress(*until)) for at, own, until in stored["past"])
        changes = tuple((step, what) for step, what in stored["changes"])
        epoch_starts = tuple(Progress(*at) for at in stored["epoch_starts"])
        return cls(stored["settings"], stored["sources"], course, past, changes, epoch_starts)


def as_recorded(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of settings, or of a source's entry, in plain JSON types and without the keys that say nothing."""
    plain = json.loads(json.dumps(values, sort_keys=True))
    return {key: value for key, value in plain.items() if value not in (None, WHEN_ABSENT.get(key))}


def _schedule_json(schedule: StepSchedule) -> dict[str, Any]:
    return {key: getattr(schedule, key) for key in ("batch_sizes", "last_batch", "samples_per_epoch", "budget")}


def _schedule(batch_sizes: list[list[int]], last_batch: str, samples_per_epoch: int, budget: Any) -> StepSchedule:
    sizes = tuple((start, size) for start, size in batch_sizes)
    return StepSchedule(sizes, last_batch, samples_per_epoch, budget and TokenBudget(*budget))


def _source_json(source: SourceState) -> dict[str, Any]:
    return {key: value for key, value in source._asdict().items() if value}


def _source(*, revisions: Any = (), excluded: str = "", excluded_rows: str = "", **numbers: Any) -> SourceState:
    revised = tuple(Revision._make([*head, _numbers(runs), _numbers(returned)]) for *head, runs, returned in revisions)
    return SourceState(**numbers, revisions=revised, excluded=_numbers(excluded), excluded_rows=_numbers(excluded_rows))


def _phases(stored: list[Any]) -> tuple[Phase, ...]:
    return tuple(Phase(start, _shares(shares)) for start, shares in stored)


def _shares(stored: Mapping[str, str]) -> Shares:
    return {name: Fraction(share) for name, share in stored.items()}


def _as_text(value: Fraction | bytes) -> str:
    """A share as a fraction. 64-bit numbers as their differences, with all lowest bytes first, which compress well."""
    if not isinstance(value, bytes):
        return str(value)
    differences = np.diff(np.frombuffer(value, np.int64), prepend=0).astype("<i8")
    planes = differences.view(np.uint8).reshape(-1, 8).T.tobytes()
    return base64.b64encode(zlib.compress(planes)).decode() if value else ""


def _numbers(text: str) -> bytes:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)) if text else b"", np.uint8).reshape(8, -1)
    return np.frombuffer(planes.T.tobytes(), "<i8").cumsum(dtype=np.int64).tobytes()
