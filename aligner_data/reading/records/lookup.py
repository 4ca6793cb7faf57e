"""Finds a record's column by a name that a user wrote, in any letter case, or by a dotted path."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy

from aligner_data.errors import show


def folded(key: object) -> str:
    """The key as it is compared: in lower case and without space around it."""
    return str(key).strip().lower()


def printable(key: object) -> str:
    """The key for a message: as it is if it is a plain word, and otherwise short, quoted and escaped."""
    return str(key) if re.fullmatch(r"[\w.-]{1,60}", str(key)) else show(key)


def key_for(wanted: str, keys: Iterable[str]) -> str | None:
    """The key that is `wanted`, or else the first that differs only in letter case or surrounding space."""
    if wanted in keys:
        return wanted
    wanted = folded(wanted)
    return next((key for key in keys if folded(key) == wanted), None)


def value_at(path: str, value: Any) -> Any:
    """The value that a name such as `a.b.0` leads to, or None. At each level a key with dots of its own wins.

    A negative index counts from the end. An object or a list may be written as JSON, as in a table's cell.
    """
    if type(value) is dict and path in value:
        return value[path]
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


class DottedName(str):
    """A dotted name that `with_paths` added to a record as a column."""

    __slots__ = ()


def with_paths(row: Mapping[str, Any], paths: Iterable[str]) -> Mapping[str, Any]:
    """The record with a column for each dotted name that leads to a value, unless it has one of that name."""
    reached = {DottedName(path): value_at(path, row) for path in paths if key_for(path, row) is None}
    return {**row, **{path: value for path, value in reached.items() if value is not None}}


def holders_of_paths(keys: Iterable[str]) -> set[str]:
    """The columns among `keys` that the added dotted names reach into."""
    paths = [folded(key) for key in keys if isinstance(key, DottedName)]
    return {key for key in keys if any(path.startswith(f"{folded(key)}.") for path in paths)} if paths else set()
