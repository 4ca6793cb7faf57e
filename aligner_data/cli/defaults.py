"""The bundled configs' data, tokenizer and hold-out suit a first try. Here they give way to what the user names."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from aligner_data.cli.app import BUNDLED_CONFIGS, model_name
from aligner_data.compat.rules import VERSION_1_COMMAND_MAX_LENGTH
from aligner_data.config import DataConfig
from aligner_data.config.check import check_config
from aligner_data.config.resolve import Facts, resolve
from aligner_data.config.stored import Key, value_at, with_value
from aligner_data.config.training import TINY_MODEL
from aligner_data.errors import FOR_SAVED_RUNS, ConfigError, NothingHeldOutError

Opened = TypeVar("Opened")

logger = logging.getLogger(__name__)


def open_data(data: DataConfig, opener: Callable[[DataConfig], Opened]) -> Opened:
    """Call `opener`, and again without a hold-out if the file cannot give the one that nobody asked for."""
    try:
        return opener(data)
    except NothingHeldOutError:
        if len(data.blend or ()) > 1 or _is_set(("data", "validation")):
            raise
    logger.info("The data has only one prompt, so nothing is held out for validation.")
    return opener(replace(data, validation=None))


def data_config(config: DictConfig, *, trains: bool = False, saved: Mapping[str, Any] | None = None) -> DataConfig:
    """The checked `data` node of a command that `trains` or only looks. `saved` are a resumed run's settings."""
    data, model = check_config(config.data), config.model.name
    if saved and saved["rules_version"] == 1:
        logger.info("This run began under rules version 1, and keeps that version's defaults and row rules.")
        return resolve(data, Facts(), saved)
    if data.rules_version == 1:
        return replace(data, max_length=data.max_length or VERSION_1_COMMAND_MAX_LENGTH)
    is_bundled = not data.blend and isinstance(data.train, str) and data.train.startswith("builtin:")
    if model != TINY_MODEL and is_bundled and not _is_set(("data", "train")):
        raise ConfigError(
            f"model.name={model} needs data to train on. Set data.train to your file, or to {data.train} for the "
            f"bundled rows, which a program made up. {FOR_SAVED_RUNS}"
        )
    is_first_try = model == TINY_MODEL and (trains or is_bundled or ("model", "name") in typed_keys())
    if data.tokenizer is None or (
        data.tokenizer == "builtin" and not is_first_try and not _is_set(("data", "tokenizer"))
    ):
        if data.processor is not None:
            return replace(data, tokenizer=data.processor)
        # With no tokenizer, opening any source but a torch Dataset asks for one.
        for_tiny = "builtin" if is_first_try else None
        return replace(data, tokenizer=for_tiny if model == TINY_MODEL else model_name(model))
    return data


def describe_settings(config: DataConfig) -> str:
    """The keys for which the commands have other defaults than a `DataModule`, and which decide what a step holds."""
    is_hold_out = isinstance(config.validation, int | float | None)
    values = {"validation": config.validation or "null"} if is_hold_out and not config.validation_sets else {}
    size = "global_batch_tokens" if config.global_batch_tokens else "global_batch_size"
    values |= {key: getattr(config, key) for key in (size, "micro_batch_size", "seed")}
    return "Settings: " + " ".join(f"data.{key}={value}" for key, value in values.items())


def typed_keys() -> list[Key]:
    """The key of each override of the running job, split at its dots."""
    return [tuple(text.lstrip("+~").partition("=")[0].split(".")) for text in HydraConfig.get().overrides.task]


def _is_set(key: Key) -> bool:
    """Whether an override or a config file of the user's has this key. The composed config cannot tell."""
    if any(typed[: len(key)] == key for typed in typed_keys()):
        return True
    hydra, loader = HydraConfig.get(), GlobalHydra.instance().config_loader()
    for entry in loader.compute_defaults_list(hydra.job.config_name, list(hydra.overrides.task), RunMode.RUN).defaults:
        loaded = loader.repository.load_config(entry.config_path)  # type: ignore[attr-defined]
        if loaded and loaded.path != BUNDLED_CONFIGS and not loaded.is_schema_source:
            package = tuple(entry.package.split(".")) if entry.package else ()
            if value_at(with_value({}, package, OmegaConf.to_container(loaded.config)), key) is not None:
                return True
    return False
