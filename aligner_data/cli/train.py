"""`aligner-data train`: the reference loop, on one process or under torchrun."""

import hashlib
import re
import signal
import sys
from pathlib import Path
from typing import cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import to_absolute_path
from omegaconf import DictConfig, OmegaConf

import aligner_data
from aligner_data.cli import app
from aligner_data.training.config import TINY_MODEL, TrainingConfig


def main() -> None:
    """Train, or resume, each run that the command line asks for."""
    app.run(_train)


def _train(config: DictConfig) -> None:
    training = cast(TrainingConfig, OmegaConf.to_object(OmegaConf.merge(config, {"data": None})))
    training.check()
    trainer, model = training.trainer, training.model
    trainer.output_dir = to_absolute_path(str(Path(trainer.output_dir).expanduser()))
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        trainer.output_dir = str(Path(trainer.output_dir) / _job_folder_name(config))
    if trainer.resume_from is not None:
        trainer.resume_from = to_absolute_path(str(Path(trainer.resume_from).expanduser()))
    model_folder = Path(to_absolute_path(str(Path(model.name).expanduser())))
    if model.name != TINY_MODEL and model_folder.is_dir():
        model.name = str(model_folder.resolve())

    # These load torch, which `--cfg job` and a misspelt key should not wait for.
    from aligner_data.training import ranks
    from aligner_data.training.loop import train

    ranks.join()
    if not train(aligner_data.DataModule.from_config(config.data), training):
        # The status tells a scheduler that work remains, and the exit ends a sweep too.
        sys.exit(128 + signal.SIGTERM)


def _job_folder_name(config: DictConfig) -> str:
    """A name that only this config gets, so that a repeated sweep resumes each job and no job resumes another."""
    overrides = [text for text in HydraConfig.get().overrides.task if not text.startswith("trainer.output_dir=")]
    label = re.sub(r"[^\w.=,-]+", "_", ",".join(overrides), flags=re.ASCII)[:120]
    digest = hashlib.sha256(OmegaConf.to_yaml(config, resolve=True, sort_keys=True).encode()).hexdigest()
    return f"{label or 'job'}-{digest[:10]}"
