"""The many ways to write a source in the config, brought to one form."""

import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate, to_absolute_path
from torch.utils.data import IterableDataset

from aligner_data.config.schema import DataConfig
from aligner_data.errors import ConfigError, suggest

_BUILTIN = "builtin:"
_BUNDLED = Path(__file__).parents[1] / "bundled"
_PLACES = ("path", "records", "dataset")
_READING = ("split", "schema", "columns", "transform")


@dataclass(frozen=True, kw_only=True)
class SourceSpec:
    """One source. Exactly one of `path`, `records` and `dataset` (a user's torch Dataset) is set."""

    name: str
    key: str  # where the config has it, for messages
    path: list[str] | None = None
    records: Any = None
    dataset: Any = None
    split: str | None = None
    schema: str | None = None
    columns: Mapping[str, str] | None = None
    transform: Callable[[dict[str, Any]], dict[str, Any] | None] | None = None
    weight: Fraction | None = None


def absolute(path: str | os.PathLike[str]) -> str:
    """Resolved from the folder that the job was launched in, even after Hydra has left it."""
    return to_absolute_path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def is_hugging_face_table(node: Any) -> bool:
    """Whether this is a `datasets.Dataset` or `DatasetDict`, without the slow import."""
    return any(kind.__module__.startswith("datasets.") for kind in type(node).__mro__)


def with_absolute_paths(config: DataConfig) -> DataConfig:
    """The same sources, written so that they mean the same from any folder."""

    def fixed(node: Any) -> Any:
        if isinstance(node, str | os.PathLike):
            return node if str(node).startswith(_BUILTIN) or node == "" else absolute(node)
        if _is_paths(node):
            return [fixed(path) for path in node]
        if isinstance(node, list):
            return {"records": node}
        if type(node) is dict and "_target_" not in node and "path" in node:
            return {**node, "path": fixed(node["path"])}
        return node

    def each_fixed(nodes: Any) -> Any:
        return nodes and {name: fixed(node) for name, node in nodes.items()}

    return replace(
        config,
        train=fixed(config.train),
        validation=fixed(config.validation),
        blend=each_fixed(config.blend),
        validation_sets={name: fixed(node) for name, node in (config.validation_sets or {}).items() if node is not None}
        or None,
    )


def training_sources(config: DataConfig) -> list[SourceSpec]:
    """In the order of their names, so that the order in the config does not matter."""
    if not config.blend:
        if config.train is None:
            raise ConfigError("There is nothing to train on. Set data.train to a file, or data.blend to several.")
        return [_spec("train", "data.train", config.train, config)]
    specs = _named("blend", config)
    if not specs:
        raise ConfigError("Every source of data.blend is null. Keep one, or set data.blend=null to use data.train.")
    unweighted = [spec for spec in specs if spec.weight is None]
    if 0 < len(unweighted) < len(specs):
        raise ConfigError(
            f"{unweighted[0].key} has no weight, but other sources have. Give a weight to all, or to none to draw "
            "each row once an epoch."
        )
    if not unweighted and not any(spec.weight for spec in specs):
        raise ConfigError("Every weight of data.blend is 0. Give at least one source a weight above 0.")
    return specs


def validation_sources(config: DataConfig) -> list[SourceSpec]:
    """The sources that are only validated on."""
    if config.validation_sets:
        return _named("validation_sets", config)
    if config.validation is None or isinstance(config.validation, int | float):
        return []
    return [_spec("validation", "data.validation", config.validation, config)]


def hold_out(config: DataConfig) -> int | float | None:
    """The row count or the fraction to hold out of each training source."""
    held = not config.validation_sets and isinstance(config.validation, int | float)
    return (config.validation or None) if held else None


def _named(group: str, config: DataConfig) -> list[SourceSpec]:
    nodes = {str(name): node for name, node in getattr(config, group).items() if node is not None}
    return [
        _spec(name, f"data.{group}.{name}", nodes[name], config, weighted=group == "blend") for name in sorted(nodes)
    ]


def _spec(name: str, key: str, node: Any, config: DataConfig, *, weighted: bool = False) -> SourceSpec:
    node, weight = dict(node) if type(node) is dict else node, None
    if weighted and type(node) is dict:
        weight = _weight(key, node.pop("weight", None))
    node = _built(key, node)
    if type(node) is not dict:
        node = {_place_of(key, node): node}
    known = (*_PLACES, *_READING, *(["weight"] if weighted else []))
    for unknown in node.keys() - set(known):
        raise ConfigError(f"{key}.{unknown} is not a key of a source. {suggest(unknown, known)}")
    given = {option: _built(f"{key}.{option}", value) for option, value in node.items() if value is not None}
    if sum(place in given for place in _PLACES) != 1:
        raise ConfigError(f"{key} needs exactly one of path, records and dataset. For a file, set {key}.path.")

    if "dataset" in given:
        _place_of(key, given["dataset"])
        for option in given.keys() - {"dataset"}:
            raise ConfigError(f"{key}.{option} does not apply to a torch Dataset. Remove it, or pass it as records.")
        for option in ("schema", "columns", "transform", "pad_to_multiple_of", "pack_to"):
            if getattr(config, option):
                raise ConfigError(
                    f"data.{option} does not apply to {key}, a torch Dataset. Remove it, or pass the rows as records."
                )
        return SourceSpec(name=name, key=key, weight=weight, **given)
    for option in ("schema", "columns", "transform"):
        given.setdefault(option, _built(f"data.{option}", getattr(config, option)))
    if "path" in given:
        given["path"] = _paths(key, given["path"])
    given["transform"] = _function(key, given["transform"])
    return SourceSpec(name=name, key=key, weight=weight, **given)


def _built(key: str, node: Any) -> Any:
    if type(node) is not dict or "_target_" not in node:
        return node
    try:
        return instantiate(node, _convert_="all")
    except InstantiationException as error:
        raise ConfigError(f"{key} could not be built: {error}") from error


def _is_paths(node: Any) -> bool:
    return isinstance(node, list) and bool(node) and all(isinstance(path, str | os.PathLike) for path in node)


def _place_of(key: str, node: Any) -> str:
    """Which of a source's keys a bare value stands for."""
    if isinstance(node, str | os.PathLike) or _is_paths(node):
        return "path"
    if isinstance(node, IterableDataset) or not (hasattr(node, "__len__") and hasattr(node, "__getitem__")):
        raise ConfigError(
            f"{key} is a {type(node).__name__}, which has no rows to look up by number. Use a path, a list of records "
            "or a map-style Dataset. For an iterable, wrap your own DataLoader in aligner_data.distribute."
        )
    return "records" if is_hugging_face_table(node) or isinstance(node, Sequence) else "dataset"


def _paths(key: str, value: Any) -> list[str]:
    paths = value if isinstance(value, list) else [value]
    if not _is_paths(paths) or "" in paths:
        raise ConfigError(f"{key} has the path {value!r}. Use a file, a glob, a folder or a list of them.")
    bundled = {f"{_BUILTIN}{file.stem}": str(file) for file in _BUNDLED.glob("*.jsonl")}
    for path in paths:
        if str(path).startswith(_BUILTIN) and path not in bundled:
            raise ConfigError(f"{key}={path} is not a bundled data set. {suggest(path, bundled)}")
    return [bundled.get(path) or absolute(path) for path in paths]


def _weight(key: str, value: Any) -> Fraction | None:
    if value is None:
        return None
    try:
        if (weight := Fraction(str(value))) >= 0:  # through text, so that 0.1 is a tenth
            return weight
    except (ValueError, ZeroDivisionError):
        pass
    raise ConfigError(f"{key}.weight={value} is not a share of the samples. Use a finite number, 0 or more.")


def _function(key: str, value: Any) -> Any:
    fix = "Name a function that Python can import, such as my_module.clean_row."
    try:
        function = pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"The transform of {key}, {value}, cannot be loaded: {error}. {fix}") from error
    if function is not None and not callable(function):
        raise ConfigError(f"The transform of {key}, {value}, is not a function. {fix}")
    return function
