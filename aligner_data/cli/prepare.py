"""`aligner-data prepare`: fill the cache, and say what training will see."""

import json
import logging
import os
from pathlib import Path

from omegaconf import DictConfig

from aligner_data.cli import app
from aligner_data.cli.defaults import data_config, describe_settings, open_data
from aligner_data.cli.terminal import new_console
from aligner_data.errors import ConfigError
from aligner_data.topology import Topology

logger = logging.getLogger(__name__)


def main() -> None:
    """Prepare each config that the command line asks for. Under torchrun all ranks work, and the first prints."""
    app.run(_prepare)


def _prepare(config: DictConfig) -> None:
    # `--cfg job` and a misspelt key should not wait for these.
    from aligner_data.cli.summary import describe_preparation, print_summary
    from aligner_data.dataset.corpus import Corpus
    from aligner_data.loaders.run import Run
    from aligner_data.training.last_step import last_step_of

    given, target = data_config(config), None if config.to is None else Path(app.local_path("to", config.to))
    if target and given.task != "sft":
        raise ConfigError(f"to= writes input_ids and labels, which data.task={given.task} has no place for. Remove it.")
    # Ranks share the work through the cache folder, so they need no process group.
    run = open_data(given, lambda data: Run(data, Topology(), corpus=Corpus(data, verify=config.verify)))
    if os.environ.get("RANK", "0") != "0":
        return
    if config.verify and run.pool.images:
        run.pool.images.decode_all()
        logger.info("Every image was decoded.")
    if target:
        from aligner_data.cli.sample_files import write_sample_files

        for path, samples in write_sample_files(run, target).items():
            logger.info("Wrote %s samples to %s.", f"{samples:,}", path)
    if config.format == "json":
        logger.info("%s", "\n".join([describe_settings(run.config), *describe_preparation(run)]))
        print(json.dumps(run.report()))
    else:
        console = new_console()
        console.print(describe_settings(run.config))
        print_summary(console, run, last_step_of(run, run.start, config.trainer))
