"""Streams Arrow data: Parquet files, Arrow files and a `datasets.Dataset`.

Arrow gives every struct in a column the same keys and fills the gaps with nulls. Those are taken out again, or
one row's tool would gain the parameters of all the others.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from aligner_data.errors import DataError

_ROWS_AT_A_TIME = 256


def read_parquet(path: Path) -> Iterator[tuple[int, Any]]:
    """Each row with its number, from 1."""

    def batches() -> Iterator[Any]:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(_ROWS_AT_A_TIME, use_threads=False)

    return _numbered_rows(batches(), str(path))


def read_arrow(path: Path) -> Iterator[tuple[int, Any]]:
    """Each row of an Arrow file or stream with its number, from 1."""

    def batches() -> Iterator[Any]:
        with pyarrow.OSFile(str(path)) as file:
            has_footer = file.read(6) == b"ARROW1"
            file.seek(0)
            if has_footer:
                reader = pyarrow.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from pyarrow.ipc.open_stream(file)

    return _numbered_rows(batches(), str(path))


def read_dataset(dataset: Any, name: str) -> Iterator[tuple[int, Any]]:
    """Each row of a `datasets.Dataset` with its number, from 1."""
    if dataset.format["type"] == "custom":
        # Asking for Arrow would bypass the function given to `with_transform`.
        return enumerate(({key: _without_nulls(value) for key, value in row.items()} for row in dataset), 1)
    tables = dataset.with_format("arrow").iter(_ROWS_AT_A_TIME)
    return _numbered_rows((batch for table in tables for batch in table.combine_chunks().to_batches()), name)


def _numbered_rows(batches: Iterable[Any], place: str) -> Iterator[tuple[int, Any]]:
    number = 0
    try:
        for batch in batches:
            restorers = {field.name: restore for field in batch.schema if (restore := _restorer(field.type))}
            for start in range(0, batch.num_rows, _ROWS_AT_A_TIME):
                for row in batch.slice(start, _ROWS_AT_A_TIME).to_pylist():
                    for name, restore in restorers.items():
                        if row[name] is not None:
                            row[name] = restore(row[name])
                    number += 1
                    yield number, row
    except (pyarrow.ArrowException, ValueError, OverflowError, RecursionError) as error:
        raise DataError(
            f"{place} cannot be read from record {number + 1} on: {str(error).rstrip('.')}. Copy or write it again."
        ) from None


def _restorer(kind: Any) -> Callable[[Any], Any] | None:
    """A function from a value of this Arrow type to the value that was stored, or None if they are the same."""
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
