"""`Trainer` and `SFTTrainer`: the loss is the mean over the targets of the whole step."""

from typing import Any

import torch

from aligner_data import Batch
from aligner_data.huggingface.adapter import Adapter
from aligner_data.huggingface.micro_batches import MicroBatch
from aligner_data.huggingface.packs import check_packs_stay_apart
from aligner_data.huggingface.trl_adapters import SupervisedAdapter

IGNORED = -100


class TrainerAdapter(Adapter):
    """A `Trainer` that takes `data=`, the data config, in place of `train_dataset` and `eval_dataset`."""

    arguments_class = "TrainingArguments"
    data_needed = "data.task=sft"
    _has_tried_a_pack = False

    def training_step(self, model: Any, inputs: list[MicroBatch], num_items_in_batch: None = None) -> torch.Tensor:
        """Run a step, if the model suits the batches."""
        self._try_a_pack(model)
        return super().training_step(model, inputs)

    def prediction_step(self, model: Any, *others: Any, **keywords: Any) -> tuple[None, None, None]:
        """Evaluate a batch, if the model suits it."""
        self._try_a_pack(model)
        return super().prediction_step(model, *others, **keywords)

    def _try_a_pack(self, model: Any) -> None:
        # No sooner than the first step, because only then is the model on its device, wrapped and able to run.
        if self.data.config.pack_to is not None and not self._has_tried_a_pack:
            with self.compute_loss_context_manager():
                check_packs_stay_apart(model, self.args)
            self._has_tried_a_pack = True

    def _can_train_on(self, keys: set[str]) -> bool:
        return keys >= {"input_ids", "labels", "num_items_in_batch"}

    def _micro_batches(self, batch: Batch) -> list[MicroBatch]:
        assert batch.global_loss_tokens is not None
        weight_of_a_target = self.args.world_size / max(batch.global_loss_tokens, 1)
        micro_batches = []
        for tensors, ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
            inputs, tokens = _without_filler(tensors, [place for place, each in enumerate(ids) if each is not None])
            targets = int((inputs["labels"][:, 1:] != IGNORED).sum())
            if not targets:
                # Every rank must make each pass. Its weight is 0, but a mean over no target would be NaN even so.
                inputs["labels"] = inputs["input_ids"].clone()
            weight = targets * weight_of_a_target
            micro_batches.append(MicroBatch(inputs=inputs, count=targets, weight=weight, tokens=tokens))
        return micro_batches

    def _items_in(self, micro_batch: MicroBatch) -> torch.Tensor:
        return torch.tensor(max(micro_batch.count, 1), device=self.args.device)


class SftAdapter(SupervisedAdapter, TrainerAdapter):
    """An `SFTTrainer` that takes `data=`, the data config, in place of `train_dataset` and `eval_dataset`."""

    arguments_class = "SFTConfig"
    metric_gather = "gather_for_metrics"


def _without_filler(tensors: dict[str, Any], real: list[int]) -> tuple[dict[str, Any], int]:
    """The model's inputs, and the tokens of the real samples. Filler stays only where there is nothing else."""
    inputs = {name: value for name, value in tensors.items() if name != "num_items_in_batch"}
    if not real:
        return inputs, 0
    if "cu_seq_lens_q" in inputs:
        return inputs, int(inputs["cu_seq_lens_q"][len(real)])  # a pack's padding comes after its samples
    inputs = {name: rows[real] for name, rows in inputs.items()}
    return inputs, int(inputs["attention_mask"].sum())
