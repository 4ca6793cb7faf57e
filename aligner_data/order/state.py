"""The one small value that the trainer owns."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from aligner_data.errors import ResumeError
from aligner_data.order.change import Change
from aligner_data.order.permutation import ORDER_VERSION
from aligner_data.order.schedule import Progress
from aligner_data.order.versions import FORMAT_VERSION, beyond_format_1, checksum


class StepSpan(NamedTuple):
    """The part of the stream that one training step takes."""

    seed: int
    changes: int
    rows: int  # a checksum of the mix
    step: int  # steps before this one
    first_draw: int
    samples: int


class _Batch(Protocol):
    @property
    def span(self) -> tuple[int, ...] | None: ...


# Pickles hold the fields by position, and look for this class and for `Change` in this module.
@dataclass(frozen=True, slots=True, kw_only=True)
class DataState:
    """Where a run stands in its data.

    A state never changes: its methods return a new one. It is the same on every rank, so any one rank can save it.
    Get one from `DataModule.initial_state`, `restore`, `skip` or `state_from_consumed_samples`.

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
    _changes: tuple[Change, ...] = field(repr=False)
    _settings: Mapping[str, Any] = field(repr=False, hash=False)
    _sources: Mapping[str, Mapping[str, Any]] = field(repr=False, hash=False)

    @property
    def rules_version(self) -> int:
        """The version of the defaults and row rules that the run began with, and keeps."""
        return int(self._settings.get("rules_version", 1))

    def advance(self, batch: _Batch) -> "DataState":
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
        at = self._progress
        if batch.span != self._span_at(at):
            step = StepSpan(*batch.span).step
            found = f"step {step + 1}" if step != self.step else "a step of another run"
            raise ResumeError(
                f"The state's next step is {self.step + 1}, but this batch is {found}. Write `state = "
                "state.advance(batch)` once for each batch, and build a new loader after skip() or restore(). "
                "A Cursor advances its state by itself."
            )
        return self._at(self._changes[-1].schedule.after_one(at))

    def advance_validation(self) -> "DataState":
        """Count one validation run as done. The training steps do not depend on it.

        Returns:
            The state after that run. Under `validation_shuffle=fresh`, it gives the next run another order.
        """
        return replace(self, validation_runs=self.validation_runs + 1)

    def to_dict(self) -> dict[str, Any]:
        """Turn the state into plain JSON types, for a checkpoint.

        With `torch.distributed.checkpoint`, save a `Cursor` instead. That loader brings back only the keys of the
        dict that it loads into, and this dict's keys depend on the sources and on the run's history.

        Returns:
            A new dict, which `DataModule.restore` reads. Store it whole and unedited.
        """
        stored = {
            "format_version": self._format_version,
            "order_version": ORDER_VERSION,
            **self._progress._asdict(),
            "validation_runs": self.validation_runs,
            "seed": self.seed,
            "settings": copy.deepcopy(self._settings),
            "sources": copy.deepcopy(self._sources),
            "changes": [*map(_change_record, self._changes, (None, *self._changes))],
        }
        return stored if stored["format_version"] == 1 else {**stored, "checksum": checksum(stored)}

    @property
    def _format_version(self) -> int:
        # torch.distributed.checkpoint fails on a key that an old checkpoint lacks, so format 1 stays where it will do.
        new_feature = self._changes[0].phases or any(beyond_format_1(self._settings, self._sources))
        return FORMAT_VERSION if new_feature or len(self._changes) > 1 else 1

    @property
    def _progress(self) -> Progress:
        return Progress(self.step, self.consumed_samples, self.epoch, self._offset)

    def _at(self, at: Progress) -> "DataState":
        # Spelled out, since this runs at every step and `replace` takes twice as long.
        return DataState(
            step=at.step,
            consumed_samples=at.consumed_samples,
            epoch=at.epoch,
            seed=self.seed,
            validation_runs=self.validation_runs,
            _offset=at.offset,
            _changes=self._changes,
            _settings=self._settings,
            _sources=self._sources,
        )

    def _span_at(self, at: Progress) -> StepSpan:
        change = self._changes[-1]
        samples = change.schedule.real_samples(at)
        return StepSpan(self.seed, len(self._changes), change.checksum, at.step, change.draw_at(at), samples)


def _change_record(change: Change, before: Change | None) -> dict[str, Any]:
    record: dict[str, Any] = {
        **change.at._asdict(),
        "draw": change.draw,
        "schedule": [list(stage) for stage in change.schedule.batch_sizes],
        "last_batch": change.schedule.last_batch,
        "samples_per_epoch": change.schedule.samples_per_epoch,
        "what": list(change.what),
    }
    if before is None or change.mix != before.mix:
        record["mix"] = [{**source._asdict(), "share": str(source.share)} for source in change.mix]
    if change.phases:
        # Lists alone, which torch.distributed.checkpoint keeps as one value.
        record["phases"] = [
            [start, [[name, str(share)] for name, share in shares.items()]] for start, shares in change.phases
        ]
    return record
