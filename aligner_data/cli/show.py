"""`aligner-data show`: the samples of one step."""

import json
import logging

from omegaconf import DictConfig

from aligner_data.cli import app
from aligner_data.cli.defaults import describe_settings
from aligner_data.cli.launches import steps_so_far, stretches_of
from aligner_data.cli.terminal import legend, new_console, print_sample
from aligner_data.errors import ConfigError
from aligner_data.inspection import describe_step

_REMARKS = {
    "skipped": "It is in trainer.skip_steps, so they were passed over.",
    "to_come": "The run has not finished this step, so they are still to come.",
}

logger = logging.getLogger(__name__)


def run(config: DictConfig) -> None:
    """Show a step of a run's folder, or of the config alone."""
    app.required(config, "step", 1)
    step, stretches = config.step, stretches_of(config)
    if step < 1:
        raise ConfigError(f"step={step} is out of range. Steps count from 1, as in steps.jsonl.")
    if config.run is not None and not stretches[0].state.step < step <= stretches[-1].last_step:
        raise ConfigError(
            f"step={step} is out of range: the run in {config.run} has steps {stretches[0].state.step + 1} to "
            f"{stretches[-1].last_step}. For a later step, leave out run= and give the data's config."
        )
    stretch = [each for each in stretches if each.state.step < step][-1]
    data = stretch.run()
    *_, (state, _) = stretch.courses(data, step)
    state = data.timeline(state).skip(step - 1 - state.step)
    samples, trained = describe_step(data, state), steps_so_far(config)

    status = "planned" if trained is None else "trained" if step <= trained else "to_come"
    status = "skipped" if stretch.is_skipped(step) else status
    if config.format == "json":
        logger.info("%s", describe_settings(data.config))
        print(json.dumps([{**sample, "status": status} for sample in samples]))
        return
    console = new_console()
    console.print(describe_settings(data.config))
    heading = f"Step {step}, in epoch {state.epoch}, holds {len(samples)} samples. {_REMARKS.get(status, '')}"
    console.print(heading.rstrip(), legend(console))
    if stretch.is_outdated:
        console.print("The data has changed since. These are the texts, rows and lines of then.")
    for sample in samples:
        print_sample(console, sample)
