"""What a vendor's file can provide: a translator of messages, one of tools, and a schema of whole rows."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy

from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import by_lower_case_keys

Fields = dict[str, Any]  # an object's entries that are not null, with their keys in lower case

# Takes an entry of a conversation and its place for errors. Gives messages in the usual spelling, or None if the entry
# is not this vendor's. The role `function_call` joins the reply before it, and `reasoning` the reply after it.
MessageTranslator = Callable[[Fields, str, Findings], list[Fields] | None]
# Takes an entry of a tool list. Gives tools in the usual spelling, or None if the entry is not this vendor's.
ToolTranslator = Callable[[Fields], list[Any] | None]


@dataclass(frozen=True, kw_only=True)
class VendorSchema:
    """A shape of row that has columns of its own.

    Attributes:
        name: Its value of `data.schema`.
        columns: The columns that it reads, in lower case.
        takes: The values of `Needs.takes` for which it is detected.
        choosable: Those for which `data.schema` has to name it.
        answers: The columns that stay among the extras when a task takes the prompt alone.
        gives_way_to: The usual schemas over which it does not win where a row fits both.
        is_unmistakable: No metadata looks like its columns, so a row that it cannot read is bad.
        fits: Whether a row, as `columns_of` gives it, has this shape.
        read: The fields of the usual schemas that such a row means.
    """

    name: str
    columns: tuple[str, ...]
    takes: tuple[str, ...]
    choosable: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()
    gives_way_to: tuple[str, ...] = ()
    is_unmistakable: bool = False
    fits: Callable[[Fields], bool]
    read: Callable[[Fields], Fields]


def columns_of(row: Mapping[str, Any]) -> Fields:
    """A row as a vendor's schema takes it. An empty string is left out too, as a table's way to have no value."""
    return {key: value for key, value in by_lower_case_keys(row).items() if not isinstance(value, str) or value}


def without(fields: Fields, *keys: str) -> Fields:
    """The entries other than these."""
    return {key: value for key, value in fields.items() if key not in keys}


def holds_a_list(value: Any) -> bool:
    """Whether the value is a list, or looks like one that is written as JSON in a string."""
    return isinstance(value, (list, tuple, numpy.ndarray)) or (isinstance(value, str) and value.lstrip()[:1] == "[")


def holds_objects(value: Any) -> bool:
    """Whether the value is a list that starts with an object, or looks like one that is written as JSON."""
    if isinstance(value, str):
        return re.match(r'\s*\[\s*\{\s*"', value) is not None
    return holds_a_list(value) and len(value) > 0 and isinstance(value[0], Mapping)
