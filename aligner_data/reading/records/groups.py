"""The value by which `hold_out_by` keeps rows together."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from aligner_data.errors import BadRow, Dropped, show
from aligner_data.reading.records.example import Example
from aligner_data.reading.records.hashes import prompt_hash
from aligner_data.reading.records.lookup import value_at
from aligner_data.reading.records.values import is_null

_DECIMAL = re.compile(r"-?\d{1,15}\.\d+")


def assign_group(
    rows: Sequence[Mapping[str, Any] | None], parts: Sequence[Example | Dropped], hold_out_by: str
) -> None:
    """Gives each example its `group`, and checks that one side of the hold-out can take them all."""
    groups: set[Any] = set()
    for row, part in zip(rows, parts, strict=True):
        if isinstance(part, Example) and hold_out_by == "prompt":
            groups.add(prompt_hash([part]))
        elif isinstance(part, Example):
            part.group = _spelling(value_at(hold_out_by, row))
            if not part.group:
                raise BadRow(
                    f"the row has no value for {show(hold_out_by)}, which data.hold_out_by names. "
                    f"Its columns, after any transform, are {show(list(row or ()))}."
                )
            groups.add(part.group)
    if len(groups) > 1:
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
