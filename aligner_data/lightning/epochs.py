"""Lightning's epochs and validations, worked out from a data state.

Lightning measures a loader once and takes all epochs to be that long. Ours may differ, so its counters are set here.
"""

from typing import Any

from aligner_data import DataModule, DataState


class Epochs:
    """Where a Trainer's epochs begin. They are the data's, unless they are all given one length."""

    def __init__(self, trainer: Any, data: DataModule) -> None:
        self._trainer, self._data = trainer, data
        self._past_starts: dict[int, int] = {}
        self.length: int | None = None  # of the current one, once it follows the data

    def follow(self, state: DataState) -> None:
        """Give Lightning's current epoch the length that it has for a run which stands at `state`."""
        trainer, loop = self._trainer, self._trainer.fit_loop
        if self._fixed_length():
            return
        epoch = trainer.current_epoch
        end = self._start(epoch + 1, state)
        length = max(1, end - self._start(epoch, state))
        if length == 1:  # under `carry`, one step can use up several epochs
            loop.epoch_progress.increment_by(self._data.skip(state, end - state.step).epoch - epoch - 1)
        self.length = loop.max_batches = loop._data_fetcher.length = length
        loop._combined_loader.limits = [length]
        if trainer.val_check_batch is not None and trainer.check_val_every_n_epoch is not None:
            trainer.val_check_batch = self._validation_interval(length)

    def align(self, state: DataState) -> None:
        """Put Lightning's epoch and batch counters where an unbroken run has them at `state`.

        Lightning counts an epoch that `max_steps` or `should_stop` cut short as a whole one, and under `max_steps`
        it spends another on resuming. The run would end early, and validate at other steps.
        """
        loop = self._trainer.fit_loop
        epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
        start, end = (self._start(epochs.total.processed + later, state) for later in (0, 1))
        if (
            loop.restarting
            and epochs.total.started > epochs.total.processed
            and batches.total.ready == state.step == start + batches.current.processed
            and (state.step < end or state.step == end == batches.total.completed)
        ):
            return  # Saved inside an epoch, at the right place. Lightning knows which hooks are still to run.
        epoch = self._epoch_of(state)
        step = state.step - self._start(epoch, state)
        epochs.reset()
        epochs.increment_by(epoch)
        batches.reset()
        batches.total.increment_by(state.step)
        batches.current.increment_by(step)
        batches.is_last_batch = False
        if step:
            epochs.increment_ready()
            epochs.increment_started()
        loop.restarting = loop.epoch_loop.restarting = bool(step)

    def validations_due(self, steps: int, state: DataState) -> int:
        """The validations that the Trainer's schedule holds in the first `steps` steps of a run that is at `state`.

        Counting real runs would not do: resumed from a batch's end, Lightning skips the validation due there.
        """
        trainer = self._trainer
        if not steps or not trainer.enable_validation:
            return 0
        if getattr(trainer, "val_check_batch", None) is None:
            return steps  # validation by the clock may follow any step
        if (every := trainer.check_val_every_n_epoch) is None:
            return steps // int(trainer.val_check_batch)
        due = 0
        for epoch in range(every - 1, self._epoch_of(state) + 1, every):
            start, end = self._start(epoch, state), self._start(epoch + 1, state)
            due += max(0, min(steps, end) - start) // self._validation_interval(end - start)
        return due

    def _fixed_length(self) -> int | None:
        trainer, limit = self._trainer, self._trainer.limit_train_batches
        is_whole = isinstance(limit, float) and limit == 1.0  # to Lightning, 1 is one batch
        # Under rules version 1, a run that counts only steps keeps the steps at which it validates.
        if is_whole and (self._data.config.rules_version != 1 or trainer.max_epochs not in (None, -1)):
            return None
        length = self._data.steps_per_epoch
        return max(1, min(length, limit) if isinstance(limit, int) else int(length * limit))

    def _epoch_of(self, state: DataState) -> int:
        return state.step // length if (length := self._fixed_length()) else state.epoch

    def _start(self, epoch: int, state: DataState) -> int:
        if epoch in self._past_starts:
            return self._past_starts[epoch]
        start = epoch * length if (length := self._fixed_length()) else self._data.total_steps(epoch, state)
        if start < state.step:
            self._past_starts[epoch] = start
        return start

    def _validation_interval(self, length: int) -> int:
        interval = self._trainer.val_check_interval
        return interval if isinstance(interval, int) else max(1, int(length * interval))
