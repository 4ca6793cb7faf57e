"""AdamW on gradients summed over the ranks, with a learning rate that is a function of the step."""

import math

import torch

from aligner_data.config.training import TINY_MODEL, TrainingConfig
from aligner_data.errors import ConfigError
from aligner_data.training import ranks

_MAX_GRADIENT_NORM = 1.0


class Optimizer:
    """Sums gradients where DDP averages them, so a loss is divided by the whole step's count and nothing else."""

    def __init__(self, modules: torch.nn.Module, config: TrainingConfig) -> None:
        peak = config.trainer.learning_rate
        if peak is None:
            peak = 1e-2 if config.model.name == TINY_MODEL else 1e-5
        self.schedule = {"learning_rate": peak, "warmup_steps": config.trainer.warmup_steps}
        self._parameters = [parameter for parameter in modules.parameters() if parameter.requires_grad]
        self.adam = torch.optim.AdamW(self._parameters, weight_decay=0.0)
        self._step = 0

    def start_step(self, step: int) -> float:
        """Set and return the learning rate of a step, from 1: a linear warm-up, then an inverse square root.

        It has no horizon, so a run that stops early and is then made longer equals an unbroken one.
        """
        progress = step / max(self.schedule["warmup_steps"], 1)
        rate = self.schedule["learning_rate"] * min(progress, 1 / math.sqrt(progress))
        for group in self.adam.param_groups:
            group["lr"] = rate
        self._step = step
        return rate

    def update(self) -> None:
        """Apply and clear the accumulated gradients. Every rank must call it, even one that held only filler."""
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        ranks.sum_in_place([parameter.grad for parameter in self._parameters])
        if not torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM).isfinite():
            raise ConfigError(
                f"The gradient of step {self._step} is not finite; no checkpoint holds it. "
                f"Lower trainer.learning_rate, or set 'trainer.skip_steps=[[{self._step},{self._step}]]'."
            )
        self.adam.step()
        self.adam.zero_grad()
