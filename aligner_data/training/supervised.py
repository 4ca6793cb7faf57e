"""SFT and DPO: the losses that are a sum over a step's micro-batches."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, cast

import torch

from aligner_data import Batch, DataState, SampleId
from aligner_data.config.training import DpoConfig
from aligner_data.training.optimizer import Optimizer
from aligner_data.training.ranks import Metrics
from aligner_data.training.scoring import score_targets

Ids = Sequence[SampleId | None]


class Supervised(ABC):
    """A micro-batch weighs as much as its share of the step, so the loss does not depend on how a step is split."""

    modules: torch.nn.ModuleDict

    def train_step(self, batch: Batch, state: DataState, optimizer: Optimizer, metrics: Metrics) -> None:
        """Accumulate the gradient of the step's mean loss, and apply it."""
        for micro_batch, ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
            self._share_of_loss(batch, micro_batch, ids, metrics).backward()
        optimizer.update()

    def evaluate(self, batch: Batch, metrics: Metrics) -> None:
        """Measure one validation step."""
        for micro_batch, ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
            self._share_of_loss(batch, micro_batch, ids, metrics)

    @abstractmethod
    def _share_of_loss(self, batch: Batch, micro_batch: dict[str, Any], ids: Ids, metrics: Metrics) -> torch.Tensor: ...


class Sft(Supervised):
    """The mean loss over all target tokens of a step."""

    def __init__(self, model: Any) -> None:
        self.modules = torch.nn.ModuleDict({"policy": model})

    def _share_of_loss(self, batch: Batch, micro_batch: dict[str, Any], ids: Ids, metrics: Metrics) -> torch.Tensor:
        model = self.modules["policy"].train(torch.is_grad_enabled())
        log_probs = score_targets(model, micro_batch).log_probs
        loss = -log_probs.sum()
        metrics.add(len(log_probs), loss=loss.item())
        return loss / cast(int, batch.global_loss_tokens)


class Dpo(Supervised):
    """DPO (Rafailov et al., 2023) against a frozen copy of the model. Dropout is off, so the loss starts at ln 2."""

    def __init__(self, model: Any, config: DpoConfig) -> None:
        self._beta = config.beta
        reference = copy.deepcopy(model).requires_grad_(False)
        self.modules = torch.nn.ModuleDict({"policy": model, "reference": reference}).eval()

    def _share_of_loss(self, batch: Batch, micro_batch: dict[str, Any], ids: Ids, metrics: Metrics) -> torch.Tensor:
        policy, reference = (score_targets(model, micro_batch).log_probs for model in self.modules.values())
        is_target = micro_batch["labels"] >= 0
        is_target[:, 0] = False
        offsets = micro_batch.get("cu_seq_lens_q")  # of a pack
        sequences = is_target if offsets is None else is_target[0].split(offsets.diff().tolist())
        by_sequence = (policy - reference).split([int(sequence.sum()) for sequence in sequences])
        rewards = self._beta * torch.stack([each.sum() for each in by_sequence])
        chosen, rejected = rewards.chunk(2) if offsets is None else (rewards[0::2], rewards[1::2])
        real = [slot for slot, pair_id in enumerate(ids) if pair_id is not None]
        margins = chosen[real] - rejected[real]
        loss = -torch.nn.functional.logsigmoid(margins).sum()
        wins = (margins.sign() + 1) / 2  # A tie is half right, so the untrained model scores chance.
        metrics.add(len(real), loss=loss.item(), accuracy=wins.sum().item(), margin=margins.sum().item())
        return loss / len(batch.global_sample_ids)
