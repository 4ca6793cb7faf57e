"""Direct preference optimisation (Rafailov et al., 2023) against a frozen copy of the starting model."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from aligner_data import Batch, DataState, SampleId
from aligner_data.config.training import DpoConfig
from aligner_data.training.metrics import Metrics
from aligner_data.training.optimizer import Optimizer
from aligner_data.training.scoring import is_packed, score_targets, sum_by_sequence


class Dpo:
    """Every real pair of a step weighs the same. Dropout is off, so the loss starts at exactly ln 2."""

    def __init__(self, model: Any, config: DpoConfig) -> None:
        self._beta = config.beta
        reference = copy.deepcopy(model).requires_grad_(False)
        self.modules = torch.nn.ModuleDict({"policy": model, "reference": reference}).eval()

    def train_step(self, batch: Batch, state: DataState, optimizer: Optimizer, metrics: Metrics) -> None:
        """Accumulate the gradient of the step's mean over pairs, and apply it."""
        for micro_batch, pair_ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
            (self._summed_loss(micro_batch, pair_ids, metrics) / len(batch.global_sample_ids)).backward()
        optimizer.update()

    def evaluate(self, batch: Batch, metrics: Metrics) -> None:
        """Add each pair's loss and margin, and whether its chosen side wins."""
        for micro_batch, pair_ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
            self._summed_loss(micro_batch, pair_ids, metrics)

    def _summed_loss(
        self, micro_batch: dict[str, Any], pair_ids: Sequence[SampleId | None], metrics: Metrics
    ) -> torch.Tensor:
        policy = score_targets(self.modules["policy"], micro_batch).log_probs
        reference = score_targets(self.modules["reference"], micro_batch).log_probs
        rewards = self._beta * sum_by_sequence(policy - reference, micro_batch)
        real = [slot for slot, pair_id in enumerate(pair_ids) if pair_id is not None]
        if is_packed(micro_batch):
            chosen, rejected = rewards[0::2], rewards[1::2]
        else:
            chosen, rejected = rewards.chunk(2)
        margins = chosen[real] - rejected[real]
        loss = -torch.nn.functional.logsigmoid(margins).sum()
        # A tie is half right, so the untrained model scores chance.
        wins = (margins.sign() + 1) / 2
        metrics.add(len(real), loss=loss.item(), accuracy=wins.sum().item(), margin=margins.sum().item())
        return loss
