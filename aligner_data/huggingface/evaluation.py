"""Evaluation and prediction, in which each row counts once. With them, what all the trainers share is complete."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from aligner_data import Batch, ConfigError
from aligner_data.huggingface import arguments
from aligner_data.huggingface.hooks import replaced
from aligner_data.huggingface.micro_batches import Means, MicroBatch
from aligner_data.huggingface.opening import Rows
from aligner_data.huggingface.predictions import Predictions
from aligner_data.huggingface.training import Training

# These say which rows a run trains on, and so do not apply to a dataset that is evaluated.
_TRAINING_KEYS = (
    *("train", "blend", "samples_per_epoch", "weight_by", "weight_schedule", "deduplicate", "decontaminate"),
    *("validation", "validation_sets", "validation_by_source", "hold_out_by", "batch_size_schedule"),
    *("global_batch_tokens", "validation_global_batch_size", "validation_micro_batch_size"),
)


class Sets(NamedTuple):
    """What one evaluation goes through."""

    loaders: dict[str, Any]  # by the name of the set
    rows: Mapping[str, Rows]  # the datasets behind them, by the name of their source
    are_named: bool = False  # whether each set gets metrics under its own name
    are_the_runs: bool = False  # whether this counts as one of the run's validations


class Adapter(Training):
    """Evaluates on a `Batch` at a time, and weighs each pass by its real targets or pairs."""

    def evaluate(self, eval_dataset: Any = None, *others: Any, **keywords: Any) -> dict[str, float]:
        """Count each row once. Several sets give `eval_NAME_loss` for each, and `eval_loss` over all together."""
        if eval_dataset is None and self.eval_dataset is not self._datasets[1]:  # the script has replaced it
            eval_dataset = self.eval_dataset
        arguments.refuse(arguments.streams(eval_dataset))
        if not self.is_in_train:
            self.data.check_ranks(self.data_state)
        with replaced(self, eval_dataset=None):  # or the trainer would go through a dict of sets by itself
            return super().evaluate(eval_dataset, *others, **keywords)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Sets:
        """The loaders of a dataset, of one validation set, or of them all."""
        if not isinstance(eval_dataset, str | None):
            return self.get_test_dataloader(eval_dataset)
        loaders = self._validation_loaders(self.data_state)
        if eval_dataset is None:
            return Sets(loaders, self._rows, are_named=list(loaders) != ["validation"], are_the_runs=True)
        if eval_dataset not in loaders:
            raise ConfigError(f"There is no validation set {eval_dataset!r}. The sets are {', '.join(loaders)}.")
        return Sets({eval_dataset: loaders[eval_dataset]}, self._rows)

    def get_test_dataloader(self, test_dataset: Any) -> Sets:
        """A loader of all of a dataset's rows in order, read as the rows to train on are."""
        arguments.refuse(arguments.streams(test_dataset))
        config, rows = self.data.config, {"train": self._rows_of(test_dataset)}
        keys = {key: value for key, value in self._opened.items() if key not in _TRAINING_KEYS}
        micro = config.validation_micro_batch_size or config.micro_batch_size
        keys |= {"train": rows["train"].source, "shuffle": False, "last_batch": "pad", "micro_batch_size": micro}
        keys["global_batch_size"] = config.validation_global_batch_size or micro * self._place.dp_size
        data = self._module(keys, rows)
        return Sets({"test": data.train_dataloader(data.initial_state())}, rows)

    def evaluation_loop(
        self,
        dataloader: Sets,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Go through all the sets in one evaluation, so that a callback such as early stopping is called once."""
        metrics: dict[str, float] = {}
        pooled, self._validation_samples, self._validation_rows = Means(), 0, dataloader.rows
        for name, loader in dataloader.loaders.items():
            self._means = Means()
            self._predictions = Predictions(self.args, self.compute_metrics, keeps_all=description == "Prediction")
            with replaced(self.args, include_for_metrics=[]):
                super().evaluation_loop(loader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
            means, (arrays, users) = self._means.over_ranks(), self._predictions.finish()
            pooled = Means(pooled, means)
            prefix = f"{metric_key_prefix}_{name}_" if dataloader.are_named else f"{metric_key_prefix}_"
            found = means.result() | denumpify_detensorize(users)
            metrics |= {prefix + key.removeprefix(prefix): value for key, value in found.items()}
        metrics = {f"{metric_key_prefix}_{key}": value for key, value in pooled.result().items()} | metrics
        # eval_on_start runs again at each resume, which must not change the order of later evaluations.
        if dataloader.are_the_runs and (not self.is_in_train or self.data_state.step > self._first_step):
            self.data_state = self.data_state.advance_validation()
        return EvalLoopOutput(arrays.get("predictions"), arrays.get("label_ids"), metrics, self._validation_samples)

    def prediction_step(
        self, model: Any, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[None, None, None]:
        """Add a batch to the means. The trainer gets no loss, since it would weigh all batches alike."""
        self._validation_samples += len(inputs.global_sample_ids)
        for micro_batch in self._validation_passes(inputs, by_row=not prediction_loss_only):
            name = getattr(self.model, "main_input_name", "input_ids")
            ids = micro_batch.inputs.get(name) if isinstance(micro_batch.inputs, Mapping) else None
            with self._running(micro_batch):
                loss, logits, labels = super().prediction_step(
                    model, micro_batch.inputs, prediction_loss_only, ignore_keys=ignore_keys
                )
            if loss is not None:
                self._means.add("loss", loss.item(), micro_batch.count)
            if logits is not None and self.preprocess_logits_for_metrics is not None:
                logits = self.preprocess_logits_for_metrics(logits, labels)
            if self.args.process_index % self.get_tp_size() == 0:  # its peers have the same rows
                self._predictions.add(micro_batch, loss, logits, labels, ids)
        if not prediction_loss_only:
            self._predictions.end_step(inputs)
        return None, None, None

    def _validation_passes(self, batch: Batch, *, by_row: bool) -> list[MicroBatch]:
        """The passes of a validation step. With `by_row`, each sample must have rows of its own."""
        return self._passes(batch, self._validation_rows)
