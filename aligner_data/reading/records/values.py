"""Reads one value of a record as the text, list or object that a schema expects there."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from aligner_data.errors import BadRow, show
from aligner_data.reading.files.limits import MAX_VALUES, TOO_DEEP, TOO_MANY_VALUES, check_row, has_more_values

Fields = dict[str, Any]  # an object's entries that are not null, with their keys in lower case

LISTS = (list, tuple, numpy.ndarray)
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_LONGEST_LITERAL = 2**20  # Python's parser takes up to a few hundred times a text's size
_SIZED = (str, dict, *LISTS)


def is_null(value: Any) -> bool:
    """Whether the value is missing. pandas writes NaN for that."""
    return value is None or (isinstance(value, float) and value != value)


def is_empty(value: Any) -> bool:
    """Whether the value is missing, or is an empty string or container."""
    return is_null(value) or (isinstance(value, _SIZED) and len(value) == 0)


def as_flag(value: Any) -> bool | None:
    """True or False for 1, 0, true and false, as values or as text. None for anything else."""
    return _FLAGS.get(str(value).lower())


def as_text(value: Any, what: str) -> str:
    """The value as text. A whole number has one spelling, so it counts; 1.50 and true do not."""
    if isinstance(value, str):
        return value
    if isinstance(value, (int, numpy.integer)) and not isinstance(value, bool):
        return str(value)
    if is_null(value):
        raise BadRow(f"{what} is missing.")
    raise BadRow(f"{what} is {show(value)}, but must be a string.")


def as_list(value: Any, what: str) -> list[Any]:
    """The value as a list. It may be written as JSON in a string, and one object is a list of one."""
    if isinstance(value, str):
        value = parse_json(value, what)
    if isinstance(value, list):
        return value
    if isinstance(value, (dict, Mapping)):
        return [value]
    if isinstance(value, numpy.ndarray | Sequence) and not isinstance(value, str | bytes):
        return list(value)
    raise BadRow(f"{what} is {show(value)}, but must be a list.")


def as_object(value: Any, what: str) -> Mapping[str, Any]:
    """The value as an object. It may be written as JSON in a string."""
    if isinstance(value, str):
        value = parse_json(value, what)
    if not isinstance(value, (dict, Mapping)):
        raise BadRow(f"{what} is {show(value)}, but must be an object.")
    return value


def as_fields(value: Any, what: str) -> Fields:
    """The value as an object, without its nulls and with its keys in lower case."""
    return by_lower_case_keys(as_object(value, what))


def by_lower_case_keys(value: Mapping[str, Any]) -> Fields:
    """The object's entries that are not null, with their keys in lower case."""
    return {str(key).strip().lower(): item for key, item in value.items() if type(item) is str or not is_null(item)}


def without(fields: Fields, *keys: str) -> Fields:
    """The entries other than these."""
    return {key: value for key, value in fields.items() if key not in keys}


def holds_a_list(value: Any) -> bool:
    """Whether the value is a list, or looks like one that is written as JSON in a string."""
    return isinstance(value, LISTS) or (isinstance(value, str) and value.lstrip()[:1] == "[")


def holds_objects(value: Any) -> bool:
    """Whether the value is a list that starts with an object, or looks like one that is written as JSON."""
    if isinstance(value, str):
        return re.match(r'\s*\[\s*\{\s*"', value) is not None
    return isinstance(value, LISTS) and len(value) > 0 and isinstance(value[0], Mapping)


def parse_json(text: str, what: str) -> Any:
    """The value that a string holds as JSON, held to the same limits as a record."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError as error:
        hint = " Write it with json.dumps, not as Python prints it." if "{'" in text[:20] else ""
        raise BadRow(f"{what} must be JSON, but is {show(text)} ({error}).{hint}") from None
    check_row(value)
    return value


def check_json_in_strings(value: Any) -> None:
    """Raises `BadRow` if a string in the value is JSON with more values than a record may have."""
    if isinstance(value, str):
        if len(value) > MAX_VALUES and value.lstrip()[:1] in "[{" and has_more_values(value, MAX_VALUES):
            raise BadRow(TOO_MANY_VALUES)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            check_json_in_strings(item)


def parsed(value: Any) -> Any:
    """The list or object that a table's cell spells out, or else the value."""
    return (written_out(value) or value) if isinstance(value, str) else value


def written_out(text: str) -> Any:
    """The list or object that the whole text is, as JSON or as Python or numpy print it. Otherwise None."""
    text = text.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return None
    try:
        return parse_json(text, "the text")
    except BadRow:
        if len(text) > _LONGEST_LITERAL:
            return None
    try:
        value = ast.literal_eval(parse_python(re.sub(r"""(?<=[}'"])\n (?=[{'"])""", ",", text)))
    except (ValueError, TypeError):
        return None
    check_row(value)
    return value if isinstance(value, list | dict) else None


def parse_python(text: str) -> ast.expr:
    """The syntax tree of an expression, which is never run. Raises `ValueError` if the text is none."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as of an unknown escape in the user's text
            return ast.parse(text, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


def parts_of(content: Any) -> list[Fields]:
    """The parts of a content that is an object or a list of objects, with keys in lower case. Others have none."""
    if content is None or type(content) is str:
        return []
    entries = content if isinstance(content, LISTS) else [content]
    is_parts = all(isinstance(entry, Mapping) for entry in entries)
    return [by_lower_case_keys(entry) for entry in entries] if is_parts else []
