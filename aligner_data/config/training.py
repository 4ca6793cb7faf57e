"""The typed schema of the `model`, `trainer`, `dpo` and `ppo` nodes. It imports nothing heavy."""

import math
from dataclasses import dataclass, field
from operator import attrgetter

from aligner_data.errors import ConfigError

TINY_MODEL = "tiny"


@dataclass(kw_only=True)
class ModelConfig:
    """The `model` node.

    Attributes:
        name: `tiny` for a small random model, or a Hugging Face name or folder.
    """

    name: str = TINY_MODEL


@dataclass(kw_only=True)
class TrainerConfig:
    """The `trainer` node. With neither limit, a run lasts one epoch.

    Attributes:
        output_dir: The run's folder.
        max_steps: The step at which the run ends.
        max_epochs: The number of epochs after which the run ends, if that comes sooner.
        val_check_interval: The steps between validations. 0 turns validation off.
        save_interval: The steps between checkpoints. With 0, only the end is saved.
        keep_checkpoints: How many of the newest checkpoints stay.
        learning_rate: AdamW's peak rate. By default it is 1e-2 for `tiny` and 1e-5 for any other model.
        warmup_steps: The step at which the rate reaches its peak.
        skip_steps: Ranges [first, last] of steps to pass over.
        resume_from: Another run's checkpoint, which is read only while `output_dir` has none.
    """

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
    """The `dpo` node.

    Attributes:
        beta: The scale of the implicit reward.
    """

    beta: float = 0.1


@dataclass(kw_only=True)
class PpoConfig:
    """The `ppo` node.

    Attributes:
        reward: The name of a function in `aligner_data.training.rewards`, or the import path of your own.
        kl_coefficient: The penalty on each token for leaving the starting model.
        clip_range: How far a ratio of probabilities may leave 1 and still be rewarded.
        inner_epochs: The passes over a step's rollouts.
        minibatches: The updates in each pass.
    """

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


def end_of_skip(skip_steps: list[list[int]], step: int) -> int | None:
    """The furthest end of a range of `trainer.skip_steps` that holds a step, or None if it is trained on."""
    return max((last for first, last in skip_steps if first <= step <= last), default=None)


_LEAST_VALUES = {
    "trainer.max_steps": 1,
    "trainer.max_epochs": 1,
    "trainer.val_check_interval": 0,
    "trainer.save_interval": 0,
    "trainer.keep_checkpoints": 1,
    "trainer.learning_rate": 0,
    "trainer.warmup_steps": 0,
    "dpo.beta": 0,
    "ppo.kl_coefficient": 0,
    "ppo.clip_range": 0,
    "ppo.inner_epochs": 1,
    "ppo.minibatches": 1,
}
