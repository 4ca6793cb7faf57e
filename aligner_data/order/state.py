"""The one small value that the trainer owns."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from aligner_data.errors import ResumeError
from aligner_data.order.permutation import ORDER_VERSION
from aligner_data.order.record import Record
from aligner_data.order.schedule import Progress

if TYPE_CHECKING:
    from aligner_data.batching.batch import Batch

FORMAT_VERSION = 3
_NUMBERS = ("format_version", "order_version", *Progress._fields, "validation_runs", "seed")


class StepSpan(NamedTuple):
    """The part of the stream that one training step takes."""

    seed: int
    changes: int
    rows: int  # a checksum of the mix
    step: int  # steps before this one
    first_draw: int
    samples: int


@dataclass(frozen=True, slots=True, kw_only=True)
class DataState:
    """Where a run stands in its data.

    A state never changes: its methods return a new one. It is the same on every rank, so any one rank can save it.
    Get one from `DataModule.initial_state`, `restore`, `skip`, `exclude` or `state_from_consumed_samples`.

    Attributes:
        step: The number of training steps that are done.
        consumed_samples: The samples in those steps, over all ranks and without filler.
        epoch: The epoch of the next step, counted from 0.
        seed: The seed of the order.
        validation_runs: How often `advance_validation` was called.

    Example:
        >>> state = data.initial_state()
        >>> for batch in data.train_dataloader(state):
        ...     train_on(batch)
        ...     state = state.advance(batch)
        >>> data.restore(state.to_dict()) == state
        True
    """

    step: int = 0
    consumed_samples: int = 0
    epoch: int = 0
    seed: int
    validation_runs: int = 0
    _offset: int = field(default=0, repr=False)
    _record: Record = field(repr=False)

    @property
    def rules_version(self) -> int:
        """The version of the defaults and row rules that the run began with, and keeps."""
        return int(self._record.settings.get("rules_version", 1))

    @property
    def changes(self) -> list[str]:
        """Each change that a resume has accepted, in words and oldest first, and then how many rows are excluded."""
        excluded = {name: len(each.excluded_rows) // 8 for name, each in self._record.course.mix.sources.items()}
        return [what for _, what in self._record.changes] + [
            f"{rows} row{'s' * (rows > 1)} of source {name} excluded" for name, rows in excluded.items() if rows
        ]

    def advance(self, batch: "Batch") -> "DataState":
        """Count one training step as done.

        Args:
            batch: The `Batch` that was trained on. It must be this state's next one.

        Returns:
            The state after that step. After an epoch's last step, its `epoch` is the next one.

        Raises:
            ResumeError: The batch is another step, belongs to another run, or is not a training step.
        """
        if batch.span is None:
            raise ResumeError(
                "This batch is not a training step. After a validation run, call state.advance_validation() instead."
            )
        at, schedule = self._progress, self._record.course.schedule
        # Under a token budget, only the batch knows how far its step goes.
        known = len(StepSpan._fields) - bool(schedule.budget)
        if batch.span[:known] != self._span_at(at)[:known]:
            step = batch.span[StepSpan._fields.index("step")]
            found = f"step {step + 1}" if step != self.step else "a step of another run"
            raise ResumeError(
                f"The state's next step is {self.step + 1}, but this batch is {found}. Write `state = "
                "state.advance(batch)` once for each batch, before any exclude(), and build a new loader after "
                "skip(), exclude() or restore(). A Cursor advances its state by itself."
            )
        return self._after_tokens(1, *batch.span[known:]) if schedule.budget else self._at(schedule.after_one(at))

    def advance_validation(self) -> "DataState":
        """Count one validation run as done. The training steps do not depend on it.

        Returns:
            The state after that run. Under `validation_shuffle=fresh`, it gives the next run another order.
        """
        return replace(self, validation_runs=self.validation_runs + 1)

    def to_dict(self) -> dict[str, Any]:
        """Turn the state into plain JSON types, for a checkpoint.

        Its keys are the same in every run, and its values are numbers and strings, so that it also comes back whole
        from `torch.distributed.checkpoint`.

        Returns:
            A new dict, which `DataModule.restore` reads. Store it whole and unedited.
        """
        numbers = (FORMAT_VERSION, ORDER_VERSION, *self._progress, self.validation_runs, self.seed)
        stored = {**dict(zip(_NUMBERS, numbers, strict=True)), "record": self._record.text}
        return {**stored, "checksum": _checksum(stored)}

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle is a stored format too, so it names this one function and no class.
        return from_dict, (self.to_dict(),)

    @property
    def _progress(self) -> Progress:
        return Progress(self.step, self.consumed_samples, self.epoch, self._offset)

    def _at(self, at: Progress) -> "DataState":
        return replace(self, step=at.step, consumed_samples=at.consumed_samples, epoch=at.epoch, _offset=at.offset)

    def _after_tokens(self, steps: int, samples: int, passed_over: int) -> "DataState":
        """The state after some steps of one epoch under a token budget, and the draws that `drop` then passes over."""
        record, offset = self._record, self._offset + samples + passed_over
        at = Progress(self.step + steps, self.consumed_samples + samples, self.epoch, offset)
        state = self._at(at := record.course.schedule.settle(at))
        if at.epoch == self.epoch:
            return state
        return replace(state, _record=replace(record, epoch_starts=(*record.epoch_starts, at)))

    def _span_at(self, at: Progress) -> StepSpan:
        course, changes = self._record.course, len(self._record.changes)
        samples = course.schedule.real_samples(at)
        return StepSpan(self.seed, changes, course.checksum, at.step, course.draw_at(at), samples)


def from_dict(stored: Mapping[str, Any]) -> DataState:
    """The inverse of `DataState.to_dict`, for format 3 alone. `read_state` adds the other formats and the errors."""
    if stored["checksum"] != _checksum(stored):
        raise ValueError("its checksum does not fit its contents")
    state = DataState(
        seed=stored["seed"], validation_runs=stored["validation_runs"], _record=Record.from_text(stored["record"])
    )
    return state._at(Progress(*(stored[key] for key in Progress._fields)))


def _checksum(stored: Mapping[str, Any]) -> str:
    text = json.dumps([stored[key] for key in _NUMBERS]) + stored["record"]
    return hashlib.sha256(text.encode()).hexdigest()[:32]
