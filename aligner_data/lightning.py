"""`LightningData`: the data module under Lightning's `Trainer`.

Lightning saves checkpoints between hooks, and a resume skips or repeats some of them. So nothing here counts by
hooks: the position is worked out from the count of finished steps that Lightning itself saves and restores.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn

from aligner_data import Batch, ConfigError, DataModule, DataState, ResumeError, Topology

__all__ = ["LightningData"]


class LightningData(LightningDataModule):
    """Hands `training_step` and `validation_step` a `Batch`, and keeps the data state in Lightning's checkpoint.

    A Lightning epoch is the stream's next `steps_per_epoch` steps. Pass the object as `trainer.fit(model,
    datamodule=LightningData(config))`. At each start, the ranks check that they agree on the data and the position.

    Args:
        config: The `data` node, as a mapping or a `DataConfig`.
        tokenizer: A transformers tokenizer to use in place of the config's.
        collate_fn: Turns a list of items into a micro-batch, where a source is a torch Dataset.
    """

    def __init__(
        self, config: Any, *, tokenizer: Any = None, collate_fn: Callable[[list[Any]], Any] | None = None
    ) -> None:
        super().__init__()
        self._config, self._tokenizer, self._collate_fn = config, tokenizer, collate_fn
        self._data: DataModule | None = None
        self._topology: Topology | None = None
        self._loaded: DataState | None = None
        self._standalone_validations = 0
        self._position_is_checked = False

    @property
    def data(self) -> DataModule:
        """The `DataModule`. It exists from `setup` on, since Lightning starts its processes only then."""
        if self._data is None:
            raise ConfigError(
                "LightningData has no data before the Trainer has set it up. Pass it as trainer.fit(model, "
                "datamodule=...), and read it from the model's setup or configure_optimizers."
            )
        return self._data

    @property
    def state(self) -> DataState:
        """The state after the training steps that have finished."""
        start = self._loaded or self.data.initial_state()
        if start.step > self._finished_steps:
            return start  # trainer.validate(ckpt_path=...) restores this module but not the count of training steps
        state = self.data.skip(start, self._finished_steps - start.step)
        return replace(state, validation_runs=self._validations_due(state.step))

    def setup(self, stage: str) -> None:
        """Build the data for this process's rank. Lightning calls it on every process.

        Args:
            stage: "fit", "validate", "test" or "predict".

        Raises:
            ConfigError: The config cannot work, or the ranks disagree on it.
            DataError: A source cannot be read.
        """
        topology = self._detect_topology()
        if self._data is None or topology != self._topology:
            self._data = DataModule.from_config(
                self._config, topology=topology, tokenizer=self._tokenizer, collate_fn=self._collate_fn
            )
            self._topology = topology
        if self._loaded is not None and self._loaded.step > self._finished_steps:
            self._loaded = None  # an earlier Trainer's, or one that was loaded only to validate
        self._check_ranks(self._data.initial_state())
        self._position_is_checked = False  # Lightning loads its checkpoint after this hook

    def teardown(self, stage: str) -> None:
        """Give the next `trainer.validate` another order.

        Args:
            stage: The stage that has ended.
        """
        self._standalone_validations = self._standalone_validations + 1 if stage == TrainerFn.VALIDATING else 0

    def state_dict(self) -> dict[str, Any]:
        """Give Lightning what to save.

        Returns:
            The current state's `to_dict()`.
        """
        return self.state.to_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up a saved state.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            ResumeError: It belongs to other data.
        """
        self._loaded = self.data.restore(state_dict)
        self._standalone_validations = 0

    def train_dataloader(self) -> "_TrainingSteps":
        """Give Lightning the training steps.

        Returns:
            One iterable for the whole run. It is no DataLoader, which Lightning would shard a second time.

        Raises:
            ConfigError: A setting of the Trainer contradicts the data.
            ResumeError: The checkpoint holds no data state.
        """
        trainer = self._attached
        if trainer.ckpt_path is not None and self._loaded is None:
            raise ResumeError(
                f"{trainer.ckpt_path} holds no state under the name {type(self).__qualname__}, so where it stood in "
                "the data is unknown. Resume with the class that saved it, or load only its weights."
            )
        if trainer.overfit_batches:
            raise ConfigError(
                f"Trainer(overfit_batches={trainer.overfit_batches}) wants the same batches in each epoch, but "
                "LightningData moves on through the data. Give data.train a few records instead."
            )
        self._check_max_epochs()
        if trainer.fit_loop._combined_loader is None and self._finished_steps:  # a fit goes on; this is no reload
            self._align_progress()
        return _TrainingSteps(self)

    def val_dataloader(self) -> Any:
        """Give Lightning the validation steps.

        Returns:
            One iterable, or a dict of them by name where there are several sets.
        """
        sets = {name: _ValidationSteps(self, name) for name in self._validation_loaders()}
        return sets if len(sets) != 1 else next(iter(sets.values()))

    @property
    def _attached(self) -> Any:
        """The Trainer, which sets many of its attributes where a type checker cannot see them."""
        if self.trainer is None:
            raise ConfigError(
                "LightningData follows a Trainer's progress. Pass it as trainer.fit(model, datamodule=...)."
            )
        return self.trainer

    @property
    def _finished_steps(self) -> int:
        # `completed` lags behind when a checkpoint is saved at a batch's end, and `global_step` counts optimizers.
        return self._attached.fit_loop.epoch_loop.batch_progress.total.processed

    def _check_ranks(self, state: DataState) -> None:
        # A Trainer on one device may run on one process of a larger group, where a collective would wait for ever.
        if self._attached.world_size > 1:
            self.data.check_ranks(state)

    def _detect_topology(self) -> Topology:
        """A strategy with tensor parallelism, or without torch.distributed, knows its data-parallel ranks best."""
        ranks = self._attached.distributed_sampler_kwargs
        if ranks and not (torch.distributed.is_initialized() and ranks["num_replicas"] == self._attached.world_size):
            return Topology(dp_rank=ranks["rank"], dp_size=ranks["num_replicas"])
        return Topology.detect()

    def _validations_due(self, steps: int) -> int:
        """The validations that the Trainer's schedule holds in its first `steps` steps.

        Counting real runs would not do: resumed from a batch's end, Lightning skips the validation due there.
        """
        trainer = self._attached
        if not steps or not trainer.enable_validation:
            return 0
        interval = getattr(trainer, "val_check_batch", None)
        if interval is None:
            return steps  # validation by the clock may follow any step
        if trainer.check_val_every_n_epoch is None:
            return steps // int(interval)
        epoch_steps = int(trainer.num_training_batches)
        epoch, step = divmod(steps, epoch_steps)
        whole_epochs, waited = divmod(epoch, trainer.check_val_every_n_epoch)
        in_this_epoch = step // int(interval) if waited == trainer.check_val_every_n_epoch - 1 else 0
        return whole_epochs * (epoch_steps // int(interval)) + in_this_epoch

    def _validation_loaders(self) -> dict[str, Any]:
        state = self.state
        if self._attached.state.fn != TrainerFn.FITTING:
            runs = state.validation_runs + self._standalone_validations
        else:
            # The run that is starting is already among those due. The sanity check borrows the first run's order.
            runs = self._validations_due(max(state.step - 1, 0))
        return self.data.validation_dataloaders(replace(state, validation_runs=runs))

    def _align_progress(self) -> None:
        """Put Lightning's epoch and batch counters where an unbroken run has them after as many steps.

        Lightning counts an epoch that `max_steps` or `should_stop` cut short as a whole one, and under `max_steps`
        it spends another on resuming. The run would end early, and validate at other steps.
        """
        loop, limit, steps = self._attached.fit_loop, self._attached.limit_train_batches, self._finished_steps
        epochs, batches, length = loop.epoch_progress, loop.epoch_loop.batch_progress, self.data.steps_per_epoch
        length = min(length, limit) if isinstance(limit, int) else max(int(length * limit), 1)
        in_epoch = batches.current.processed
        if (
            loop.restarting
            and epochs.total.started > epochs.total.processed
            and batches.total.ready == steps == epochs.total.processed * length + in_epoch
            and in_epoch <= length
        ):
            return  # Saved inside an epoch, at the right place. Lightning knows which hooks are still to run.
        epoch, step = divmod(steps, length)
        epochs.reset()
        epochs.increment_by(epoch)
        batches.reset()
        batches.total.increment_by(steps)
        batches.current.increment_by(step)
        batches.is_last_batch = False
        if step:
            epochs.increment_ready()
            epochs.increment_started()
        loop.restarting = loop.epoch_loop.restarting = bool(step)

    def _check_max_epochs(self) -> None:
        trainer = self._attached
        epochs = trainer.max_epochs
        if epochs in (None, -1) or not _is_whole(trainer.limit_train_batches):
            return
        steps = self.data.total_steps(epochs, self._loaded)
        cap = math.inf if trainer.max_steps == -1 else trainer.max_steps
        if min(steps, cap) != min(epochs * self.data.steps_per_epoch, cap):
            raise ConfigError(
                f"Trainer(max_epochs={epochs}) would take {epochs} x {self.data.steps_per_epoch} steps, but that many "
                f"epochs of this data are {steps} steps: they differ in length, from last_batch=carry, a "
                f"batch_size_schedule or a change on resume. Use Trainer(max_steps={min(steps, cap)}) "
                "without max_epochs."
            )


def _is_whole(limit: int | float) -> bool:
    """To Lightning, 1.0 is all batches and 1 is one batch."""
    return isinstance(limit, float) and limit == 1.0


class _TrainingSteps:
    """The rest of Lightning's epoch. Its `len` is a whole epoch's, as Lightning counts restored progress against it."""

    def __init__(self, owner: LightningData) -> None:
        self._owner = owner

    def __len__(self) -> int:
        return self._owner.data.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that this runs at the first fetch: Lightning calls iter() before it has settled its counters.
        owner, trainer = self._owner, self._owner._attached
        if trainer.accumulate_grad_batches != 1:
            raise ConfigError(
                f"Trainer(accumulate_grad_batches={trainer.accumulate_grad_batches}) would join several steps, but a "
                "Batch is already a whole optimizer step, and its loss is scaled as one. Leave it at 1, raise "
                "data.global_batch_size, and loop over batch.micro_batches."
            )
        state = owner.state
        if not owner._position_is_checked:
            owner._check_ranks(state)
            owner._position_is_checked = True
        end = state.step + trainer.num_training_batches - trainer.fit_loop.epoch_loop.batch_progress.current.ready
        while state.step < end:
            for batch in owner.data.train_dataloader(state):
                if state.step != owner._finished_steps:
                    raise ConfigError(
                        f"Batch {state.step + 1} was fetched for training step {owner._finished_steps + 1}, so a "
                        "checkpoint would not know what was trained on. Take one batch in each training_step."
                    )
                yield batch
                state = state.advance(batch)
                if state.step == end:
                    return

    def state_dict(self) -> dict[str, int]:
        """With `load_state_dict`, this tells Lightning that a resume in mid-epoch is safe."""
        return {"step": self._owner._finished_steps}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """Refuse a checkpoint whose data state was saved at another step than the Trainer's progress."""
        loaded = self._owner._loaded
        if loaded is not None and loaded.step != state_dict["step"]:
            raise ResumeError(
                f"The checkpoint's data state is at step {loaded.step}, but its Trainer is at step "
                f"{state_dict['step']}. Resume from a checkpoint as Lightning saved it."
            )


class _ValidationSteps:
    """One set, at the state of the moment. It is no DataLoader, which Lightning would shard a second time."""

    def __init__(self, owner: LightningData, name: str) -> None:
        self._owner, self._name = owner, name

    def __len__(self) -> int:
        return len(self._owner._validation_loaders()[self._name])

    def __iter__(self) -> Iterator[Batch]:
        yield from self._owner._validation_loaders()[self._name]
