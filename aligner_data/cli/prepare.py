"""`aligner-data prepare`: fill the cache, and say what training will see."""

import json
import os
import warnings

from omegaconf import DictConfig

import aligner_data
from aligner_data.cli import app
from aligner_data.cli.terminal import new_console
from aligner_data.errors import NoStepFitsError


def main() -> None:
    """Prepare each config that the command line asks for. Under torchrun all ranks work, and the first prints."""
    app.run(_prepare)


def _prepare(config: DictConfig) -> None:
    # These load torch, which `--cfg job` and a misspelt key should not wait for.
    from aligner_data.cli.summary import print_summary, warn_of_overlap
    from aligner_data.training.loop import last_step_of

    # Ranks share the work through the cache folder, so they need no process group.
    try:
        data = aligner_data.DataModule.from_config(config.data, topology=aligner_data.Topology())
    except NoStepFitsError as error:
        warnings.warn(f"Training will not start: {error}", stacklevel=1)
        config.data.last_batch = "pad"
        data = aligner_data.DataModule.from_config(config.data, topology=aligner_data.Topology())
    if os.environ.get("RANK", "0") != "0":
        return
    if config.format == "json":
        print(json.dumps(data.report()))
    else:
        print_summary(new_console(), data, last_step_of(data, data.initial_state(), config.trainer))
    warn_of_overlap(data)
