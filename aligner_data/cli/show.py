"""`aligner-data show`: the samples of one step."""

import json
import logging

from omegaconf import DictConfig

import aligner_data
from aligner_data.cli import app
from aligner_data.cli.terminal import legend, new_console, print_sample
from aligner_data.errors import ConfigError

logger = logging.getLogger("aligner_data")


def main() -> None:
    """Show a step of a run's folder, or of a config alone."""
    app.run(_show)


def _show(config: DictConfig) -> None:
    # `--cfg job` and a misspelt key should not wait for these.
    from aligner_data.cli.launches import is_skipped, launches_of, required, steps_so_far
    from aligner_data.config.check import check_config
    from aligner_data.inspection import describe_step, recorded_state
    from aligner_data.order.stored import read_state
    from aligner_data.order.timeline import Timeline
    from aligner_data.run import Run

    required(config, "step", "1")
    step, launches = config.step, launches_of(config)
    if step < 1:
        raise ConfigError(f"step={step} is out of range. Steps count from 1, as in steps.jsonl.")
    if config.run is not None and not launches[0].state["step"] < step <= launches[-1].last_step:
        raise ConfigError(
            f"step={step} is out of range: the run in {config.run} has steps {launches[0].state['step'] + 1} to "
            f"{launches[-1].last_step}. For a later step, leave out run= and give the data's config."
        )
    launch = [launch for launch in launches if launch.state["step"] < step][-1]
    run = Run(check_config(launch.data), aligner_data.Topology(dp_size=launch.dp_size), state=read_state(launch.state))
    state = recorded_state(run, launch.state)
    state = Timeline(state).skip(step - 1 - state.step)
    samples = describe_step(run, state)

    if is_skipped(launch, step):
        logger.warning("Step %d is in trainer.skip_steps: these samples were passed over.", step)
    elif (trained := steps_so_far(config)) is not None and step > trained:
        logger.warning("The run has finished %d steps: these samples are still to come.", trained)
    if config.format == "json":
        print(json.dumps(samples))
        return
    console = new_console()
    console.print(f"Step {step}, in epoch {state.epoch}, holds {len(samples)} samples.", legend(console))
    for sample in samples:
        print_sample(console, sample)
