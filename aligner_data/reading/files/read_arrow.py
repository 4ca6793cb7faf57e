"""Streams Arrow files, data sets and record batches, a few megabytes at a time.

Arrow gives every struct in a column the same keys and fills the gaps with nulls. Those are taken out again, or
one row's tool would gain the parameters of all the others.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aligner_data.errors import BadRow, DataError
from aligner_data.reading.files.limits import TOO_MANY_VALUES, approximate_size, most_values
from aligner_data.reading.files.record import FileInput, Record

_ROWS_AT_A_TIME = 256
_BYTES_AT_A_TIME = 1 << 21


def read_arrow(given: FileInput) -> Iterator[Record]:
    """Each row of an Arrow file or stream with its number, from 1."""
    import pyarrow.ipc

    def batches() -> Iterator[Any]:
        with given.file.open() as stream:
            signature = stream.read(6)
            stream.seek(0)
            if signature == b"ARROW1":
                reader = pyarrow.ipc.open_file(stream, options=pyarrow.ipc.IpcReadOptions(use_threads=False))
                yield from map(reader.get_batch, range(reader.num_record_batches))
            elif signature:
                yield from pyarrow.ipc.open_stream(stream)

    return batch_records(batches(), given.file.name, given.rules_version, given.number)


def rows_at_a_time(rows: int, size: int) -> int:
    """How many rows to turn into Python objects at once."""
    return max(1, min(_ROWS_AT_A_TIME, rows * _BYTES_AT_A_TIME // max(size, 1)))


def batch_records(
    batches: Iterable[Any], place: str, rules_version: int, file: int = 0, rows_before: int = 0
) -> Iterator[Record]:
    """Each row of the batches with its number, from 1."""
    import pyarrow

    number = rows_before
    try:
        for batch in batches:
            restorers = {field.name: restore for field in batch.schema if (restore := _restorer(field.type))}
            for part in _parts(batch, most_values(rules_version)):
                if part is None:
                    yield Record(file, number := number + 1, BadRow(TOO_MANY_VALUES))
                    continue
                size = part.nbytes // part.num_rows
                for row in part.to_pylist():
                    for name, restore in restorers.items():
                        if row[name] is not None:
                            row[name] = restore(row[name])
                    yield Record(file, number := number + 1, row, size)
    except DataError:
        raise
    except (pyarrow.ArrowException, ValueError, OverflowError, RecursionError) as error:
        raise DataError(
            f"{place} cannot be read from record {number + 1} on: {str(error).rstrip('.')}. Copy or write it again."
        ) from None


def dataset_records(dataset: Any, name: str, rules_version: int, numbers: range) -> Iterator[Record]:
    """Rows of a `datasets.Dataset`, each with its number, from 1."""
    if dataset.format["type"] == "custom":
        # Asking for Arrow would bypass the function given to `with_transform`.
        rows = ({key: _without_nulls(value) for key, value in dataset[index].items()} for index in numbers)
        return (Record(0, number, row, approximate_size(row)) for number, row in enumerate(rows, numbers.start + 1))
    as_arrow, step = dataset.with_format("arrow"), rows_at_a_time(dataset.data.num_rows, dataset.data.nbytes)
    tables = (as_arrow[start : min(start + step, numbers.stop)] for start in numbers[::step])
    batches = (batch for table in tables for batch in table.combine_chunks().to_batches())
    return batch_records(batches, name, rules_version, rows_before=numbers.start)


def _parts(batch: Any, most: float) -> Iterator[Any]:
    """Slices that are small enough to become Python objects, and None for a row that is not."""
    step = rows_at_a_time(batch.num_rows, batch.nbytes)
    for part in (batch.slice(start, step) for start in range(0, batch.num_rows, step)):
        if 8 * part.nbytes <= most or sum(map(_values_in, part.columns)) <= most:  # a value takes a bit at least
            yield part
        else:
            rows = (part.slice(row, 1) for row in range(part.num_rows))
            yield from (row if sum(map(_values_in, row.columns)) <= most else None for row in rows)


def _values_in(column: Any) -> int:
    import pyarrow

    if isinstance(column, pyarrow.StructArray):
        return len(column) + sum(map(_values_in, column.flatten()))
    if isinstance(column, pyarrow.MapArray):
        return len(column) + 2 * (column.offsets[-1].as_py() - column.offsets[0].as_py())
    return len(column) + (_values_in(column.flatten()) if hasattr(column, "flatten") else 0)


def _restorer(kind: Any) -> Callable[[Any], Any] | None:
    """A function from a value of this Arrow type to the value that was stored, or None if they are the same."""
    import pyarrow

    if getattr(kind, "extension_name", None) == "arrow.json":
        # `datasets` stores values of mixed types so. Their nulls are the user's own.
        return json.loads
    if pyarrow.types.is_struct(kind):
        inner = {field.name: restore for field in kind if (restore := _restorer(field.type))}
        return lambda struct: {
            key: inner[key](value) if key in inner else value for key, value in struct.items() if value is not None
        }
    if pyarrow.types.is_map(kind):
        restore = _restorer(kind.item_type)
        return lambda pairs: {key: restore(value) if restore and value is not None else value for key, value in pairs}
    if pyarrow.types.is_nested(kind) and hasattr(kind, "value_type") and (restore_item := _restorer(kind.value_type)):
        return lambda items: [item if item is None else restore_item(item) for item in items]
    return None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
