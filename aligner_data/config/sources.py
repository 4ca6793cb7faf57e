"""The many ways to write a source in the config, brought to one form."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from aligner_data.config.paths import checked_paths, is_paths
from aligner_data.config.schema import DataConfig
from aligner_data.config.values import CHOICES, exact_number, ignored_names
from aligner_data.errors import AlignerDataError, ConfigError, safe_cause, suggest

_PLACES = ("path", "records", "dataset")
_INHERITED = ("schema", "columns", "transform", "ignore", "image_folder")
_ENCODING_KEYS = ("train_on", "chat_template_kwargs")
_FILE_KEYS = ("split", "format", "encoding", "storage_options")
_PROMPT_KEYS = (*_PLACES, *_FILE_KEYS, *_INHERITED)
_VALIDATION_KEYS = (*_PROMPT_KEYS, *_ENCODING_KEYS, "system", "tools")
_TRAIN_KEYS = (*_VALIDATION_KEYS, "passes", "max_rows")
_BLEND_KEYS = (*_TRAIN_KEYS, "weight")


@dataclass(frozen=True, kw_only=True, repr=False)  # a repr would show the storage options
class SourceSpec:
    """One source. Exactly one of `path`, `records` and `dataset` (a user's torch Dataset) is set."""

    name: str
    key: str  # where the config has it, for messages
    path: list[str] | None = None
    records: Any = None
    dataset: Any = None
    split: str | None = None
    format: str | None = None
    encoding: str | None = None
    storage_options: Mapping[str, Any] | None = None
    schema: str | None = None
    columns: Mapping[str, str] | None = None
    transform: Callable[[dict[str, Any]], Any] | None = None
    ignore: Sequence[str] | None = None
    image_folder: str | None = None
    train_on: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    system: str | None = None
    tools: Any = None
    weight: Fraction | None = None
    passes: Fraction | None = None
    max_rows: int | None = None
    own_keys: tuple[str, ...] = ()  # those that the source sets in place of the `data` node's

    def reading_options(self) -> dict[str, Any]:
        """The keys that are set and that say how the source's records are found and read."""
        keys = ("path", "records", *_FILE_KEYS, *_INHERITED, "system", "tools")
        return {key: value for key in keys if (value := getattr(self, key)) is not None}

    @contextmanager
    def naming_own_keys(self) -> Iterator[None]:
        """Makes an error's advice name this source's keys, where setting those of the `data` node has no effect."""
        try:
            yield
        except AlignerDataError as error:
            for key in self.own_keys:
                error.args = (re.sub(rf"(?<=[ '])data(?=\.{key}\b)", lambda _: self.key, str(error)),)
            raise


def is_hugging_face_table(node: Any) -> bool:
    """Whether this is a `datasets.Dataset` or `DatasetDict`, without the slow import."""
    return any(kind.__module__.startswith("datasets.") for kind in type(node).__mro__)


def training_sources(config: DataConfig) -> list[SourceSpec]:
    """In the order of their names, so that the order in the config does not matter."""
    if not config.blend:
        if config.train is None:
            raise ConfigError("There is nothing to train on. Set data.train to a file, or data.blend to several.")
        return [_spec("train", "data.train", config.train, config, _TRAIN_KEYS)]
    specs = _named("blend", config, _BLEND_KEYS)
    if not specs:
        raise ConfigError("Every source of data.blend is null. Keep one, or set data.blend=null to use data.train.")
    return specs


def validation_sources(config: DataConfig) -> list[SourceSpec]:
    """The sources that are only validated on."""
    if config.validation_sets:
        return _named("validation_sets", config, _VALIDATION_KEYS)
    if config.validation is None or isinstance(config.validation, int | float):
        return []
    return [_spec("validation", "data.validation", config.validation, config, _VALIDATION_KEYS)]


def decontamination_source(config: DataConfig) -> SourceSpec | None:
    """The source whose prompts must not be trained on. It inherits no option, since it is someone else's file."""
    if config.decontaminate is None:
        return None
    spec = _spec("decontaminate", "data.decontaminate", config.decontaminate, DataConfig(columns=None), _PROMPT_KEYS)
    if spec.dataset is not None:
        raise ConfigError("data.decontaminate is a torch Dataset, whose prompts cannot be read. Pass it as records.")
    return spec


def hold_out(config: DataConfig) -> int | float | None:
    """The row count or the fraction to hold out of each training source."""
    held = not config.validation_sets and isinstance(config.validation, int | float)
    return (config.validation or None) if held else None


def _named(group: str, config: DataConfig, known: Sequence[str]) -> list[SourceSpec]:
    nodes = {str(name): node for name, node in getattr(config, group).items() if node is not None}
    return [_spec(name, f"data.{group}.{name}", nodes[name], config, known) for name in sorted(nodes)]


def _spec(name: str, key: str, node: Any, config: DataConfig, known: Sequence[str]) -> SourceSpec:
    node, weight = dict(node) if type(node) is dict else node, None
    if "weight" in known and type(node) is dict and (weight := node.pop("weight", None)) is not None:
        weight = exact_number(f"{key}.weight", weight, "a share of the samples")
    node = _built(key, node)
    if type(node) is not dict:
        node = {_place_of(key, node): node}
    for unknown in node.keys() - set(known):
        hint = "It applies to a source of data.blend." if unknown in _BLEND_KEYS else suggest(unknown, known)
        raise ConfigError(
            f"{key}.{unknown} is not a key of a source{' here' if unknown in _BLEND_KEYS else ''}. {hint}"
        )
    given = {option: _built(f"{key}.{option}", value) for option, value in node.items() if value is not None}
    if sum(place in given for place in _PLACES) != 1:
        raise ConfigError(f"{key} needs exactly one of path, records and dataset. For a file, set {key}.path.")
    given |= _checked_options(key, given)

    if "dataset" in given:
        _place_of(key, given["dataset"])
        _refuse_what_needs_rows(key, given, config)
        return SourceSpec(name=name, key=key, weight=weight, **given)
    given["own_keys"] = tuple(option for option in (*_INHERITED, *_ENCODING_KEYS) if option in given)
    for option in _INHERITED:
        given.setdefault(option, _built(f"data.{option}", getattr(config, option)))
    if "path" in given:
        given["path"] = checked_paths(key, given["path"])
    given["transform"] = _function(key, given["transform"])
    return SourceSpec(name=name, key=key, weight=weight, **given)


def _checked_options(key: str, given: dict[str, Any]) -> dict[str, Any]:
    """The numbers and names among a source's options, in their types. Raises for any option of the wrong kind."""
    for option in given.keys() & {"chat_template_kwargs", "storage_options"}:
        if not isinstance(given[option], Mapping):
            raise ConfigError(f"{key}.{option} is not a mapping. Write it as +{key}.{option}.NAME=VALUE.")
    if (train_on := given.get("train_on")) not in (None, *CHOICES["train_on"]):
        raise ConfigError(f"{key}.train_on={train_on} is not a known choice. {suggest(train_on, CHOICES['train_on'])}")
    if not isinstance(given.get("image_folder", ""), str):
        raise ConfigError(f"{key}.image_folder={given['image_folder']!r} is not a path. Name a folder.")
    checked: dict[str, Any] = {}
    if "ignore" in given:
        checked["ignore"] = ignored_names(f"{key}.ignore", given["ignore"])
    if "passes" in given:
        checked["passes"] = exact_number(f"{key}.passes", given["passes"], "a number of passes over the source")
    if "max_rows" in given:
        rows = given["max_rows"]
        if type(rows) not in (int, float) or not rows >= 1 or rows % 1 != 0:
            raise ConfigError(f"{key}.max_rows={rows!r} is not a number of rows. Use a whole number, 1 or more.")
        checked["max_rows"] = int(rows)
    return checked


def _refuse_what_needs_rows(key: str, given: dict[str, Any], config: DataConfig) -> None:
    """A torch Dataset's items are opaque, so only what goes by their number applies."""
    for option in given.keys() - {"dataset", "passes", "max_rows"}:
        raise ConfigError(f"{key}.{option} does not apply to a torch Dataset. Remove it, or pass it as records.")
    options = [*_INHERITED, "pad_to_multiple_of", "pack_to"]
    if key.startswith(("data.train", "data.blend")):
        options += ["hold_out_by", "deduplicate", "decontaminate", "weight_by"]
    for option in options:
        harmless = "row" if option == "hold_out_by" else getattr(DataConfig, option, None)
        if (value := getattr(config, option)) and value != harmless:
            raise ConfigError(
                f"data.{option} does not apply to {key}, a torch Dataset. Remove it, or pass the rows as records."
            )


def _built(key: str, node: Any) -> Any:
    if type(node) is not dict or "_target_" not in node:
        return node
    try:
        return instantiate(node, _convert_="all")
    except InstantiationException as error:
        raise ConfigError(f"{key} could not be built: {error}") from safe_cause(error)


def _place_of(key: str, node: Any) -> str:
    """Which of a source's keys a bare value stands for."""
    if isinstance(node, str | os.PathLike) or is_paths(node):
        return "path"
    # Whoever has an IterableDataset has imported torch already.
    is_stream = isinstance(node, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ()))
    if is_stream or not (hasattr(node, "__len__") and hasattr(node, "__getitem__")):
        raise ConfigError(
            f"{key} is a {type(node).__name__}, which has no rows to look up by number. Use a path, a list of records "
            "or a map-style Dataset. For an iterable, wrap your own DataLoader in aligner_data.distribute."
        )
    return "records" if is_hugging_face_table(node) or isinstance(node, Sequence) else "dataset"


def _function(key: str, value: Any) -> Any:
    fix = "Name a function that Python can import, such as my_module.clean_row."
    try:
        function = pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"The transform of {key}, {value}, cannot be loaded: {error}. {fix}") from safe_cause(error)
    if function is not None and not callable(function):
        raise ConfigError(f"The transform of {key}, {value}, is not a function. {fix}")
    return function
