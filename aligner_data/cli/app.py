"""Runs a command as a Hydra app, with the schema, the logging and the error reports that all commands share."""

import dataclasses
import importlib
import logging
import os
import shlex
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from aligner_data.cli.overrides import (
    move_secrets_out,
    parse_error_message,
    printing_without_secrets,
    rewrite_overrides,
    without_references,
)
from aligner_data.cli.sweeps import hydra_sweep_folder
from aligner_data.cli.terminal import printable
from aligner_data.config import DataConfig
from aligner_data.config.paths import absolute
from aligner_data.config.training import (
    TINY_MODEL,
    CommandConfig,
    DpoConfig,
    ModelConfig,
    PpoConfig,
    TrainerConfig,
    TrainingConfig,
)
from aligner_data.errors import AlignerDataError, ConfigError, hide_secrets, setting, suggest
from aligner_data.reading.files.urls import is_url
from aligner_data.training.trainable import TASKS_WITHOUT_LOOP, no_loop_message

BUNDLED_CONFIGS = "pkg://aligner_data.conf"
_FORMATS = ("text", "json")
_FULL_ERROR = "HYDRA_FULL_ERROR"
_SCHEMAS: dict[str, Any] = {
    "": CommandConfig,
    "data": DataConfig,
    "model": ModelConfig,
    "trainer": TrainerConfig,
    "dpo": DpoConfig,
    "ppo": PpoConfig,
}


def run(command: str) -> None:
    """Call the `run` of the command's module with each config of the command line. A mistake exits with status 1."""
    full_errors, launch_folder = os.environ.get(_FULL_ERROR) == "1", Path.cwd()

    # A launcher may run this in another process, so it sets up all that it needs. Mistakes are caught here as well,
    # so that a sweep stops at its first and Hydra adds nothing to the message.
    def job(config: DictConfig) -> None:
        # A transform or a reward function may live in the launch folder, as it could under `python -m`.
        if str(launch_folder) not in sys.path:
            sys.path.append(str(launch_folder))
        move_secrets_out(config)  # a launcher may store the config with the job's result
        with _logging_to_stderr(), _mistakes_as_messages(full_errors):
            _check(config)
            # Only now, so that `--cfg job` and a misspelt key do not wait for it.
            importlib.import_module(f"aligner_data.cli.{command}").run(config)

    with tempfile.TemporaryDirectory() as scratch, _mistakes_as_messages(full_errors):
        sys.argv = [sys.argv[0], *rewrite_overrides(sys.argv[1:])]
        lasting = str(launch_folder / "multirun" / time.strftime("%Y-%m-%d/%H-%M-%S"))
        OmegaConf.register_new_resolver(
            "aligner_data.sweep_dir", lambda _root_: hydra_sweep_folder(_root_, scratch, lasting), replace=True
        )
        os.environ[_FULL_ERROR] = "1"  # Or Hydra would print a traceback itself, and exit.
        try:
            with printing_without_secrets(sys.argv[1:]):
                hydra.main(config_path=BUNDLED_CONFIGS, config_name="sft", version_base="1.3")(job)()
        finally:
            os.environ[_FULL_ERROR] = str(int(full_errors))
    if ranks := sys.modules.get("aligner_data.training.ranks"):  # The jobs of a sweep share one process group.
        ranks.leave()


def training_config(config: DictConfig) -> TrainingConfig:
    """All of a command's config but its data, as the dataclass."""
    return cast(TrainingConfig, OmegaConf.to_object(OmegaConf.merge(config, {"data": None})))


def required(config: DictConfig, key: str, example: object) -> None:
    """Refuse a command line that lacks a top-level key."""
    if config[key] is None:
        raise ConfigError(f"{key} is not set. Add it, as in {setting(key, example)}.")


def local_path(key: str, value: str) -> str:
    """The absolute path that a key names. A URL is refused, or it would become a folder named after its scheme."""
    if is_url(value):
        raise ConfigError(f"{key} is a URL, but only data can be read from one. Use a local or a mounted folder.")
    return absolute(value)


def model_name(name: str) -> str:
    """A folder's absolute path, or any other name as it is."""
    return str(folder.resolve()) if name != TINY_MODEL and (folder := Path(absolute(name))).is_dir() else name


def _check(config: DictConfig) -> None:
    """Refuse what the typed schema lets through, such as an unknown key that was added with a plus."""
    if OmegaConf.get_type(config) is not CommandConfig:
        raise ConfigError("The config does not build on sft, dpo or ppo. Start its file with: defaults: [sft, _self_]")
    for parent in _SCHEMAS:
        node = config[parent] if parent else config
        if not isinstance(node, DictConfig):
            raise ConfigError(f"{parent}={node} must be a mapping. Set its keys, as in {parent}.KEY=VALUE.")
        for key in node:
            if key not in _keys_under(parent):
                raise ConfigError(_unknown_key(parent, str(key)))
    if config.format not in _FORMATS:
        raise ConfigError(f"format={config.format} is not known. {suggest(config.format, _FORMATS)}")
    training_config(config).check()


def _keys_under(parent: str) -> list[str]:
    return [field.name for field in dataclasses.fields(_SCHEMAS[parent])]


def _unknown_key(parent: str, key: str) -> str:
    full_key = f"{parent}.{key}" if parent else key
    for other in _SCHEMAS:
        if other and key in _keys_under(other):
            return f"{full_key} is not a config key. Did you mean {other}.{key}?"
    return f"{full_key} is not a config key. {suggest(key, [name for name in _keys_under(parent) if name[0] != '_'])}"


def _own_config_file(error: BaseException) -> Path | None:
    """The file that the user meant, by naming it as an argument or by leaving out its folder."""
    if isinstance(error, OverrideParseException) and "=" not in error.override and error.override.endswith(".yaml"):
        return Path(error.override)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        file = Path(f"{error.missing_cfg_file.removesuffix('.yaml')}.yaml")
        return file if file.is_file() else None
    return None


def _describe(error: BaseException) -> str:
    """The message of a mistake. Hydra's own, for a misspelt key, would advise adding the key with a plus."""
    if isinstance(error, AlignerDataError):
        return str(error)
    if (own_file := _own_config_file(error)) is not None:
        flags = ["--config-dir", str(own_file.parent), "--config-name", own_file.stem]
        return f"To use {own_file} as the config, write: {shlex.join(flags)}"
    if isinstance(error, OverrideParseException):
        return parse_error_message(error.override)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file in TASKS_WITHOUT_LOOP:
        task = error.missing_cfg_file
        return f"There is no config named {task}. Set data.task={task} instead. {no_loop_message(task)}"
    cause = error.__cause__ or error.__context__
    for candidate in (error, cause):
        if isinstance(candidate, ConfigAttributeError | ConfigKeyError):
            parent, _, key = str(candidate.full_key).rpartition(".")
            if parent in _SCHEMAS and key not in _keys_under(parent):
                return _unknown_key(parent, key)
    if isinstance(cause, OmegaConfBaseException) and str(cause) not in str(error):
        return f"{error}\n{cause}"
    return str(error)


@contextmanager
def _mistakes_as_messages(full_errors: bool) -> Iterator[None]:
    """Turn a user's mistake into a message and exit status 1, unless `full_errors` asks for the traceback."""
    try:
        yield
    except (AlignerDataError, HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if full_errors:
            raise
        print(f"error: {printable(hide_secrets(without_references(_describe(error))))}", file=sys.stderr)
        sys.exit(1)


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(hide_secrets(super().format(record)))


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Send our log and all warnings to standard error. Ranks after the first report errors only."""
    logger = logging.getLogger("aligner_data")
    handler = logging.StreamHandler(sys.stderr)
    handler.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    handler.setFormatter(_PrintableFormatter())
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("warning: %s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
