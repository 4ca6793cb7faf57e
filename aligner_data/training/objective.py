"""What the shared loop asks of SFT, DPO and PPO."""

from typing import Protocol

import torch

from aligner_data import Batch, DataState
from aligner_data.training.metrics import Metrics
from aligner_data.training.optimizer import Optimizer


class Objective(Protocol):
    """One kind of training. All that it remembers between steps is in `modules`, which checkpoints hold."""

    modules: torch.nn.ModuleDict

    def train_step(self, batch: Batch, state: DataState, optimizer: Optimizer, metrics: Metrics) -> None:
        """Learn from this rank's share of the step after `state`, and add at least `loss` to the metrics."""

    def evaluate(self, batch: Batch, metrics: Metrics) -> None:
        """Measure one validation step."""
