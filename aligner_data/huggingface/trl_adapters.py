"""What the adapters of TRL's trainers share: its preparation of the rows, and metrics without filler."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any, ClassVar

import torch

from aligner_data.huggingface.evaluation import Adapter
from aligner_data.huggingface.hooks import replaced
from aligner_data.huggingface.micro_batches import Means, MicroBatch
from aligner_data.huggingface.rows import ROW, as_table, column_names, numbered
from aligner_data.huggingface.settings import Keys


class TrlAdapter(Adapter):
    """An adapter for one of TRL's trainers."""

    required_attributes: ClassVar[tuple[str, ...]] = ("_metrics",)

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        super().__init__(*positional, **keywords)
        if self.is_deepspeed_enabled and self.accelerator.state.deepspeed_plugin.zero_stage == 3:
            for model in filter(None, (self.model, getattr(self, "ref_model", None))):
                _declare_the_heads_weights(self.accelerator.unwrap_model(model))

    def _placeholder(self, processing_class: Any) -> Any:
        # From a conversation TRL learns to add the template's end of a turn to the tokens that stop generation, and
        # from the column of images to check the model for them.
        prompt = [{"role": "user", "content": ""}] if processing_class.chat_template else ""
        return as_table([{"prompt": prompt, **({"images": None} if self.data._images else {})}])

    @contextmanager
    def _weighing_metrics(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Move what TRL records into the weighted means. TRL itself would give each micro-batch the same weight."""
        recorded: dict[str, list[float]] = defaultdict(list)
        with replaced(self, _metrics={"train": recorded, "eval": recorded}):
            yield
        if tokens := recorded.pop("num_tokens", None):  # a running total of training, and no mean
            self._metrics["train" if self.model.training else "eval"]["num_tokens"] = tokens
        for name, values in recorded.items():
            for value in filterfalse(math.isnan, values):  # which says that there was nothing to measure
                self._means.add(name, value, micro_batch.metric_counts.get(name, micro_batch.count))


class SupervisedAdapter(TrlAdapter):
    """An adapter for a trainer of TRL that tokenizes its rows before it trains."""

    required_methods = (*Adapter.required_methods, "_prepare_dataset")
    required_attributes = (*TrlAdapter.required_attributes, "_total_train_tokens")
    metric_gather: ClassVar[str] = "gather"  # the accelerator's method through which the trainer gathers its metrics
    _prepare_again: Callable[[Any], Any] | None = None

    def _run_step(self, model: Any, micro_batches: list[MicroBatch]) -> torch.Tensor:
        """Record each metric once, as its mean over the whole step."""
        self._means = Means()
        with replaced(self, _total_train_tokens=0):
            loss = super()._run_step(model, micro_batches)
        for name, mean in self._means.over_ranks().result().items():
            self._metrics["train"][name].append(mean)
        self._total_train_tokens += self._sum_over_ranks(sum(micro_batch.tokens for micro_batch in micro_batches))
        self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return loss

    def _arguments_to_build(self, keys: Keys) -> dict[str, Any]:
        if self._trl_tokenizes:
            return {key: keys[key] for key in ("max_length", "pad_to_multiple_of") if key in keys}
        # For "auto" TRL would put a number there, which a second trainer would take for the user's.
        return {} if self._is_port else {"pad_to_multiple_of": None}

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, *others: Any) -> Any:
        if not self._trl_tokenizes:
            return dataset
        self._prepare_again = lambda rows: self._prepare_dataset(rows, processing_class, args, *others[:-1], "eval")
        args = copy.copy(args)
        args.max_length = self._given.get("max_length", args.max_length)
        return self._tokenized(numbered(dataset), processing_class, args, *others)

    def _tokenized(self, dataset: Any, processing_class: Any, args: Any, *others: Any) -> Any:
        """TRL's own preparation. `args` is a copy."""
        return super()._prepare_dataset(dataset, processing_class, args, *others)

    def _prepared(self, dataset: Any) -> Any:
        is_done = dataset is self.train_dataset or {ROW, "seq_lengths"} & set(column_names(dataset))
        return dataset if is_done or self._prepare_again is None else self._prepare_again(as_table(dataset))

    @contextmanager
    def _running(self, micro_batch: MicroBatch) -> Iterator[None]:
        with super()._running(micro_batch), self._weighing_metrics(micro_batch), self._gathering(micro_batch):
            yield

    def _gathering(self, micro_batch: MicroBatch) -> Any:
        # Each rank measures its own rows. TRL's gathers would count filler, and crash where ranks have unequal rows.
        return replaced(self.accelerator, **{self.metric_gather: lambda value, **_: value})


def _declare_the_heads_weights(model: Any) -> None:
    """Tell ZeRO 3 that TRL reads them outside the head. It fails if it learns that after it has traced a pass."""
    from deepspeed.runtime.zero import register_external_parameter

    head = model.get_output_embeddings()
    for parameter in () if head is None else head.parameters():
        register_external_parameter(model, parameter)
