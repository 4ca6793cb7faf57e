"""Where a run ends. The commands that only look at a run ask this too, so it imports no torch."""

from aligner_data import DataModule, DataState
from aligner_data.config.training import TrainerConfig


def last_step_of(data: DataModule, state: DataState, config: TrainerConfig) -> int:
    """The step at which a run that stands at `state` ends."""
    if config.max_epochs is None:
        return config.max_steps or data.total_steps(1, state)
    end_of_epochs = data.total_steps(config.max_epochs, state)
    return min(end_of_epochs, config.max_steps or end_of_epochs)
