"""A user's mapping to a checked `DataConfig` of plain values and absolute paths."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import BooleanNode, DictConfig, IntegerNode, ListConfig, OmegaConf, StringNode
from omegaconf.errors import OmegaConfBaseException
from platformdirs import user_cache_dir

from aligner_data.config.schema import DataConfig
from aligner_data.config.sources import absolute, is_hugging_face_table, with_absolute_paths
from aligner_data.encoding.lengths import check_room_for_prompt
from aligner_data.errors import ConfigError, suggest

_CHOICES = {
    "task": ("sft", "dpo", "ppo"),
    "string_prompts": ("auto", "chat", "plain"),
    "train_on": ("assistant", "last_assistant", "all"),
    "overlong": ("drop", "truncate", "error"),
    "bad_rows": ("error", "skip"),
    "last_batch": ("drop", "pad", "carry"),
    "on_change": ("error", "continue"),
    "validation_shuffle": ("fresh", "fixed", "none"),
    "layout": ("huggingface", "megatron"),
}
_LEAST = {
    "max_new_tokens": 0,
    "samples_per_prompt": 1,
    "samples_per_epoch": 1,
    "max_length": 2,
    "global_batch_size": 1,
    "micro_batch_size": 1,
    "validation_global_batch_size": 1,
    "validation_micro_batch_size": 1,
    "limit_val_batches": 0,
    "pack_to": 2,
    "pad_to_multiple_of": 1,
    "num_workers": 0,
    "prepare_processes": 1,
}
_KINDS: dict[Any, tuple[Any, str]] = {
    int: (IntegerNode, "a whole number"),
    bool: (BooleanNode, "true or false"),
    str: (StringNode, "a word"),
    int | float: (None, "a number"),  # text would not say whether it is a count or a fraction
}
_HYDRA_KEYS = ("_target_", "_recursive_", "_convert_", "_partial_")


def check_config(config: Mapping[str, Any] | DataConfig) -> DataConfig:
    """Every key with its default filled in. The caller's mapping is left as it was."""
    if isinstance(config, DataConfig):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise ConfigError(f"The data config is a {type(config).__name__}. Pass the `data` node, or a dict of its keys.")
    try:
        values = {key: _plain(config[key]) for key in config}
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key} has no usable value: {str(error).splitlines()[0]}") from error
    checked = _typed({key: value for key, value in values.items() if key not in _HYDRA_KEYS})
    _check_values(checked)
    _check_combinations(checked)
    cache_dir = checked.cache_dir or os.environ.get("ALIGNER_DATA_CACHE") or user_cache_dir("aligner-data")
    return replace(
        with_absolute_paths(checked),
        tokenizer=_absolute_if_local(checked.tokenizer, "builtin"),
        chat_template=_absolute_if_local(checked.chat_template, "chatml"),
        cache_dir=absolute(cache_dir),
        columns={name: key for name, key in (checked.columns or {}).items() if key is not None},
    )


def schedule_of(config: DataConfig) -> tuple[tuple[int, int], ...]:
    """(consumed samples, global batch size) from 0 on. `global_batch_size` holds until the schedule starts."""
    stages = [(int(start), int(size)) for start, size in config.batch_size_schedule or []]
    return tuple(stages if stages and stages[0][0] == 0 else [(0, config.global_batch_size), *stages])


def _plain(value: Any) -> Any:
    """Containers and numbers as Python's own. A list of rows is the user's text, so its `${x}` stays as it is."""
    if isinstance(value, DictConfig) and "_target_" in value:
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    if isinstance(value, Mapping) and not is_hugging_face_table(value):
        return {name: _plain(value[name]) for name in value}
    if isinstance(value, ListConfig | tuple | list) and len(value) and isinstance(value[0], Mapping):
        return OmegaConf.to_container(value, resolve=False) if isinstance(value, ListConfig) else value
    if isinstance(value, ListConfig) or type(value) in (tuple, list):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _typed(values: dict[str, Any]) -> DataConfig:
    types: dict[str, Any] = {each.name: each.type for each in fields(DataConfig) if each.name not in _HYDRA_KEYS}
    for key in values.keys() - types.keys():
        raise ConfigError(f"data.{key} is not a known key. {suggest(key, types)}")
    return DataConfig(**{key: _converted(key, value, types[key]) for key, value in values.items()})


def _converted(key: str, value: Any, declared: Any) -> Any:
    """`value` as Hydra would take it for a key of the `declared` type."""
    if declared is Any or (isinstance(value, declared) and isinstance(value, bool) == (declared is bool)):
        return value
    node, wanted = next(each for kind, each in _KINDS.items() if declared in (kind, kind | None))
    if node is IntegerNode and isinstance(value, float) and value.is_integer():
        return int(value)  # YAML reads 1e6 as a float
    if node and value is not None:
        with suppress(OmegaConfBaseException):
            return node().validate_and_convert(value)
    raise ConfigError(f"data.{key}={value!r} has the wrong type. Use {wanted}.")


def _check_values(config: DataConfig) -> None:
    for key, choices in _CHOICES.items():
        if (value := getattr(config, key)) not in choices:
            raise ConfigError(f"data.{key}={value} is not a known choice. {suggest(value, choices)}")
    for key, least in _LEAST.items():
        if (value := getattr(config, key)) is not None and not value >= least:
            raise ConfigError(f"data.{key}={value} is too small. Use {least} or more.")
    for key in ("blend", "validation_sets", "columns", "chat_template_kwargs"):
        if not isinstance(value := getattr(config, key), Mapping | None):
            raise ConfigError(f"data.{key}={value!r} is not a mapping. Write it as +data.{key}.NAME=VALUE.")
    for key, wanted in {"chat_template": "a Jinja file, or chatml", "cache_dir": "a folder"}.items():
        if not isinstance(value := getattr(config, key), str | os.PathLike | None):
            raise ConfigError(f"data.{key}={value!r} is not a path. Name {wanted}.")
    if isinstance(limit := config.limit_val_batches, float) and limit > 1:
        raise ConfigError(
            f"data.limit_val_batches={limit} is a float, so a fraction, and is above 1. To count steps, use an int."
        )
    if isinstance(amount := config.validation, int | float) and (
        isinstance(amount, bool) or not amount >= 0 or (isinstance(amount, float) and amount >= 1)
    ):
        raise ConfigError(
            f"data.validation={amount} cannot be held out. Use a fraction below 1, a whole number of rows, a source, "
            "or null."
        )
    if config.batch_size_schedule is not None:
        _check_schedule(config.batch_size_schedule)


def _check_schedule(schedule: Any) -> None:
    def is_stage(stage: Any) -> bool:
        whole = isinstance(stage, list | tuple) and all(type(n) in (int, float) and n % 1 == 0 for n in stage)
        return whole and len(stage) == 2 and stage[0] >= 0 and stage[1] >= 1

    if not isinstance(schedule, list) or not all(map(is_stage, schedule)):
        raise ConfigError(
            f"data.batch_size_schedule={schedule} is not a list of [consumed_samples, size] in whole numbers, with "
            "sizes of 1 or more. Write it like [[0,8],[1000,32]]."
        )
    for earlier, later in pairwise(schedule):
        if later[0] <= earlier[0]:
            raise ConfigError(
                f"data.batch_size_schedule is out of order: {later} comes after {earlier}. List the entries by rising "
                "consumed_samples."
            )


def _check_combinations(config: DataConfig) -> None:
    if config.task == "ppo":
        if config.pack_to:
            raise ConfigError("data.pack_to does not apply to task=ppo: generation needs a row a prompt. Remove it.")
        check_room_for_prompt(config.max_length, config.max_new_tokens)
    elif config.samples_per_prompt != 1:
        raise ConfigError(
            f"data.samples_per_prompt={config.samples_per_prompt} applies to task=ppo only, and the task is "
            f"{config.task}. Remove it."
        )
    if config.pack_fixed_shape and not config.pack_to:
        raise ConfigError("data.pack_fixed_shape=true pads to data.pack_to, which is not set. Set data.pack_to.")


def _absolute_if_local(value: Any, builtin_name: str) -> Any:
    """A path that exists, made absolute. A hub name, a template's text or an object stays as it is."""
    if not isinstance(value, str | os.PathLike) or value in (builtin_name, ""):
        return value
    # Unlike Path.exists, this takes a text too long to be a file name.
    return absolute(value) if isinstance(value, Path) or os.path.exists(absolute(value)) else value  # noqa: PTH110
