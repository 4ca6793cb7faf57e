"""The value by which `hold_out_by` keeps rows together."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.example import Example
from aligner_data.reading.records.hashes import Parts, prompt_hash
from aligner_data.reading.records.lookup import value_at
from aligner_data.reading.records.values import is_null

_DECIMAL = re.compile(r"-?\d{1,15}\.\d+")


def group_of(row: Mapping[str, Any], column: str) -> str:
    """The row's value in the column, which it must have."""
    if not (group := _spelling(value_at(column, row))):
        raise BadRow(
            f"the row has no value for {show(column)}, which data.hold_out_by names. "
            f"Its columns, after any transform, are {show(list(row))}."
        )
    return group


def check_one_group(parts: Parts, hold_out_by: str) -> None:
    """Raises `BadRow` unless one side of the hold-out can take all parts of a row."""
    if len({part.group or prompt_hash([part]) for part in parts if isinstance(part, Example)}) > 1:
        raise BadRow(
            f"the transform's records differ in {show(hold_out_by)}, which data.hold_out_by names, but all parts of a "
            "row go to one side. Name a column that they share, or make them rows of their own."
        )


def _spelling(value: Any) -> str:
    """One text for a value, whether a file holds it with its type or as a cell. Stored hashes depend on it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        value = value.strip()
        if value.lower() in ("true", "false"):
            return value.lower()
        if _DECIMAL.fullmatch(value) or value.startswith(("[", "{")):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
    if is_null(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, (bool, list, tuple, dict)):
        return json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)
    return str(value)
