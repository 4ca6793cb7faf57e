"""`aligner-data train`: the reference loop, on one process or under torchrun."""

import hashlib
import re
import signal
import sys
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

import aligner_data
from aligner_data.cli import app
from aligner_data.config.training import TINY_MODEL


def main() -> None:
    """Train, or resume, each run that the command line asks for."""
    app.run(_train)


def _train(config: DictConfig) -> None:
    # These load torch, which `--cfg job` and a misspelt key should not wait for.
    from aligner_data.config.sources import absolute
    from aligner_data.training import ranks
    from aligner_data.training.loop import train

    training = app.training_config(config)
    trainer, model = training.trainer, training.model
    trainer.output_dir = absolute(trainer.output_dir)
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        trainer.output_dir = str(Path(trainer.output_dir) / _job_folder_name(config))
    if trainer.resume_from is not None:
        trainer.resume_from = absolute(trainer.resume_from)
    if model.name != TINY_MODEL and (model_folder := Path(absolute(model.name))).is_dir():
        model.name = str(model_folder.resolve())

    ranks.join()
    if not train(aligner_data.DataModule.from_config(config.data), training):
        # The status tells a scheduler that work remains, and the exit ends a sweep too.
        sys.exit(128 + signal.SIGTERM)


def _job_folder_name(config: DictConfig) -> str:
    """A name that only this config gets, so that a repeated sweep resumes each job and no job resumes another."""
    overrides = [text for text in HydraConfig.get().overrides.task if not text.startswith("trainer.output_dir=")]
    # No = or comma, so that the folder can be named in an override.
    label = re.sub(r"[^\w.-]+", "_", " ".join(overrides).replace("=", "-"), flags=re.ASCII)[:120]
    digest = hashlib.sha256(OmegaConf.to_yaml(config, resolve=True, sort_keys=True).encode()).hexdigest()
    return f"{label or 'job'}-{digest[:10]}"
