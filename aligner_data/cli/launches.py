"""The stretches of steps that `show` and `find` look into: a run's recorded launches, or a config's one."""

from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from aligner_data import DataModule, Topology
from aligner_data.config.sources import absolute
from aligner_data.errors import ConfigError
from aligner_data.training import journal
from aligner_data.training.history import Launch, read_history
from aligner_data.training.loop import last_step_of


def launches_of(config: DictConfig) -> list[Launch]:
    """Oldest first. Each one's `last_step` is where the next took over, or else the run's planned end."""
    if config.run is None:
        data = DataModule.from_config(config.data, topology=Topology())
        state = data.initial_state()
        skipped = [list(span) for span in config.trainer.skip_steps]
        end = last_step_of(data, state, config.trainer)
        return [Launch(state=state.to_dict(), data=data.config.to_dict(), dp_size=1, skip_steps=skipped, last_step=end)]
    launches = read_history(Path(absolute(config.run)))
    ends = [*(launch.state["step"] for launch in launches[1:]), launches[-1].last_step]
    return [
        replace(launch, data=_with_overrides(launch.data, config.data), last_step=end)
        for launch, end in zip(launches, ends, strict=True)
    ]


def steps_so_far(config: DictConfig) -> int | None:
    """The last step that the run has trained; None without a run."""
    return None if config.run is None else journal.last_step(Path(absolute(config.run)) / journal.STEPS)


def is_skipped(launch: Launch, step: int) -> bool:
    """Whether `trainer.skip_steps` passed over this step."""
    return any(first <= step <= last for first, last in launch.skip_steps)


def required(config: DictConfig, key: str, example: str) -> None:
    """Refuse a command line that lacks `key`."""
    if config[key] is None:
        raise ConfigError(f"{key} is not set. Add it, as in {key}={example}.")


def _with_overrides(recorded: dict[str, object], typed: DictConfig) -> dict[str, object]:
    """The run's data config under the `data.` keys of this command line, which say where its files are now."""
    paths = [text.lstrip("+~").partition("=")[0].split(".") for text in HydraConfig.get().overrides.task]
    given = {path[1]: typed[path[1]] for path in paths if path[0] == "data" and len(path) > 1}
    if not given:
        return recorded
    return {str(key): value for key, value in OmegaConf.to_container(OmegaConf.merge(recorded, given)).items()}  # type: ignore[union-attr]
