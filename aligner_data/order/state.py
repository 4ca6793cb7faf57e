"""The one small value that the trainer owns, and its stored form."""

import copy
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from aligner_data.errors import ResumeError
from aligner_data.order.blend import Mix, Share
from aligner_data.order.permutation import ORDER_VERSION
from aligner_data.order.schedule import Progress, StepSchedule

FORMAT_VERSION = 1


class StepSpan(NamedTuple):
    """The part of the stream that one training step takes."""

    seed: int
    changes: int
    rows: int  # a checksum of the mix
    step: int  # steps before this one
    first_draw: int
    samples: int


class _Step(Protocol):
    @property
    def span(self) -> tuple[int, ...] | None: ...


@dataclass(frozen=True, slots=True)
class Change:
    """The rules that hold from `at` until the next change. A run's first change is its start."""

    at: Progress
    draw: int  # the mix's draws before `at`
    pace: StepSchedule
    mix: Mix
    what: tuple[str, ...] = ()
    checksum: int = field(init=False)

    def __post_init__(self) -> None:
        text = " ".join(f"{source.kept} {source.share}" for source in self.mix)
        object.__setattr__(self, "checksum", zlib.crc32(text.encode()))

    def draw_at(self, at: Progress) -> int:
        """The mix's draws before `at`, with those that `drop` passed over."""
        return self.draw + (at.epoch - self.at.epoch) * self.pace.samples_per_epoch + at.offset - self.at.offset


@dataclass(frozen=True, slots=True, kw_only=True)
class DataState:
    """Where a run stands in its data. It is the same on every rank. Get one from a `DataModule`."""

    step: int = 0
    consumed_samples: int = 0
    epoch: int = 0
    seed: int
    validation_runs: int = 0
    _offset: int = field(default=0, repr=False)
    _changes: tuple[Change, ...] = field(repr=False)
    _settings: Mapping[str, Any] = field(repr=False, hash=False)
    _sources: Mapping[str, Mapping[str, Any]] = field(repr=False, hash=False)

    def advance(self, batch: _Step) -> "DataState":
        """The state after training on `batch`, which must be this state's next one."""
        if batch.span is None:
            raise ResumeError(
                "This batch is not a training step. After a validation run, call state.advance_validation() instead."
            )
        if batch.span != self._span_at(self._progress):
            step = StepSpan(*batch.span).step
            found = f"step {step + 1}" if step != self.step else "a step of another run"
            raise ResumeError(
                f"The state's next step is {self.step + 1}, but this batch is {found}. Write `state = "
                "state.advance(batch)` once for each batch, and build a new loader after skip() or restore()."
            )
        return self._at(self._changes[-1].pace.after_one(self._progress))

    def advance_validation(self) -> "DataState":
        """The state after a validation run, which gives the next run another order."""
        return replace(self, validation_runs=self.validation_runs + 1)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON types, for a checkpoint. `DataModule.restore` reads them."""
        changes = []
        for number, change in enumerate(self._changes):
            record: dict[str, Any] = {
                **change.at._asdict(),
                "draw": change.draw,
                "schedule": [list(stage) for stage in change.pace.batch_sizes],
                "last_batch": change.pace.last_batch,
                "samples_per_epoch": change.pace.samples_per_epoch,
                "what": list(change.what),
            }
            if number == 0 or change.mix != self._changes[number - 1].mix:
                record["mix"] = [{**source._asdict(), "share": str(source.share)} for source in change.mix]
            changes.append(record)
        return {
            "format_version": FORMAT_VERSION,
            "order_version": ORDER_VERSION,
            **self._progress._asdict(),
            "validation_runs": self.validation_runs,
            "seed": self.seed,
            "settings": copy.deepcopy(self._settings),
            "sources": copy.deepcopy(self._sources),
            "changes": changes,
        }

    @property
    def _progress(self) -> Progress:
        return Progress(self.step, self.consumed_samples, self.epoch, self._offset)

    def _at(self, at: Progress) -> "DataState":
        return replace(self, step=at.step, consumed_samples=at.consumed_samples, epoch=at.epoch, _offset=at.offset)

    def _span_at(self, at: Progress) -> StepSpan:
        change = self._changes[-1]
        return StepSpan(
            self.seed, len(self._changes), change.checksum, at.step, change.draw_at(at), change.pace.real_samples(at)
        )


def read_state(saved: Mapping[str, Any]) -> DataState:
    """The inverse of `DataState.to_dict`. It refuses a mapping whose numbers no run could have written."""
    fix = "Pass the mapping that state.to_dict() returned, whole and unedited."
    if not isinstance(saved, Mapping) or "format_version" not in saved:
        raise ResumeError(f"This is not a saved data state: it has no format_version. {fix}")
    try:
        for key, known in (("format_version", FORMAT_VERSION), ("order_version", ORDER_VERSION)):
            if _count(saved, key) > known:
                raise ResumeError(
                    f"This data state has {key} {saved[key]}, and this aligner-data reads up to {known}. "
                    "A newer release saved it: upgrade aligner-data."
                )
        state = DataState(
            seed=int(saved["seed"]),
            validation_runs=_count(saved, "validation_runs"),
            _changes=_read_changes(saved["changes"]),
            _settings=dict(saved["settings"]),
            _sources={name: dict(source) for name, source in saved["sources"].items()},
        )._at(_read_progress(saved))
        last = state._changes[-1]
        if lost := sorted({source.name for source in last.mix} - state._sources.keys()):
            raise ValueError(f"it lacks the entry of source {lost[0]}")
        if last.pace.after(last.at, state.step - last.at.step) != state._progress:
            raise ValueError("its step, consumed_samples, epoch and offset do not agree")
    except ResumeError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ResumeError(f"This data state is damaged: {cause}. {fix} To move a state, use data.skip().") from error
    return state


def _count(record: Mapping[str, Any], key: str) -> int:
    if type(record[key]) is not int or record[key] < 0:
        raise ValueError(f"its {key} is {record[key]!r}, not a count")
    return int(record[key])


def _read_progress(record: Mapping[str, Any]) -> Progress:
    return Progress(*(_count(record, key) for key in Progress._fields))


def _read_changes(records: list[Mapping[str, Any]]) -> tuple[Change, ...]:
    changes: list[Change] = []
    for record in records:
        schedule = tuple((int(start), int(size)) for start, size in record["schedule"])
        pace = StepSchedule(schedule, record["last_batch"], _count(record, "samples_per_epoch"))
        if "mix" in record:
            mix = tuple(Share(**{**source, "share": Fraction(source["share"])}) for source in record["mix"])
        else:
            mix = changes[-1].mix
        changes.append(Change(_read_progress(record), _count(record, "draw"), pace, mix, tuple(record["what"])))
    return tuple(changes)
