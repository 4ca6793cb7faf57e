"""What every reader yields."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from aligner_data.errors import BadRow, show


class Record(NamedTuple):
    """One row as it was read."""

    file: int  # an index into `RecordReader.files`; 0 for `records`
    line: int  # from 1: the line that the record starts on, or its number in a format that has no lines
    value: Any  # a dict, or a `BadRow` for a malformed row that could be stepped over
    size: int = 0  # about how many bytes it holds
    warnings: tuple[tuple[int, str], ...] = ()  # a line near it, and a fixed text on what may be misread there


def as_row(value: Any) -> dict[str, Any] | BadRow:
    """Give a value the form of `Record.value`."""
    if type(value) is dict or isinstance(value, BadRow):
        return value
    return dict(value) if isinstance(value, Mapping) else BadRow(f"the row is {show(value)}, but must be an object.")
