"""The top level of every command's config, which conf/common.yaml builds on."""

from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from aligner_data.config.training import TrainingConfig


@dataclass(kw_only=True)
class CommandConfig(TrainingConfig):
    """What `train` needs, and what the other commands are asked. docs/training.md explains each key."""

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
