"""`aligner-data prepare`: fill the cache, and say what training will see."""

import json
import logging
import os
from pathlib import Path

from omegaconf import DictConfig

from aligner_data.cli import app
from aligner_data.cli.defaults import data_config, describe_settings, open_data
from aligner_data.cli.summary import describe_preparation, print_summary
from aligner_data.cli.terminal import new_console
from aligner_data.config.training import last_step_of
from aligner_data.dataset.corpus import Corpus
from aligner_data.errors import ConfigError
from aligner_data.loaders.run import Run
from aligner_data.topology import Topology

logger = logging.getLogger(__name__)


def run(config: DictConfig) -> None:
    """Prepare the config's data. Under torchrun all ranks work, and the first prints."""
    given, target = data_config(config), None if config.to is None else Path(app.local_path("to", config.to))
    if target and given.task != "sft":
        raise ConfigError(f"to= writes input_ids and labels, which data.task={given.task} has no place for. Remove it.")
    if target and config.run is not None:
        raise ConfigError("prepare does not read a run's folder. Remove run=, and give the run's data keys instead.")
    # Ranks share the work through the cache folder, so they need no process group.
    data = open_data(given, lambda keys: Run(keys, Topology(), corpus=Corpus(keys, verify=config.verify)))
    if os.environ.get("RANK", "0") != "0":
        return
    if config.verify and data.pool.images:
        data.pool.images.decode_all()
        logger.info("Every image was decoded.")
    if target:
        from aligner_data.cli.sample_files import write_sample_files

        for path, samples in write_sample_files(data, target).items():
            logger.info("Wrote %s samples to %s.", f"{samples:,}", path)
    if config.format == "json":
        logger.info("%s", "\n".join([describe_settings(data.config), *describe_preparation(data)]))
        print(json.dumps(data.report()))
    else:
        console = new_console()
        console.print(describe_settings(data.config))
        print_summary(console, data, last_step_of(config.trainer, data.total_steps))
