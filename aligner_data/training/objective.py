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
        """Learn from one step.

        Args:
            batch: This rank's share of the step.
            state: The state before the step.
            optimizer: Applies the gradients.
            metrics: Receives at least `loss`.
        """

    def evaluate(self, batch: Batch, metrics: Metrics) -> None:
        """Measure one validation step.

        Args:
            batch: This rank's share of a validation step.
            metrics: Receives the sums.
        """
