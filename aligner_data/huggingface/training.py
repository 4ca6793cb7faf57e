"""Makes each `Batch` one of a trainer's optimizer steps."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch

from aligner_data import Batch
from aligner_data.huggingface.hooks import replaced
from aligner_data.huggingface.micro_batches import IGNORED, MicroBatch, Sample, real_tokens
from aligner_data.huggingface.opening import Rows
from aligner_data.huggingface.position import Position


class Training(Position):
    """Runs a step's micro-batches through the trainer's own `training_step`, and weighs their gradients."""

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any) -> tuple[list, None]:
        """As many items as the trainer's loop counts to a step. The last holds all of the step's micro-batches."""
        if self.control.should_training_stop:
            return [], None
        self._batch = next(self._batches or epoch_iterator)
        return [*[[]] * (num_batches - 1), self._step_of(self._batch)], None

    def training_step(self, model: Any, inputs: list[MicroBatch], num_items_in_batch: None = None) -> torch.Tensor:
        """Run the trainer's own step on each micro-batch, and return a loss whose mean over the ranks is the step's."""
        return self._run_step(model, inputs) if inputs else torch.zeros((), device=self.args.device)

    def floating_point_ops(self, inputs: list[MicroBatch]) -> int:
        """The trainer's estimate, over a step's micro-batches."""
        return sum(map(super().floating_point_ops, (micro_batch.inputs for micro_batch in inputs)))

    def _run_step(self, model: Any, micro_batches: list[MicroBatch]) -> torch.Tensor:
        total = torch.zeros((), device=self.args.device)
        for micro_batch in micro_batches:
            with (
                self._accumulating(model, micro_batch.weight, micro_batch is micro_batches[-1]),
                self._running(micro_batch),
                replaced(self, current_gradient_accumulation_steps=micro_batch.passes),
            ):
                loss = super().training_step(model, micro_batch.inputs, micro_batch.items)
            total += micro_batch.weight * loss.to(total.device)
        return total

    @contextmanager
    def _accumulating(self, model: Any, weight: float, is_last: bool) -> Iterator[None]:
        """Add a pass's gradient, times `weight`, whatever a subclass's `compute_loss` does."""
        accelerator, backward = self.accelerator, self.accelerator.backward
        syncs: AbstractContextManager[Any]
        if is_last or self.is_deepspeed_enabled or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"):
            syncs = nullcontext()
        elif getattr(self, "is_distributed_loading_by_transformers", False) and hasattr(model, "reshard"):
            syncs = self._defer_fsdp_gradient_reduction()
        else:
            syncs = accelerator.no_sync(model)

        def weighted(loss: torch.Tensor, **options: Any) -> None:
            backward(loss * weight, **options)

        with syncs, replaced(accelerator, sync_gradients=is_last, gradient_accumulation_steps=1, backward=weighted):
            yield

    def _step_of(self, batch: Batch) -> list[MicroBatch]:
        """The forward passes of a training step, weighted so that its loss is the mean over the whole step."""
        micro_batches = self._passes(batch, self._rows)
        if self._keeps_micro_batches:
            return self._weighted_as_in_trl(micro_batches)
        total = batch.global_loss_tokens if self.task == "sft" else len(batch.global_sample_ids)
        for each in micro_batches:
            each.weight = each.count * self._place.dp_size / (total or 1)
        return micro_batches

    def _weighted_as_in_trl(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Leave the scaling to the trainer, which then counts the real micro-batches and their targets alone."""
        inputs = [each.inputs if each.samples else _without_targets(each.inputs) for each in micro_batches]
        items = self._get_num_items_in_batch(inputs, self.args.device)
        real = sum(int(each.real_ranks.sum()) for each in micro_batches if each.real_ranks is not None)
        for each in micro_batches:
            each.weight, each.items, each.passes = float(bool(each.samples)), items, real / self.args.world_size
        return micro_batches

    def _passes(self, batch: Batch, rows: Mapping[str, Rows]) -> list[MicroBatch]:
        """This rank's forward passes. Every rank makes each, so one with no real sample runs on filler."""
        samples = iter(zip(batch.sample_ids, batch.sample_parts, batch.extras, strict=True))
        is_real = torch.tensor([[any(ids) for ids in batch.micro_batch_ids]], dtype=torch.int32)
        is_real = self.accelerator.gather(is_real.to(self.args.device)).cpu()
        source, first = batch.global_sample_ids[0]
        collate = rows[source].collate if source in rows else None
        micro_batches = []
        for tensors, ids, ranks in zip(batch.micro_batches, batch.micro_batch_ids, is_real.T.bool(), strict=True):
            real = [place for place, each in enumerate(ids) if each is not None]
            own = list(islice(samples, len(real)))
            if not ranks.any():
                continue
            if collate is None:
                inputs = self._inputs_of(tensors, real, len(ids), [extras for *_, extras in own])
            elif batch.global_loss_tokens is None and None not in ids:
                inputs = tensors  # the loader has collated these items
            else:
                inputs = collate([(row, part) for (_, row), part, _ in own] or [(first, batch.global_sample_parts[0])])
            micro_batches.append(self._measured(inputs, [(*each, part) for each, part, _ in own]))
            micro_batches[-1].real_ranks = ranks
        return micro_batches

    def _track_num_input_tokens(self, inputs: list[MicroBatch]) -> None:
        kind = self.args.include_num_input_tokens_seen
        if kind != "no" and inputs:
            real = [micro_batch for micro_batch in inputs if micro_batch.tokens]
            tokens = sum(each.inputs["input_ids"].numel() if kind == "all" else each.tokens for each in real)
            self.state.num_input_tokens_seen += self._sum_over_ranks(tokens)

    def _sum_over_ranks(self, number: int) -> int:
        total = int(self.accelerator.reduce(torch.tensor(number, device=self.args.device), "sum"))
        return total // self.get_tp_size()

    # What follows differs from trainer to trainer.

    def _inputs_of(self, tensors: dict[str, Any], real: list[int], size: int, extras: list[dict[str, Any]]) -> Any:
        """One of our micro-batches, of `size` samples, as the trainer takes it: the `real` ones, or else one filler."""
        raise NotImplementedError

    def _measured(self, inputs: Any, samples: list[Sample]) -> MicroBatch:
        """A pass over these real samples, with its counts."""
        tokens = real_tokens(inputs) if samples else 0
        return MicroBatch(inputs=inputs, count=len(samples), samples=samples, tokens=tokens)

    def _running(self, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        """The context of one pass. If it has a share as its weight, `compute_loss` must not count the ranks again."""
        is_trls = self._keeps_micro_batches and self.model.training
        return nullcontext() if is_trls else replaced(self.args, average_tokens_across_devices=False)


def _without_targets(inputs: Any) -> dict[str, Any]:
    names = [name for name in ("labels", "shift_labels") if torch.is_tensor(inputs.get(name))]
    return {**inputs, **{name: torch.full_like(inputs[name], IGNORED) for name in names}}
