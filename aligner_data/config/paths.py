"""The paths in a config, written so that they mean the same from any folder."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.utils import to_absolute_path
from platformdirs import user_cache_dir

from aligner_data.config.schema import DataConfig
from aligner_data.errors import ConfigError, suggest
from aligner_data.reading.files.urls import is_url

_BUILTIN = "builtin:"
_BUNDLED = Path(__file__).parents[1] / "bundled"


def absolute(path: str | os.PathLike[str]) -> str:
    """Resolved from the folder that the job was launched in, even after Hydra has left it."""
    return to_absolute_path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def cache_folder(given: str | os.PathLike[str] | None) -> str:
    """The folder of the cache, for this value of `data.cache_dir`."""
    folder = given or os.environ.get("ALIGNER_DATA_CACHE") or user_cache_dir("aligner-data")
    if is_url(str(folder)):
        raise ConfigError("data.cache_dir is a URL, but the cache is mapped into memory. Name a folder on a disk.")
    return absolute(folder)


def is_paths(node: Any) -> bool:
    """Whether `node` is a list of one or more paths."""
    return isinstance(node, list) and bool(node) and all(isinstance(path, str | os.PathLike) for path in node)


def with_absolute_paths(config: DataConfig) -> DataConfig:
    """The same config, with the paths of its sources, its tokenizer and its template made absolute."""

    def each_fixed(nodes: Any) -> Any:
        return nodes and {name: _source(node) for name, node in nodes.items()}

    validation_sets = {name: node for name, node in (config.validation_sets or {}).items() if node is not None}
    return replace(
        config,
        train=_source(config.train),
        validation=_source(config.validation),
        decontaminate=_source(config.decontaminate),
        blend=each_fixed(config.blend),
        validation_sets=each_fixed(validation_sets) or None,
        tokenizer=_absolute_if_local(config.tokenizer, "builtin"),
        processor=_absolute_if_local(config.processor, ""),
        image_folder=config.image_folder and absolute(config.image_folder),
        chat_template=_absolute_if_local(config.chat_template, "chatml"),
    )


def checked_paths(key: str, value: Any) -> list[str]:
    """The `path` of the source at `key` as a list of absolute paths and URLs."""
    paths = value if isinstance(value, list) else [value]
    if not is_paths(paths) or "" in paths:
        shown = f"a {type(value).__name__} as its path" if isinstance(value, dict) else f"the path {value!r}"
        raise ConfigError(f"{key} has {shown}. Use a file, a glob, a folder or a list of them.")
    bundled = {f"{_BUILTIN}{file.stem}": str(file) for file in _BUNDLED.glob("*.jsonl")}
    for path in paths:
        if str(path).startswith(_BUILTIN) and path not in bundled:
            raise ConfigError(f"{key}={path} is not a bundled data set. {suggest(path, bundled)}")
    return [bundled.get(path) or _source(path) for path in paths]


def _source(node: Any) -> Any:
    if isinstance(node, str | os.PathLike):
        return node if str(node).startswith(_BUILTIN) or node == "" or is_url(str(node)) else absolute(node)
    if is_paths(node):
        return [_source(path) for path in node]
    if isinstance(node, list):
        return {"records": node}
    if type(node) is dict and "_target_" not in node:
        return node | {key: _source(node[key]) for key in ("path", "image_folder") if key in node}
    return node


def _absolute_if_local(value: Any, builtin_name: str) -> Any:
    """A path that exists, made absolute. A hub name, a template's text or an object stays as it is."""
    if not isinstance(value, str | os.PathLike) or value in (builtin_name, ""):
        return value
    # Unlike Path.exists, this takes a text too long to be a file name.
    return absolute(value) if isinstance(value, Path) or os.path.exists(absolute(value)) else value  # noqa: PTH110
