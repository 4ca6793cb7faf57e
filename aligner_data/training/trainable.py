"""Refuses a data config that the reference loop cannot train on, before any data is read. It imports no torch."""

from aligner_data import DataConfig
from aligner_data.errors import ConfigError

TASKS_WITHOUT_LOOP = ("kto", "regression")


def no_loop_message(task: str) -> str:
    """Say what to do about a task that `train` does not run."""
    return (
        f"aligner-data train has no reference loop for data.task={task}, only for sft, dpo and ppo. Use the "
        "DataModule in your own loop: docs/data-formats.md shows the loss. prepare, show and find work for this task."
    )


def check_trainable(config: DataConfig) -> None:
    """Refuse the settings that a `DataModule` accepts and the loop cannot use."""
    if config.task in TASKS_WITHOUT_LOOP:
        raise ConfigError(no_loop_message(config.task))
    if config.layout != "huggingface":
        raise ConfigError(
            f"data.layout={config.layout} is for your own Megatron loop; "
            "aligner-data train runs Hugging Face models. Set data.layout=huggingface."
        )
    if config.task == "ppo" and config.max_new_tokens < 1:
        raise ConfigError(
            f"data.max_new_tokens={config.max_new_tokens} leaves PPO no token to sample, and so nothing to reward. "
            "Use 1 or more."
        )
