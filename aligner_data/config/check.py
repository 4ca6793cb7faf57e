"""A user's mapping to a checked `DataConfig` of plain values and absolute paths."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import numpy as np
from omegaconf import BooleanNode, DictConfig, IntegerNode, ListConfig, OmegaConf, StringNode
from omegaconf.errors import OmegaConfBaseException

from aligner_data.config.combinations import check_combinations
from aligner_data.config.paths import cache_folder, with_absolute_paths
from aligner_data.config.schema import DataConfig
from aligner_data.config.sources import is_hugging_face_table
from aligner_data.config.values import check_values, ignored_names
from aligner_data.errors import ConfigError, suggest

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
    if checked.tokenizer is None:
        checked.tokenizer = checked.processor
    check_values(checked)
    check_combinations(checked)
    return replace(
        with_absolute_paths(checked),
        cache_dir=cache_folder(checked.cache_dir),
        ignore=ignored_names("data.ignore", checked.ignore),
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
