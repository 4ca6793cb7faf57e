"""The stretches of steps that `show` and `find` look into: a run's recorded launches, or a config's one."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from aligner_data.cli.app import local_path
from aligner_data.config.check import check_config
from aligner_data.config.secrets import Key, keys_with_secrets, secret_keys, value_at, with_secrets
from aligner_data.config.sources import hold_out
from aligner_data.config.training import end_of_skip
from aligner_data.errors import ConfigError
from aligner_data.order.stored import read_state
from aligner_data.order.timeline import Timeline
from aligner_data.run import Run
from aligner_data.topology import Topology
from aligner_data.training import journal
from aligner_data.training.history import Launch, read_history
from aligner_data.training.last_step import last_step_of

_MOVABLE = ("tokenizer", "chat_template", "cache_dir")

logger = logging.getLogger(__name__)


def launches_of(config: DictConfig) -> list[Launch]:
    """Find the launches that a command is asked about, ready to open their data.

    Args:
        config: The command's config. Without `run`, it is the one launch itself.

    Returns:
        The launches, oldest first. Each one's `last_step` is where the next took over, and its `data` names a blend
        and no source that is only validated on.

    Raises:
        ConfigError: An override would change a recorded run.
        DataError: `run` is not a run's folder.
    """
    if config.run is None:
        run = Run(check_config(config.data), Topology())
        state, keys = run.start, _training_only(run.config.to_dict())
        skipped, end = [list(span) for span in config.trainer.skip_steps], last_step_of(run, state, config.trainer)
        return [Launch(state=state.to_dict(), data=keys, dp_size=1, skip_steps=skipped, last_step=end)]
    launches = recorded_launches(config)
    given = keys_with_secrets(check_config(config.data).to_dict())
    for key in sorted({key for launch in launches for key in launch.needs_login}.difference(given)):
        if not key.startswith("data.validation"):
            logger.warning(
                "The run had a login for %s, which a run's folder never holds. If it is needed, add the same override "
                "or config file as for training.",
                key,
            )
    return launches


def recorded_launches(config: DictConfig) -> list[Launch]:
    """Read a run's launches, with the places and the secrets that the command was given.

    Args:
        config: The command's config, in which `run` is set.

    Returns:
        The launches, as `launches_of` returns them.

    Raises:
        ConfigError: An override would change the recorded run.
        DataError: `run` is not a run's folder.
    """
    recorded, given = read_history(run_folder(config)), check_config(config.data).to_dict()
    moved = _typed_places(given, recorded[-1].data)
    launches = [replace(launch, data=_training_only(launch.data)) for launch in recorded]
    # A file is looked for where the command line says, or else where the run last read the same bytes.
    last_paths = {
        _identity(launch, name): node.get("path") for launch in launches for name, node in launch.data["blend"].items()
    }
    for launch in launches:
        for name, node in launch.data["blend"].items():
            if node.get("path"):
                node["path"] = last_paths[_identity(launch, name)] or node["path"]
        for key, place in moved.items():
            parent = value_at(launch.data, key[:-1])
            if key[-1] != "path" or (parent and parent.get("path") and "_target_" not in parent):
                parent[key[-1]] = place
    secrets = _as_mappings({**given, "blend": {"train": given["train"], **(given["blend"] or {})}})
    ends = [*(launch.state["step"] for launch in launches[1:]), launches[-1].last_step]
    return [
        replace(launch, data=with_secrets(launch.data, secrets), last_step=end)
        for launch, end in zip(launches, ends, strict=True)
    ]


def run_folder(config: DictConfig) -> Path:
    """Resolve `run`.

    Args:
        config: The command's config, in which `run` is set.

    Returns:
        The folder's absolute path.
    """
    return Path(local_path("run", config.run))


def steps_so_far(config: DictConfig) -> int | None:
    """Say how far a run has come.

    Args:
        config: The command's config.

    Returns:
        The last step that the run has trained, or None without `run`.
    """
    return None if config.run is None else journal.last_step(run_folder(config) / journal.STEPS)


def is_skipped(launch: Launch, step: int) -> bool:
    """Say whether `trainer.skip_steps` passed over a step.

    Args:
        launch: The launch that governs the step.
        step: The step's number, from 1.

    Returns:
        True if the step was not trained on.
    """
    return end_of_skip(launch.skip_steps, step) is not None


def required(config: DictConfig, key: str, example: str) -> None:
    """Refuse a command line that lacks a key.

    Args:
        config: The command's config.
        key: The top-level key that the command needs.
        example: A value to show in the message.

    Raises:
        ConfigError: The key is not set.
    """
    if config[key] is None:
        raise ConfigError(f"{key} is not set. Add it, as in {key}={example}.")


def typed_keys() -> list[Key]:
    """List what the command line sets.

    Returns:
        The key of each override of the running job, split at its dots.
    """
    return [tuple(text.lstrip("+~").partition("=")[0].split(".")) for text in HydraConfig.get().overrides.task]


def _training_only(keys: dict[str, Any]) -> dict[str, Any]:
    """The same stream as a blend of mappings, without the sources that are only validated on."""
    return {**_as_mappings(keys), "validation": hold_out(check_config(keys)), "validation_sets": None}


def _as_mappings(keys: dict[str, Any]) -> dict[str, Any]:
    def mapping(node: Any) -> dict[str, Any]:
        return dict(node) if isinstance(node, dict) else {"path": node}

    sources = keys["blend"] or {"train": keys["train"]}
    return {
        **keys,
        "train": None,
        "blend": {name: mapping(node) for name, node in sources.items() if node is not None},
        "decontaminate": mapping(keys["decontaminate"]) if keys.get("decontaminate") else None,
        "tokenizer_kwargs": dict(keys.get("tokenizer_kwargs") or {}),
    }


def _identity(launch: Launch, name: str) -> tuple[str, str | None]:
    return name, Timeline(read_state(launch.state)).sources.get(name, {}).get("content")


def _typed_places(given: dict[str, Any], recorded: dict[str, Any]) -> dict[Key, Any]:
    """Where the command line says that the run's things are now, by their keys in a config of mappings."""
    places, secrets = {}, list(secret_keys(given))
    for key in (leaf for typed in typed_keys() if typed[0] == "data" for leaf in _leaves(given, typed[1:])):
        value = value_at(given, key)
        match key:
            case (name,) if name in _MOVABLE:
                places[key] = value
            case ("train",) | ("train", "path"):
                places["blend", "train", "path"] = value
            case ("blend", name) | ("blend", name, "path"):
                places["blend", name, "path"] = value
            case ("decontaminate",) | ("decontaminate", "path"):
                places["decontaminate", "path"] = value
            case _ if value != value_at(recorded, key) and not any(key[: len(each)] == each for each in secrets):
                raise ConfigError(
                    f"{'.'.join(map(str, ('data', *key)))} cannot go with run=, whose config is recorded. Only give a "
                    "source's storage_options, or say where something has moved, with data.train, "
                    f"+data.blend.NAME.path, data.decontaminate or data.{', data.'.join(_MOVABLE)}."
                )
    return {key: place for key, place in places.items() if place is not None or key[-1] != "path"}


def _leaves(config: dict[str, Any], key: Key) -> Iterator[Key]:
    node = value_at(config, key)
    if key and isinstance(node, dict):
        for name in node:
            yield from _leaves(config, (*key, name))
    else:
        yield key
