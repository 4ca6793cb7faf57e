"""Finds a record's column by a name that a user wrote, in any letter case, or by a dotted path."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy


def folded(key: object) -> str:
    """The key as it is compared: in lower case and without space around it."""
    return str(key).strip().lower()


def key_for(wanted: str, keys: Iterable[str]) -> str | None:
    """The key that is `wanted`, or else the first that differs only in letter case or surrounding space."""
    if wanted in keys:
        return wanted
    wanted = folded(wanted)
    return next((key for key in keys if folded(key) == wanted), None)


def value_at(path: str, value: Any) -> Any:
    """The value that a name such as `a.b.0` leads to, or None. At each level a key with dots of its own wins.

    Args:
        path: Keys of objects and indices of lists, joined by dots. A negative index counts from the end.
        value: A record or a value in it. An object or a list may be written as JSON, as in a table's cell.
    """
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    if isinstance(value, Mapping):
        steps = path.split(".")
        for count in range(len(steps), 0, -1):
            if (key := key_for(".".join(steps[:count]), value)) is not None:
                return value[key] if count == len(steps) else value_at(".".join(steps[count:]), value[key])
    elif isinstance(value, list | tuple | numpy.ndarray):
        step, _, rest = path.partition(".")
        if step.removeprefix("-").isdecimal() and -len(value) <= int(step) < len(value):
            return value_at(rest, value[int(step)]) if rest else value[int(step)]
    return None
