"""Where a run ends. The commands that only look at a run ask this too, so it imports no torch."""

from typing import Protocol

from aligner_data import DataState
from aligner_data.config.training import TrainerConfig


class _CountsSteps(Protocol):
    def total_steps(self, epochs: int, state: DataState | None = None) -> int: ...


def last_step_of(data: _CountsSteps, state: DataState, config: TrainerConfig) -> int:
    """The nearer of `max_steps` and `max_epochs`, as a step. With neither, a run lasts one epoch."""
    if config.max_epochs is None:
        return config.max_steps or data.total_steps(1, state)
    end_of_epochs = data.total_steps(config.max_epochs, state)
    return min(end_of_epochs, config.max_steps or end_of_epochs)
