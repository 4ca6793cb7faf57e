"""`aligner-data prepare`: fill the cache, and say what training will see."""

import json
import logging
import os
import warnings

from omegaconf import DictConfig

from aligner_data.cli import app
from aligner_data.cli.terminal import new_console
from aligner_data.errors import NoStepFitsError
from aligner_data.topology import Topology

logger = logging.getLogger("aligner_data")


def main() -> None:
    """Prepare each config that the command line asks for. Under torchrun all ranks work, and the first prints."""
    app.run(_prepare)


def _prepare(config: DictConfig) -> None:
    # `--cfg job` and a misspelt key should not wait for these.
    from aligner_data.cli.summary import describe_preparation, print_summary, warn_of_overlap
    from aligner_data.config.check import check_config
    from aligner_data.dataset.corpus import Corpus
    from aligner_data.run import Run
    from aligner_data.training.last_step import last_step_of

    # Ranks share the work through the cache folder, so they need no process group.
    data = check_config(config.data)
    corpus = Corpus(data, verify=config.verify)
    try:
        run = Run(data, Topology(), corpus=corpus)
    except NoStepFitsError as error:
        warnings.warn(f"Training will not start: {error}", stacklevel=1)
        corpus.config.last_batch = "pad"
        run = Run(data, Topology(), corpus=corpus)
    if os.environ.get("RANK", "0") != "0":
        return
    if config.format == "json":
        print(json.dumps(run.report()))
        logger.info("%s", "\n".join(describe_preparation(run)))
    else:
        print_summary(new_console(), run, last_step_of(run, run.start, config.trainer))
    warn_of_overlap(run)
