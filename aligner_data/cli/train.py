"""`aligner-data train`: the reference loop, on one process or under torchrun."""

import signal
import sys
from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

import aligner_data
from aligner_data.cli import app
from aligner_data.cli.defaults import data_config, open_data
from aligner_data.cli.sweeps import job_folder
from aligner_data.config.check import check_config
from aligner_data.order.stored import read_state
from aligner_data.order.timeline import Timeline
from aligner_data.training.trainable import check_trainable


def run(config: DictConfig) -> None:
    """Train, or resume, the config's run."""
    check_trainable(check_config(config.data))
    # These load torch, which a mistake should not wait for.
    from aligner_data.training import checkpoints, ranks
    from aligner_data.training.loop import Loop

    training = app.training_config(config)
    trainer, model = training.trainer, training.model
    trainer.output_dir = app.local_path("trainer.output_dir", trainer.output_dir)
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        trainer.output_dir = str(job_folder(Path(trainer.output_dir), config, HydraConfig.get().overrides.task))
    if trainer.resume_from is not None:
        trainer.resume_from = app.local_path("trainer.resume_from", trainer.resume_from)
    model.name = app.model_name(model.name)
    saved = checkpoints.peek_at_state(trainer, lambda state: Timeline(read_state(state)).settings_in_force)
    given = data_config(config, trains=True, saved=saved)
    if given.task == "dpo" and given.equal_micro_batches is None and given.rules_version != 1:
        given = replace(given, equal_micro_batches=False)  # the loop weighs each micro-batch by its share of the pairs

    ranks.join()
    data = open_data(given, aligner_data.DataModule.from_config)
    if not Loop(data, training).run():
        ranks.leave()
        # The status tells a scheduler that work remains, and the exit ends a sweep too.
        sys.exit(128 + signal.SIGTERM)
