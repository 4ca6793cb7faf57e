"""Which values of a `data` node are secrets, so that none is written to a run's folder or to Hydra's files."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from aligner_data.reading.files.urls import without_secrets as without_url_secrets

Key = tuple[str, ...]

# Arguments of fsspec, of `from_pretrained`, and of a `_target_` such as `datasets.load_dataset`.
_LOGIN_KEYS = ("storage_options", "token", "use_auth_token", "proxies")
# How many parts of a key lead to a source, or to other arguments that may hold a login.
_DEPTHS = {"train": 1, "validation": 1, "decontaminate": 1, "tokenizer_kwargs": 1, "blend": 2, "validation_sets": 2}
# These decide the samples, so a URL in them is the user's text.
_TEXT_KEYS = ("columns", "transform", "system", "tools", "chat_template_kwargs")


def secret_keys(data: Any) -> Iterator[Key]:
    """Find the secrets of a config.

    Args:
        data: The `data` node, or any part of it under its own keys, in plain containers.

    Yields:
        The key of each login, and of each URL or list of URLs that has a password or a query.
    """
    yield from _secret_keys(data, ())


def keys_with_secrets(data: Mapping[str, Any]) -> list[str]:
    """Name the parts of a config that hold a secret.

    Args:
        data: The `data` node in plain containers.

    Returns:
        Sorted config keys, such as "data.blend.math".
    """
    return sorted({".".join(map(str, ("data", *key[: _DEPTHS[key[0]]]))) for key in secret_keys(data)})


def without_secrets(data: Mapping[str, Any]) -> dict[str, Any]:
    """Make a config fit to be stored.

    Args:
        data: The `data` node in plain containers.

    Returns:
        A copy that has no login, and whose URLs have no password and no query.
    """
    public = copy.deepcopy(dict(data))
    for key in secret_keys(data):
        parent = value_at(public, key[:-1])
        if key[-1] in _LOGIN_KEYS and len(key) > _DEPTHS[key[0]]:
            del parent[key[-1]]
        else:
            parent[key[-1]] = _public_urls(parent[key[-1]])
    return public


def with_secrets(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Put secrets back into a stored config.

    Args:
        stored: What `without_secrets` returned.
        given: A config that has secrets under the same keys. Its other values are not read.

    Returns:
        A copy of `stored` with each given login, and with each given URL that is a stored one apart from its secrets.
    """
    whole = copy.deepcopy(dict(stored))
    for key in secret_keys(given):
        parent, secret = value_at(whole, key[:-1]), value_at(given, key)
        if isinstance(parent, dict) and (key[-1] in _LOGIN_KEYS or parent.get(key[-1]) == _public_urls(secret)):
            parent[key[-1]] = secret
    return whole


def value_at(node: Any, key: Key) -> Any:
    """Look a key up in nested mappings.

    Args:
        node: The outermost mapping.
        key: The name to take at each depth.

    Returns:
        The value, or None if there is none.
    """
    for name in key:
        node = node.get(name) if isinstance(node, Mapping) else None
    return node


def _secret_keys(node: Any, key: Key) -> Iterator[Key]:
    if not node or (key and key[0] not in _DEPTHS):
        return
    within_source = key[_DEPTHS[key[0]] :] if key else ()
    if within_source and within_source[0] in _TEXT_KEYS:
        return
    if within_source and within_source[-1] in _LOGIN_KEYS:
        yield key
    elif isinstance(node, Mapping):
        for name, child in node.items():
            yield from _secret_keys(child, (*key, name))
    elif key and _public_urls(node) != node:
        yield key


def _public_urls(value: Any) -> Any:
    if isinstance(value, list):
        return [_public_urls(item) for item in value]
    return without_url_secrets(value) if isinstance(value, str) else value
