"""NeMo-Aligner's reward-model files, in which one JSON line is the chosen side and the next is the rejected one."""

from collections.abc import Iterator
from typing import Any

from aligner_data.errors import BadRow, DataError
from aligner_data.reading.files.read_json import read_json
from aligner_data.reading.files.record import FileInput, Record

_SIDE_COLUMNS = ("text", "messages", "conversations")


def read_line_pairs(given: FileInput) -> Iterator[Record]:
    """Each two records as one row with `chosen` and `rejected`, and with the line and other columns of the first."""
    records = read_json(given)
    for chosen in records:
        rejected = next(records, None)
        if rejected is None:
            raise DataError(
                f"{given.file}:{chosen.line}: the last record has no partner. With format line_pairs each chosen line "
                "is followed by its rejected line, so a line is missing or extra, perhaps far above this one."
            )
        try:
            first, others = _side(chosen, "chosen")
            row: Any = others | {"chosen": first, "rejected": _side(rejected, "rejected")[0]}
        except BadRow as error:
            row = error
        yield Record(given.number, chosen.line, row, chosen.size + rejected.size)


def _side(record: Record, side: str) -> tuple[Any, dict[str, Any]]:
    """The record's text or messages, and its other columns."""
    if isinstance(record.value, BadRow):
        raise BadRow(f"in the {side} side, on line {record.line}, {record.value}")
    columns = [key for key in record.value if key.strip().lower() in _SIDE_COLUMNS]
    if len(columns) != 1:
        raise BadRow(
            f"the {side} side, on line {record.line}, must have exactly one of the columns {', '.join(_SIDE_COLUMNS)}. "
            "If each line holds a whole pair, remove the source's `format`."
        )
    return record.value[columns[0]], {key: value for key, value in record.value.items() if key not in columns}
