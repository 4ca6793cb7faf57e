"""The stretches of steps that `show` and `find` look into: a run's recorded launches, or a config's one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from aligner_data import DataModule, Topology
from aligner_data.config.check import check_config
from aligner_data.config.sources import absolute, hold_out
from aligner_data.config.training import end_of_skip
from aligner_data.errors import ConfigError
from aligner_data.training import journal
from aligner_data.training.history import Launch, read_history
from aligner_data.training.last_step import last_step_of

_MOVABLE = ("tokenizer", "chat_template", "cache_dir")


def launches_of(config: DictConfig) -> list[Launch]:
    """Oldest first. Each one's `last_step` is where the next took over, and its `data` names a blend and no more."""
    if config.run is None:
        data = DataModule.from_config(config.data, topology=Topology())
        state, keys = data.initial_state(), _training_only(data.config.to_dict())
        skipped, end = [list(span) for span in config.trainer.skip_steps], last_step_of(data, state, config.trainer)
        return [Launch(state=state.to_dict(), data=keys, dp_size=1, skip_steps=skipped, last_step=end)]

    launches = [replace(each, data=_training_only(each.data)) for each in read_history(Path(absolute(config.run)))]
    typed_keys, typed_paths = _typed_places(config)
    # A file is looked for where the command line says, or else where the run last read the same bytes.
    last_paths = {
        _identity(each, name): node.get("path") for each in launches for name, node in each.data["blend"].items()
    }
    for launch in launches:
        launch.data.update(typed_keys)
        for name, node in launch.data["blend"].items():
            if node.get("path") and "_target_" not in node:
                node["path"] = typed_paths.get(name) or last_paths[_identity(launch, name)] or node["path"]
    ends = [*(launch.state["step"] for launch in launches[1:]), launches[-1].last_step]
    return [replace(launch, last_step=end) for launch, end in zip(launches, ends, strict=True)]


def steps_so_far(config: DictConfig) -> int | None:
    """The last step that the run has trained; None without a run."""
    return None if config.run is None else journal.last_step(Path(absolute(config.run)) / journal.STEPS)


def is_skipped(launch: Launch, step: int) -> bool:
    """Whether `trainer.skip_steps` passed over this step."""
    return end_of_skip(launch.skip_steps, step) is not None


def required(config: DictConfig, key: str, example: str) -> None:
    """Refuse a command line that lacks `key`."""
    if config[key] is None:
        raise ConfigError(f"{key} is not set. Add it, as in {key}={example}.")


def _training_only(keys: dict[str, Any]) -> dict[str, Any]:
    """The same stream as a blend of mappings, without the sources that are only validated on."""
    sources = {name: node for name, node in (keys["blend"] or {"train": keys["train"]}).items() if node is not None}
    blend = {name: dict(node) if isinstance(node, dict) else {"path": node} for name, node in sources.items()}
    return {**keys, "train": None, "blend": blend, "validation": hold_out(check_config(keys)), "validation_sets": None}


def _identity(launch: Launch, name: str) -> tuple[str, str | None]:
    return name, launch.state["sources"].get(name, {}).get("content")


def _typed_places(config: DictConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """Where the command line says that the run's things are now: by data key, and the files by source."""
    keys, paths, typed = {}, {}, check_config(config.data)
    for override in HydraConfig.get().overrides.task:
        match override.lstrip("+~").partition("=")[0].split("."):
            case ["data", key] if key in _MOVABLE:
                keys[key] = getattr(typed, key)
            case ["data", "train"]:
                paths["train"] = typed.train
            case ["data", "blend", name, "path"]:
                paths[name] = typed.blend[name]["path"]
            case ["data", *_]:
                raise ConfigError(
                    f"{override} cannot go with run=, whose config is recorded. Only say where something has moved, "
                    f"with data.train, +data.blend.NAME.path or data.{', data.'.join(_MOVABLE)}."
                )
    return keys, paths
