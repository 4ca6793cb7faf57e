"""What the adapters of TRL's trainers share: a placeholder for the dataset, and metrics without filler."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from aligner_data.huggingface.adapter import Adapter
from aligner_data.huggingface.hooks import replaced
from aligner_data.huggingface.micro_batches import Means, MicroBatch


class TrlAdapter(Adapter):
    """An adapter for one of TRL's trainers."""

    required_attributes: ClassVar[tuple[str, ...]] = ("_metrics",)

    def _placeholder_dataset(self, tokenizer: Any) -> Any:
        from datasets import Dataset

        # From a conversation TRL learns to add the template's end of a turn to the tokens that stop generation.
        prompt = [{"role": "user", "content": ""}] if tokenizer.chat_template else ""
        return Dataset.from_list([{"prompt": prompt}])

    @contextmanager
    def _weighing_metrics(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Move what TRL records into the weighted means. TRL itself would give each micro-batch the same weight."""
        recorded: dict[str, list[float]] = defaultdict(list)
        with replaced(self, _metrics={"train": recorded, "eval": recorded}):
            yield
        recorded.pop("num_tokens", None)  # a running total of training, and no mean
        self._means.add_metrics(recorded, micro_batch)


class SupervisedAdapter(TrlAdapter):
    """An adapter for a trainer of TRL that takes tokenized samples."""

    required_methods = (*Adapter.required_methods, "_prepare_dataset")
    required_attributes = (*TrlAdapter.required_attributes, "_total_train_tokens")
    metric_gather: ClassVar[str]  # the method of the accelerator through which this trainer gathers all its metrics

    def training_step(self, model: Any, inputs: list[MicroBatch], num_items_in_batch: None = None) -> torch.Tensor:
        """Run a step, and record each metric once, as its mean over the whole step."""
        self._means = Means()
        with replaced(self, _total_train_tokens=0):
            loss = super().training_step(model, inputs)
        for name, mean in self._means.over_ranks().result().items():
            self._metrics["train"][name].append(mean)
        self._total_train_tokens += self._sum_over_ranks(sum(micro_batch.tokens for micro_batch in inputs))
        self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return loss

    def _prepare_dataset(self, dataset: Any, *others: Any, **keywords: Any) -> Any:
        return dataset

    def _arguments_for_trainer(self, args: Any) -> Any:
        if getattr(args, "pad_to_multiple_of", None) == "auto":
            args.pad_to_multiple_of = None  # TRL would put a number there, which a second trainer takes for the user's
        return args

    @contextmanager
    def _running(self, micro_batch: MicroBatch) -> Iterator[None]:
        # Each rank measures its own rows. TRL's gathers would count filler, and crash where ranks have unequal rows.
        alone = replaced(self.accelerator, **{self.metric_gather: lambda value, **_: value})
        with super()._running(micro_batch), self._weighing_metrics(micro_batch), alone:
            yield
