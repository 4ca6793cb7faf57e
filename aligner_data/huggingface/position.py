"""Where a trainer stands in its data: the start, the length of the run, checkpoints and excluded rows."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from aligner_data import Batch, DataState, ResumeError
from aligner_data.history import record_exclusion, record_launch, record_progress
from aligner_data.huggingface.hooks import replaced
from aligner_data.huggingface.opening import Opening
from aligner_data.order.stored import read_state

# A file of its own, since the trainer hands back an `ExportableState` only by building a new callback.
_STATE_FILE = "data_state.json"


class _AtStepEnd(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.on_step_end = lambda *_, **__: action()


class Position(Opening):
    """The trainer is told that each of its epochs is longer than the whole run, and is stopped where the data's end.

    So the trainer never works out a position in the data, which it would get wrong where epochs differ in length.
    """

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        super().__init__(*positional, **keywords)
        # The trainer sets this only as it trains, but TRL also reads it when it evaluates a mixture of experts.
        self.current_gradient_accumulation_steps: float = 1
        self.data_state: DataState = self.data.initial_state()  # after the optimizer steps that have finished
        self._batch: Batch | None = None  # the one that is being trained on
        self._to_exclude: list[Any] = []  # by the next call of train(), or at the end of the step
        self._batches: Iterator[Batch] | None = None  # in place of the loop's iterator, once rows were excluded
        # First of all, so that a callback which saves or logs at a step's end finds the state after that step.
        self.callback_handler.callbacks.insert(0, _AtStepEnd(self._advance))

    def train(self, resume_from_checkpoint: str | bool | None = None, *others: Any, **keywords: Any) -> Any:
        """Train from the start of the data, or from where a checkpoint stood. Every process must call it.

        Raises `ResumeError` if the checkpoint holds no data state, or one that belongs to other data.
        """
        checkpoint: Any = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        self._checkpoint = Path(checkpoint) if checkpoint else None
        self._start()
        # If there is no checkpoint to be found, the trainer says so.
        return super().train(checkpoint or resume_from_checkpoint, *others, **keywords)

    def exclude(self, sample_ids: Iterable[Sequence[Any] | None]) -> None:
        """Take rows out of the run for good. Every process must call it, with the same ids.

        Call it before `train`, or from a callback. During a step, it acts at the step's end. Epochs get shorter, and so
        does a run whose length is `num_train_epochs`.

        Args:
            sample_ids: (source, row) pairs, as `aligner-data show` prints them. A `train_dataset` is named `train`.

        Raises:
            DataError: If an id names no row of a source to train on.
            ConfigError: If too few rows would be left for a step, or the processes pass different ids.
        """
        ids, before = list(sample_ids), self.data_state
        if self._batch is None:
            self.data_state = self.data.exclude(before, ids)
        if self._batch is not None or not self.is_in_train:
            self._to_exclude += ids
            return
        self.data.check_ranks(self.data_state)
        if self.is_world_process_zero():
            record_exclusion(self.args.output_dir, before.step, ids)
        self._batches = iter(self.get_train_dataloader())
        self._follow_epochs(before)
        if (steps := self._last_step()) != self.state.max_steps:
            self._shorten_to(steps)

    def get_train_dataloader(self) -> Any:
        """A loader that starts at the current state each time. It is this rank's share already."""
        loader, args = self.data.train_dataloader(lambda: self.data_state), self.args
        if loader.num_workers:
            loader.multiprocessing_context = getattr(args, "dataloader_multiprocessing_context", None)
            loader.prefetch_factor = args.dataloader_prefetch_factor or loader.prefetch_factor
            vars(loader)["persistent_workers"] = args.dataloader_persistent_workers  # which torch will not set later
        return loader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[int, ...]:
        """The length of the run, which follows the changes that a restored state has recorded."""
        state, steps = self.data_state, self._last_step()
        end = self.data.skip(state, max(steps - state.step, 0))
        self._epochs = math.ceil(self._epochs_at(end))
        # The run ends at its last step, however many epochs that takes. A finished run must not take a step more.
        epochs, endless = sys.maxsize if state.step < steps else 0, end.step + 1
        samples_per_epoch = dataloader.batch_sampler.total_samples
        batch_size = self.data.skip(state).consumed_samples - state.consumed_samples
        items = endless * args.gradient_accumulation_steps
        return epochs, endless, samples_per_epoch, end.consumed_samples, batch_size, items, steps

    def _start(self) -> None:
        saved = None if self._checkpoint is None else _saved_state(self._checkpoint)
        # Under rules version 1 a run has its own batch sizes and seed, whatever the trainer's arguments say.
        is_old = saved is not None and not self._is_port and read_state(saved).rules_version == 1
        self._open({"rules_version": 1, **self._given} if is_old else self._given)
        try:
            state = self.data.initial_state() if saved is None else self.data.restore(saved)
        except ResumeError as error:
            raise ResumeError(f'{error} A trainer takes data.KEY=VALUE as data={{"KEY": "VALUE"}}.') from error
        self.data_state = self.data.exclude(state, self._to_exclude) if self._to_exclude else state
        self._first_step, self._to_exclude, self._batch, self._batches = state.step, [], None, None
        self.data.check_ranks(self.data_state)

    def _advance(self) -> None:
        assert self._batch is not None
        before, self.data_state, self._batch = self.data_state, self.data_state.advance(self._batch), None
        self._follow_epochs(before)
        if self.data_state.epoch != before.epoch:
            self._batches = None  # the loop makes an iterator from the current state
        if self.is_world_process_zero():
            record_progress(self.args.output_dir, self.data_state.step)
        if ids := self._to_exclude:
            self._to_exclude = []
            self.exclude(ids)

    def _follow_epochs(self, before: DataState) -> None:
        self.state.epoch = self._epochs_at(self.data_state)
        self.control.should_epoch_stop |= self.data_state.epoch != before.epoch

    def _epochs_at(self, state: DataState) -> float:
        """The epochs that lie before `state`, with the fraction of its own."""
        start, end = (self.data.total_steps(state.epoch + more, state) for more in (0, 1))
        return state.epoch + (state.step - start) / (end - start)

    def _last_step(self) -> int:
        """The steps of the whole run, whose epochs may differ in length."""
        if self.args.max_steps > 0:
            return self.args.max_steps
        epochs, fraction = divmod(self.args.num_train_epochs, 1)
        start, end = (self.data.total_steps(int(epochs) + more, self.data_state) for more in (0, math.ceil(fraction)))
        return start + math.ceil(fraction * (end - start))

    def _shorten_to(self, steps: int) -> None:
        """End the run and its learning rate's schedule at `steps`, as a resume from here would."""
        self.state.max_steps = steps
        if self.state.global_step >= steps:
            self.control.should_training_stop = True
            self.control.should_save |= self.args.save_strategy == "steps"
        if self._created_lr_scheduler and hasattr(scheduler := self.lr_scheduler, "lr_lambdas"):
            rates = [group["lr"] for group in self.optimizer.param_groups]
            with replaced(self, lr_scheduler=None):
                scheduler.lr_lambdas = self.create_scheduler(steps, scheduler.optimizer).lr_lambdas
            for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate  # a new scheduler sets those of step 0

    def _hp_search_setup(self, trial: Any) -> None:
        super()._hp_search_setup(trial)
        if trial is not None:  # it may have changed a batch size or the seed
            self._start()

    def _init_training_state(self, steps: int, per_epoch: int, epochs: int, *others: Any) -> tuple[int, int]:
        super()._init_training_state(steps, per_epoch, self._epochs, *others)
        if self.is_world_process_zero():  # for `aligner-data show` and `find`
            earlier = self._checkpoint.parent if self._checkpoint else None
            record_launch(self.args.output_dir, self.data, self.data_state, last_step=steps, continues=earlier)
        return 0, 0  # the epochs and the batches to skip: the restored state has moved the loader already

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # Before the trainer's own files, so that every checkpoint that it finished has a data state.
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _STATE_FILE).write_text(json.dumps(self.data_state.to_dict()), encoding="utf-8")
        super()._save_checkpoint(model, trial)


def _saved_state(checkpoint: Path) -> dict[str, Any]:
    step = _read(checkpoint / "trainer_state.json", "Resume from a checkpoint that was saved whole.")["global_step"]
    saved = _read(
        checkpoint / _STATE_FILE,
        "Without it, where the run stood in its data is unknown. If a trainer without with_data_module saved this "
        "checkpoint, start a new run from its weights: pass the folder as the model.",
    )
    if isinstance(saved, dict) and saved.get("step", step) != step:
        raise ResumeError(
            f"{checkpoint} holds the data state of step {saved['step']} and the trainer's state of step {step}. Resume "
            "from a checkpoint as the trainer saved it."
        )
    return saved


def _read(path: Path, fix: str) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ResumeError(f"{path} cannot be read: {getattr(error, 'strerror', error)}. {fix}") from error
