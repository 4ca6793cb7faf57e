"""What the adapters of all four trainers share: the steps, the checkpoints and the evaluation."""

import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, EvalLoopOutput, get_last_checkpoint

from aligner_data import Batch, ConfigError, DataConfig, DataModule, DataState
from aligner_data.huggingface.arguments import check_arguments, check_parallelism, check_processes
from aligner_data.huggingface.hooks import library_class, replaced, require
from aligner_data.huggingface.micro_batches import Means, MicroBatch
from aligner_data.huggingface.progress import DataProgress
from aligner_data.huggingface.tokenizer import data_and_tokenizer


class Adapter(Trainer):
    """Comes before a trainer's class among the parents, and makes each `Batch` one of its optimizer steps.

    The trainer is told that each of its epochs is longer than the whole run, and `DataProgress` ends them. So the
    trainer never works out a position in the data, which it would get wrong where epochs differ in length.
    """

    arguments_class: ClassVar[str]
    data_needed: ClassVar[str]
    required_attributes: ClassVar[tuple[str, ...]] = ()
    required_methods: ClassVar[tuple[str, ...]] = (
        "get_resumed_dataloader",
        "set_initial_training_values",
        "get_batch_samples",
        "evaluation_loop",
        "get_tp_size",
        "get_cp_size",
        "get_sp_size",
        "_get_output_dir",
        "_prepare_inputs",
        "_save_checkpoint",
        "_track_num_input_tokens",
    )

    def __init__(self, *positional: Any, data: Mapping[str, Any] | DataConfig, **keywords: Any) -> None:
        """Build the data module and the trainer.

        Args:
            *positional: The trainer's own arguments.
            data: The data config, as `DataModule.from_config` takes it.
            **keywords: The trainer's own arguments, without its datasets.

        Raises:
            ConfigError: If an argument would do nothing or change the samples or the loss, if the data does not suit
                this trainer, or if `processing_class` and the config name two different tokenizers.
        """
        keywords = {**_by_name(super().__init__, positional), **keywords}
        # Building the arguments starts the process group, from which the data module learns its rank.
        args = keywords.get("args") or getattr(self._library_module, self.arguments_class)()
        check_processes(args)
        self.data: DataModule
        self.data, tokenizer = data_and_tokenizer(data, keywords.get("processing_class"))
        self._data_progress = DataProgress(self.data)
        self._check_data(args)
        check_arguments(args, keywords, self._agreeing_arguments(args))
        placeholder = self._placeholder_dataset(tokenizer)
        keywords.update(
            args=self._arguments_for_trainer(args),
            processing_class=tokenizer,
            train_dataset=placeholder,
            eval_dataset=placeholder,
        )
        super().__init__(**keywords)
        self.train_dataset = self.eval_dataset = None
        # The trainer sets this only as it trains, but TRL also reads it when it evaluates a mixture of experts.
        self.current_gradient_accumulation_steps = 1
        require(self, self.required_attributes)
        check_parallelism(self)
        # First of all, so that a callback which saves or logs at a step's end finds the state after that step.
        self.callback_handler.callbacks.insert(0, self._data_progress)

    @property
    def data_state(self) -> DataState:
        """The state after the optimizer steps that have finished."""
        return self._data_progress.state

    def train(self, resume_from_checkpoint: str | bool | None = None, *others: Any, **keywords: Any) -> Any:
        """Train from the start of the data, or from where a checkpoint stood. Every process must call it.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest one in `output_dir`.
            *others: As for `Trainer.train`.
            **keywords: As for `Trainer.train`.

        Returns:
            The trainer's `TrainOutput`.

        Raises:
            ResumeError: If the checkpoint holds no data state, or one that belongs to other data.
            ConfigError: If the processes disagree on the data or on the position.
        """
        checkpoint = resume_from_checkpoint or None
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        self._data_progress.start(checkpoint)
        self.data.check_ranks(self.data_state)
        # If there is no checkpoint to be found, the trainer says so.
        return super().train(checkpoint or resume_from_checkpoint, *others, **keywords)

    def evaluate(self, eval_dataset: None = None, *others: Any, **keywords: Any) -> dict[str, float]:
        """Take the mean loss over the data's validation rows, each counted once. Every process must call it.

        Args:
            eval_dataset: Must be None. The data config names the validation sets.
            *others: As for `Trainer.evaluate`.
            **keywords: As for `Trainer.evaluate`.

        Returns:
            `eval_loss` over all the sets together, `eval_NAME_loss` for each named set, and TRL's metrics likewise.

        Raises:
            ConfigError: If `eval_dataset` is given, or the data has no validation.
        """
        if eval_dataset is not None:
            raise ConfigError("With data=, evaluate() takes no dataset. Name the rows in data.validation_sets.")
        if not self.is_in_train:
            self.data.check_ranks(self.data_state)
        return super().evaluate(None, *others, **keywords)

    def predict(self, *others: Any, **keywords: Any) -> Any:
        """Refuse: a dataset that is passed here would not be rendered and masked as the data is."""
        raise ConfigError("With data=, there is no predict(). Run the model on data.validation_dataloaders(state).")

    def get_train_dataloader(self) -> Any:
        """A loader that starts at the current state each time. It is this rank's share already."""
        return self.data.train_dataloader(lambda: self.data_state)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The same loader, since the restored state has moved it already."""
        return dataloader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[int, ...]:
        """The length of the run, which follows the changes that a restored state has recorded."""
        progress, state = self._data_progress, self.data_state
        steps = args.max_steps if args.max_steps > 0 else progress.steps_of(args.num_train_epochs)
        end = self.data.skip(state, max(steps - state.step, 0))
        epochs = math.ceil(progress.epochs_at(end)) if state.step < steps else 0  # or a finished run takes a step more
        endless = end.step + 1
        samples_per_epoch = dataloader.batch_sampler.total_samples
        batch_size = self.data.skip(state).consumed_samples - state.consumed_samples
        return epochs, endless, samples_per_epoch, end.consumed_samples, batch_size, endless, steps

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any) -> tuple[list, None]:
        """The next step's micro-batches as one item, so that the trainer's loop accumulates nothing itself."""
        batch = self._data_progress.batch = next(epoch_iterator)
        return [self._micro_batches(batch)], None

    def training_step(self, model: Any, inputs: list[MicroBatch], num_items_in_batch: None = None) -> torch.Tensor:
        """Run the trainer's own step on each micro-batch, and return a loss whose mean over the ranks is the step's."""
        accelerator, total = self.accelerator, torch.zeros((), device=self.args.device)
        syncs_each = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        for micro_batch in inputs:
            is_last, weight = micro_batch is inputs[-1], micro_batch.weight
            # accelerate's backward divides by this number, whatever a subclass's compute_loss does.
            divisor = 1 / weight if weight else math.inf
            with (
                nullcontext() if is_last or syncs_each else accelerator.no_sync(model),
                replaced(accelerator, sync_gradients=is_last, gradient_accumulation_steps=divisor),
                self._running(micro_batch),
            ):
                loss = super().training_step(model, micro_batch.inputs, self._items_in(micro_batch))
            total += weight * loss.to(total.device)
        return total

    def get_eval_dataloader(self, eval_dataset: None = None) -> dict[str, Any]:
        """The loader of each validation set, by name."""
        loaders = self.data.validation_dataloaders(self.data_state)
        if not loaders:
            raise ConfigError(
                "The trainer is to evaluate, but the data has no validation. Set data.validation, such as 0.05, and "
                "a data.limit_val_batches above 0."
            )
        return loaders

    def evaluation_loop(
        self, dataloader: dict[str, Any], *others: Any, metric_key_prefix: str = "eval", **keywords: Any
    ) -> EvalLoopOutput:
        """Go through all the sets in one evaluation, so that a callback such as early stopping is called once."""
        metrics: dict[str, float] = {}
        pooled, self._validation_samples = Means(), 0
        for name, loader in dataloader.items():
            self._means = Means()
            super().evaluation_loop(loader, *others, metric_key_prefix=metric_key_prefix, **keywords)
            means = self._means.over_ranks()
            pooled.update(means)
            if list(dataloader) != ["validation"]:
                metrics |= {f"{metric_key_prefix}_{name}_{key}": value for key, value in means.result().items()}
        metrics |= {f"{metric_key_prefix}_{key}": value for key, value in pooled.result().items()}
        # eval_on_start runs again at each resume, which must not change the order of later evaluations.
        if not self.is_in_train or self.data_state.step > self._data_progress.first_step:
            self._data_progress.state = self.data_state.advance_validation()
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=self._validation_samples)

    def prediction_step(self, model: Any, inputs: Batch, *others: Any, **keywords: Any) -> tuple[None, None, None]:
        """Add a batch to the means. The trainer gets no loss, since it would weigh all batches alike."""
        self._validation_samples += len(inputs.global_sample_ids)
        for micro_batch in self._validation_micro_batches(inputs):
            with self._running(micro_batch), torch.no_grad(), self.compute_loss_context_manager():
                prepared = self._prepare_inputs(micro_batch.inputs)
                loss = self.compute_loss(model, prepared, num_items_in_batch=self._items_in(micro_batch))
            self._means.add("loss", loss.item(), micro_batch.count)
        return None, None, None

    def floating_point_ops(self, inputs: list[MicroBatch]) -> int:
        """The trainer's estimate, over a step's micro-batches."""
        return sum(map(super().floating_point_ops, (micro_batch.inputs for micro_batch in inputs)))

    def _track_num_input_tokens(self, inputs: list[MicroBatch]) -> None:
        kind = self.args.include_num_input_tokens_seen
        if kind != "no":
            real = [micro_batch for micro_batch in inputs if micro_batch.tokens]
            tokens = sum(each.inputs["input_ids"].numel() if kind == "all" else each.tokens for each in real)
            self.state.num_input_tokens_seen += self._sum_over_ranks(tokens)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # Before the trainer's own files, so that every checkpoint that it finished has a data state.
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            self._data_progress.save(folder)
        super()._save_checkpoint(model, trial)

    @property
    def _library_module(self) -> Any:
        """The module of transformers or TRL that defines this trainer."""
        library = library_class(type(self))
        return sys.modules[library.__module__] if library else None

    def _sum_over_ranks(self, number: int) -> int:
        return int(self.accelerator.reduce(torch.tensor(number, device=self.args.device), "sum"))

    def _check_data(self, args: Any) -> None:
        batch = next(iter(self.get_train_dataloader()))
        if batch.global_loss_tokens is None or not self._can_train_on(set(batch.micro_batches[0])):
            raise ConfigError(
                f"{type(self).__name__} cannot train on these batches. It needs {self.data_needed}, "
                "data.layout=huggingface, and rows to tokenize, which a torch Dataset is not."
            )
        if args.eval_strategy != "no" or args.eval_on_start:
            self.get_eval_dataloader()

    def _agreeing_arguments(self, args: Any) -> dict[str, tuple[Any, ...]]:
        """For a field of `args`, the values beside its default that say what happens anyway."""
        config = self.data.config
        return {
            "per_device_train_batch_size": (config.micro_batch_size,),
            "per_device_eval_batch_size": (config.validation_micro_batch_size or config.micro_batch_size,),
            "max_length": (config.max_length,),
            "pad_to_multiple_of": (None, config.pad_to_multiple_of),
            "dataloader_pin_memory": (config.pin_memory, False) if args.use_cpu else (config.pin_memory,),
            "remove_unused_columns": (False,),
            "label_names": (["labels"],),
        }

    def _arguments_for_trainer(self, args: Any) -> Any:
        return args

    def _placeholder_dataset(self, tokenizer: Any) -> Any:
        """What the trainer's constructor gets in place of its datasets."""
        return [{}]

    def _can_train_on(self, keys: set[str]) -> bool:
        """Whether a micro-batch with these keys suits the trainer."""
        raise NotImplementedError

    def _micro_batches(self, batch: Batch) -> list[MicroBatch]:
        """The forward passes of a step. Every rank has the same number."""
        raise NotImplementedError

    def _validation_micro_batches(self, batch: Batch) -> list[MicroBatch]:
        return self._micro_batches(batch)

    def _items_in(self, micro_batch: MicroBatch) -> torch.Tensor | None:
        """The `num_items_in_batch` with which `compute_loss` gives this micro-batch's mean."""
        return None

    def _running(self, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        """The context of one pass. In it, `compute_loss` does not multiply by the number of ranks: `weight` does."""
        return replaced(self.args, average_tokens_across_devices=False)


def _by_name(constructor: Any, positional: tuple[Any, ...]) -> dict[str, Any]:
    parameters = inspect.signature(constructor).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(positional) > len(names):
        raise ConfigError("With data=, pass this trainer's arguments by name, as in model=model, args=args.")
    return dict(zip(names, positional, strict=False))
