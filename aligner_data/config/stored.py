"""A `data` node as it may be shown or written down: without its secrets, and with its code marked as such.

Every function takes the node in plain containers, and leaves it as it is.
"""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import ListConfig

from aligner_data.errors import HIDDEN
from aligner_data.reading.files.urls import public_url

Key = tuple[str, ...]

# Arguments of fsspec, of `from_pretrained`, and of a `_target_` such as `datasets.load_dataset`.
LOGIN_KEYS = ("storage_options", "token", "use_auth_token", "proxies")
# How many parts of a key lead to a source, or to other arguments that may hold a login.
_DEPTHS = {"train": 1, "validation": 1, "decontaminate": 1, "blend": 2, "validation_sets": 2}
_DEPTHS |= {"tokenizer_kwargs": 1, "processor_kwargs": 1}
# These decide the samples, so a URL in them is the user's text.
_TEXT_KEYS = ("columns", "transform", "system", "tools", "chat_template_kwargs")
OBJECT = "_object_"  # a mapping with this key stands for a value that was in the program's memory


def secret_keys(node: Any, key: Key = ()) -> Iterator[Key]:
    """The key of each login, and of each URL or list of URLs that has a password or a query."""
    if (isinstance(node, Mapping | list | str | None) and not node) or (key and key[0] not in _DEPTHS):
        return
    within_source = key[_DEPTHS[key[0]] :] if key else ()
    if within_source and within_source[0] in _TEXT_KEYS:
        return
    if within_source and within_source[-1] in LOGIN_KEYS:
        yield key
    elif isinstance(node, Mapping):
        for name, child in node.items():
            yield from secret_keys(child, (*key, name))
    elif key and _has_secret_url(node):
        yield key


def keys_with_secrets(data: dict[str, Any]) -> list[str]:
    """The parts of a config that hold a secret, such as "data.blend.math"."""
    return sorted({".".join(map(str, ("data", *key[: _DEPTHS[key[0]]]))) for key in secret_keys(data)})


def without_secrets(data: dict[str, Any]) -> dict[str, Any]:
    """The config with no login, and no password or query in a URL."""
    for key in list(secret_keys(data)):
        is_login = key[-1] in LOGIN_KEYS and len(key) > _DEPTHS[key[0]]
        data = with_value(data, key, None if is_login else _public_urls(value_at(data, key)))
    return data


def with_stars(node: Any) -> Any:
    """For showing: the node with stars for whatever has the name of a login, wherever it stands."""
    if isinstance(node, Mapping):
        return {key: HIDDEN if key in LOGIN_KEYS and child else with_stars(child) for key, child in node.items()}
    if isinstance(node, list | ListConfig):
        return [with_stars(item) for item in node]
    return _public_urls(node)


def with_secrets(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`stored` with each login of `given`, and with each given URL that is a stored one apart from its secrets."""
    for key in secret_keys(given):
        parent, secret = value_at(stored, key[:-1]), value_at(given, key)
        if isinstance(parent, dict) and (key[-1] in LOGIN_KEYS or parent.get(key[-1]) == _public_urls(secret)):
            stored = with_value(stored, key, secret)
    return stored


def storable(data: dict[str, Any]) -> dict[str, Any]:
    """The config as JSON without secrets. Rows, functions and other objects are only marked."""

    def plain(value: Any, name: str) -> Any:
        if type(value) is dict:
            return {str(key): plain(child, key) for key, child in value.items()}
        if type(value) in (list, tuple) and name not in ("records", "dataset"):
            return [plain(item, "") for item in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value if isinstance(value, str | int | float | None) else {OBJECT: type(value).__name__}

    return without_secrets(plain(data, ""))


def code_keys(node: Any, key: Key = ()) -> list[Key]:
    """The keys whose values would import or call something, or were objects in memory."""
    is_source_name = len(key) == 2 and key[0] in ("blend", "validation_sets")
    if key and key[-1] in ("transform", "trust_remote_code") and not is_source_name:
        return [key] if node else []
    if isinstance(node, list):
        return [key] if key[-1:] != ("records",) and any(code_keys(item, (*key, "")) for item in node) else []
    if type(node) is not dict:
        return []
    if key and not {"_target_", OBJECT}.isdisjoint(node):
        return [key]
    return [found for name, child in node.items() for found in code_keys(child, (*key, name))]


def value_at(node: Any, key: Key) -> Any:
    """The value in nested mappings, or None if there is none."""
    for name in key:
        node = node.get(name) if isinstance(node, Mapping) else None
    return node


def with_value(node: Any, key: Key, value: Any) -> Any:
    """Nested mappings with `value` at `key`, or without the key for None. Only those on the way are copied."""
    if not key:
        return value
    copied = dict(node) if isinstance(node, Mapping) else {}
    copied[key[0]] = with_value(copied.get(key[0]), key[1:], value)
    if copied[key[0]] is None:
        del copied[key[0]]
    return copied


def _has_secret_url(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return all(isinstance(each, str) for each in values) and _public_urls(values) != values


def _public_urls(value: Any) -> Any:
    if isinstance(value, list):
        return [_public_urls(item) for item in value]
    return public_url(value) if isinstance(value, str) else value
