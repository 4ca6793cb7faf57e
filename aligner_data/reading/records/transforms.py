"""Runs a user's transform on one row."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from aligner_data.errors import BadRow, ConfigError, DataError, Dropped, show
from aligner_data.reading.files.limits import check_row


def transformed(row: dict[str, Any], transform: Callable[[dict[str, Any]], Any]) -> list[Mapping[str, Any] | None]:
    """The records that a transform makes of a copy of the row. A None in its list stays in its place.

    A fault of the machine, or an attempt to end the program, is a `DataError`, which is never stored as a bad row.
    """
    argument = copy.deepcopy(row)
    try:
        result = transform(argument)
    except (BadRow, Dropped, MemoryError):
        raise
    except SystemExit as error:
        raise DataError(
            f"the transform called sys.exit({show(error.code)}). To drop a row, return None instead."
        ) from error
    except Exception as error:
        problem = f"the transform raised {type(error).__name__}: {str(error)[:200]!r}."
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise DataError(
                f"{problem} Such a fault may pass, so the row is not counted as bad. Run again, or catch the error "
                "in the transform and return None to drop the row."
            ) from error
        raise BadRow(problem) from error
    parts = result if isinstance(result, list) else [result]
    if not all(part is None or isinstance(part, Mapping) for part in parts):
        raise ConfigError(
            f"the transform returned {show(result)}. It must return a dict, a list of dicts, or None to drop the row."
        )
    if all(part is None for part in parts):
        raise Dropped("transform")
    records: list[Mapping[str, Any] | None] = [None if part is None else dict(part) for part in parts]
    for record in records:
        check_row(record)
    return records
