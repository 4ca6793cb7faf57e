"""The top level of every command's config, which conf/common.yaml builds on."""

from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from aligner_data.config.training import TrainingConfig


@dataclass(kw_only=True)
class CommandConfig(TrainingConfig):
    """What `train` needs, and what the other commands are asked.

    Attributes:
        data: The `data` node.
        format: `text`, or `json` to make `prepare`, `show` and `find` print one JSON value.
        run: The run's folder, for `show`, `find` and `export`.
        step: The step that `show` prints, or whose checkpoint `export` takes.
        source: The source of the row that `find` looks for.
        row: That row's number, from 0.
        verify: Whether `prepare` checks every byte of the cache.
        to: The folder that `export` writes.
        keep_days: `cache` removes what was last used more days ago.
        keep_gb: `cache` removes what was used longest ago, until so many gigabytes are left.
    """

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
