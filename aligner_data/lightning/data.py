"""`LightningData`, and the iterables that it gives the Trainer.

Lightning saves checkpoints between hooks, and a resume skips or repeats some of them. So nothing here counts by
hooks: the position follows the count of finished steps that Lightning itself saves and restores.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn

from aligner_data import Batch, ConfigError, DataModule, DataState, ResumeError, Topology
from aligner_data.lightning.epochs import Epochs


class LightningData(LightningDataModule):
    """Hands `training_step` and `validation_step` a `Batch`, and keeps the data state in Lightning's checkpoint.

    Pass the object as `trainer.fit(model, datamodule=LightningData(config))`. Lightning's epochs are then the data's,
    also if they differ in length. At each start, the ranks check that they agree on the data and the position.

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
        self._loaded_step: int | None = None
        self._is_fitting = False
        self._standalone_validations = 0
        self._to_exclude: list[Sequence[Any]] = []
        self._next: DataState  # after the last batch that was handed out
        self._before: DataState  # before that batch, for as long as its step has not finished
        self._epochs: Epochs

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
        state = self._position()
        if state.step > self._finished_steps:
            return state  # trainer.validate(ckpt_path=...) restores this module but not the count of training steps
        return replace(state, validation_runs=self._epochs.validations_due(state.step, state))

    def exclude(self, sample_ids: Iterable[Sequence[Any]]) -> None:
        """Never draw these rows again, with all their parts. Every rank must pass the same ids.

        Call it before `trainer.fit`, where it acts on the checkpoint that is resumed, or from any hook. During a step,
        it acts from the next one on.

        Args:
            sample_ids: (source, row) pairs, such as a batch's `global_sample_ids`.

        Raises:
            DataError: An id names no row.
        """
        if not self._is_fitting:
            self._to_exclude += sample_ids
            return
        self._next = self.data.exclude(self._next, sample_ids)
        if self._attached.fit_loop.epoch_progress.total.ready > self._attached.current_epoch:
            self._epochs.follow(self._next)

    def setup(self, stage: str) -> None:
        """Build the data for this process's rank. Lightning calls it on every process.

        Args:
            stage: "fit", "validate", "test" or "predict".

        Raises:
            ConfigError: The config cannot work, or the ranks disagree on it.
            DataError: A source cannot be read.
        """
        topology = self._detect_topology()
        is_new = self._data is None
        if is_new or topology != self._topology:
            self._data = DataModule.from_config(
                self._config, topology=topology, tokenizer=self._tokenizer, collate_fn=self._collate_fn
            )
            self._topology = topology
        if is_new or self._before.step > self._finished_steps:
            # The state was an earlier Trainer's, or was loaded only to validate.
            self._before = self._next = self.data.initial_state()
        self._epochs, self._loaded_step = Epochs(self._attached, self.data), None
        self._check_ranks(self.data.initial_state())
        if stage == TrainerFn.FITTING:
            # No hook comes between the Trainer's restoring of its counters and its first use of them.
            self._attached.fit_loop.run = self._run_fit_loop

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
        self._before = self._next = self.data.restore(state_dict)
        self._loaded_step = self._next.step
        self._epochs, self._standalone_validations = Epochs(self._attached, self.data), 0

    def train_dataloader(self) -> "_TrainingSteps":
        """Give Lightning the training steps.

        Returns:
            One iterable for the whole run. It is no DataLoader, which Lightning would shard a second time.

        Raises:
            ConfigError: A setting of the Trainer contradicts the data.
        """
        if overfit := self._attached.overfit_batches:
            raise ConfigError(
                f"Trainer(overfit_batches={overfit}) wants the same batches in each epoch, but LightningData moves on "
                "through the data. Give data.train a few records instead."
            )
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

    def _position(self) -> DataState:
        data, finished = self.data, self._finished_steps
        if self._next.step < finished:
            self._before = self._next = data.skip(self._next, finished - self._next.step)
        return self._next if self._next.step == finished else self._before

    def _run_fit_loop(self) -> None:
        trainer = self._attached
        del trainer.fit_loop.run
        if trainer.datamodule is not self:  # the fit that this was set up for has failed
            trainer.fit_loop.run()
            return
        if trainer.ckpt_path is not None and self._loaded_step is None:
            raise ResumeError(
                f"{trainer.ckpt_path} holds no state under the name {type(self).__qualname__}, so where it stood in "
                "the data is unknown. Resume with the class that saved it, or load only its weights."
            )
        if self._loaded_step not in (None, self._finished_steps):
            raise ResumeError(
                f"The checkpoint's data state is at step {self._loaded_step}, but its Trainer is at step "
                f"{self._finished_steps}. Resume from a checkpoint as Lightning saved it."
            )
        state = self._position()
        if self._to_exclude:
            state, self._to_exclude = self.data.exclude(state, self._to_exclude), []
        self._before = self._next = state
        self._check_ranks(state)
        if state.step:
            self._epochs.align(state)
        self._is_fitting = True
        try:
            trainer.fit_loop.run()
        finally:
            self._is_fitting = False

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

    def _validation_loaders(self) -> dict[str, Any]:
        state = self.state
        if self._attached.state.fn != TrainerFn.FITTING:
            runs = state.validation_runs + self._standalone_validations
        else:
            # The run that is starting is already among those due. The sanity check borrows the first run's order.
            runs = self._epochs.validations_due(max(state.step - 1, 0), state)
        return self.data.validation_dataloaders(replace(state, validation_runs=runs))


class _TrainingSteps:
    """The rest of Lightning's epoch. Its `len` is the whole epoch's, and that of a new run's first before training."""

    def __init__(self, owner: LightningData) -> None:
        self._owner = owner

    def __len__(self) -> int:
        return self._owner._epochs.length or self._owner.data.steps_per_epoch

    @property
    def sampler(self) -> "_TrainingSteps":
        """Lightning calls a loader's `sampler.set_epoch` before anything else in an epoch."""
        return self

    def set_epoch(self, _epoch: int) -> None:
        self._owner._epochs.follow(self._owner._next)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that this runs at the first fetch: Lightning calls iter() before it has settled its counters.
        owner, trainer = self._owner, self._owner._attached
        if trainer.accumulate_grad_batches != 1:
            raise ConfigError(
                f"Trainer(accumulate_grad_batches={trainer.accumulate_grad_batches}) would join several steps, but a "
                "Batch is already a whole optimizer step, and its loss is scaled as one. Leave it at 1, raise "
                "data.global_batch_size, and loop over batch.micro_batches."
            )
        progress = trainer.fit_loop.epoch_loop.batch_progress
        while progress.current.processed < trainer.num_training_batches:
            for batch in owner.data.train_dataloader(state := owner._next):
                if state.step != owner._finished_steps:
                    raise ConfigError(
                        f"Batch {state.step + 1} was fetched for training step {owner._finished_steps + 1}, so a "
                        "checkpoint would not know what was trained on. Take one batch in each training_step."
                    )
                owner._before, state = state, state.advance(batch)
                owner._next = state
                yield batch
                if owner._next is not state or progress.current.processed >= trainer.num_training_batches:
                    break  # after an exclusion, what the loader has prefetched no longer comes next

    def state_dict(self) -> dict[str, int]:
        """With `load_state_dict`, this tells Lightning that a resume in mid-epoch is safe."""
        return {"step": self._owner._finished_steps}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """The position is in `LightningData`'s own state."""


class _ValidationSteps:
    """One set, at the state of the moment. It is no DataLoader, which Lightning would shard a second time."""

    def __init__(self, owner: LightningData, name: str) -> None:
        self._owner, self._name = owner, name

    def __len__(self) -> int:
        return len(self._owner._validation_loaders()[self._name])

    def __iter__(self) -> Iterator[Batch]:
        yield from self._owner._validation_loaders()[self._name]
