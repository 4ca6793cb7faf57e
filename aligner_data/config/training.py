"""The schema of the commands, which conf/common.yaml builds on. docs/training.md explains each key."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from aligner_data.errors import ConfigError

TINY_MODEL = "tiny"


@dataclass(kw_only=True)
class ModelConfig:
    """The `model` node."""

    name: str = TINY_MODEL


@dataclass(kw_only=True)
class TrainerConfig:
    """The `trainer` node. With neither limit, a run lasts one epoch."""

    output_dir: str = "outputs/run"
    max_steps: int | None = None
    max_epochs: int | None = None
    val_check_interval: int | None = 20
    save_interval: int | None = 20
    keep_checkpoints: int = 3
    learning_rate: float | None = None
    warmup_steps: int = 10
    skip_steps: list[list[int]] = field(default_factory=list)
    resume_from: str | None = None


@dataclass(kw_only=True)
class DpoConfig:
    """The `dpo` node."""

    beta: float = 0.1


@dataclass(kw_only=True)
class PpoConfig:
    """The `ppo` node."""

    reward: str = "aligner_data.training.rewards.answer_or_plain_text"
    kl_coefficient: float = 0.001
    clip_range: float = 0.2
    inner_epochs: int = 2
    minibatches: int = 2


@dataclass(kw_only=True)
class TrainingConfig:
    """All that a run needs besides its data."""

    model: ModelConfig = field(default_factory=ModelConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    dpo: DpoConfig = field(default_factory=DpoConfig)
    ppo: PpoConfig = field(default_factory=PpoConfig)

    def check(self) -> None:
        """Check the ranges of the values."""
        for key, least in _LEAST_VALUES.items():
            value = attrgetter(key)(self)
            if value is not None and not least <= value < math.inf:
                raise ConfigError(f"{key}={value} is out of range. Use a finite number of at least {least}.")
        for span in self.trainer.skip_steps:
            if len(span) != 2 or not 1 <= span[0] <= span[1]:
                raise ConfigError(
                    f"trainer.skip_steps holds {span}, which is not a range [first,last] with 1 <= first <= last. "
                    "To skip steps 41 to 43 and step 50, write 'trainer.skip_steps=[[41,43],[50,50]]'."
                )


@dataclass(kw_only=True)
class CommandConfig(TrainingConfig):
    """What `train` needs, and what the other commands are asked."""

    data: Any = MISSING
    format: str = "text"
    run: str | None = None
    step: int | None = None
    source: str | None = None
    row: int | None = None
    verify: bool = False
    to: str | None = None
    keep_days: float | None = None
    keep_gb: float | None = None


ConfigStore.instance().store(name="aligner_data_command", node=CommandConfig, provider="aligner_data")


def last_step_of(trainer: TrainerConfig, steps_in: Callable[[int], int]) -> int:
    """The nearer of `max_steps` and `max_epochs`, or else one epoch. `steps_in` counts the steps of so many epochs."""
    if trainer.max_epochs is None:
        return trainer.max_steps or steps_in(1)
    return min(end := steps_in(trainer.max_epochs), trainer.max_steps or end)


def end_of_skip(skip_steps: list[list[int]], step: int) -> int | None:
    """The furthest end of a range of `trainer.skip_steps` that holds a step, or None if it is trained on."""
    return max((last for first, last in skip_steps if first <= step <= last), default=None)


_LEAST_VALUES = {
    **dict.fromkeys(("trainer.max_steps", "trainer.max_epochs", "trainer.keep_checkpoints"), 1),
    **dict.fromkeys(("trainer.val_check_interval", "trainer.save_interval"), 0),
    **dict.fromkeys(("trainer.learning_rate", "trainer.warmup_steps"), 0),
    **dict.fromkeys(("dpo.beta", "ppo.kl_coefficient", "ppo.clip_range"), 0),
    **dict.fromkeys(("ppo.inner_epochs", "ppo.minibatches"), 1),
}
