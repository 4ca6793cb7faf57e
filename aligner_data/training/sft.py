"""Supervised fine-tuning: the mean loss over all target tokens of a step."""

from typing import Any, cast

import torch

from aligner_data import Batch, DataState
from aligner_data.training.metrics import Metrics
from aligner_data.training.optimizer import Optimizer
from aligner_data.training.scoring import score_targets


class Sft:
    """Every target token weighs the same, whichever rank and micro-batch it falls in."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.modules = torch.nn.ModuleDict({"policy": model})

    def train_step(self, batch: Batch, state: DataState, optimizer: Optimizer, metrics: Metrics) -> None:
        """Accumulate the gradient of the step's token mean, and apply it."""
        self._model.train()
        for micro_batch in batch.micro_batches:
            (self._summed_loss(micro_batch, metrics) / cast(int, batch.global_loss_tokens)).backward()
        optimizer.update()

    def evaluate(self, batch: Batch, metrics: Metrics) -> None:
        """Add the loss of each target token."""
        self._model.eval()
        for micro_batch in batch.micro_batches:
            self._summed_loss(micro_batch, metrics)

    def _summed_loss(self, micro_batch: dict[str, Any], metrics: Metrics) -> torch.Tensor:
        log_probs = score_targets(self._model, micro_batch).log_probs
        loss = -log_probs.sum()
        metrics.add(len(log_probs), loss=loss.item())
        return loss
