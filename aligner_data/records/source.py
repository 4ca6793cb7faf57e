"""A source: its files, its records in order, and the example that each record means."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

from aligner_data.errors import BadRow, ConfigError, DataError, Dropped, show, suggest
from aligner_data.files.limits import check_row
from aligner_data.files.reader import Record, RecordReader
from aligner_data.records.example import Example
from aligner_data.records.reading import Reading
from aligner_data.records.schemas.build import build_example
from aligner_data.records.schemas.columns import COLUMN_NAMES, FileSchema
from aligner_data.records.schemas.fields import SCHEMAS


class Source(RecordReader):
    """Files or a sequence of records, and how to read them. Making one reads no record."""

    def __init__(
        self,
        *,
        name: str,
        schema: str | None = None,
        columns: Mapping[str, str] | None = None,
        transform: Callable[[dict[str, Any]], dict[str, Any] | None] | None = None,
        string_prompts: str = "auto",
        **files: Any,
    ) -> None:
        if schema is not None and schema not in tuple(SCHEMAS):
            raise ConfigError(f"data.schema={schema} is not known. {suggest(schema, SCHEMAS)}")
        if transform is not None and not callable(transform):
            raise ConfigError(f"The transform of the source {name} is {show(transform)}, but must be a function.")
        self.schema = schema
        self.transform, self.string_prompts = transform, string_prompts
        self.columns = _checked_columns(columns)
        known_columns = COLUMN_NAMES.union(key.strip().lower() for key in self.columns.values())
        super().__init__(name=name, known_columns=known_columns, **files)
        self._schemas: dict[tuple[int, Reading], FileSchema] = {}

    def example(self, record: Record, reading: Reading) -> Example:
        """What the record means for the task, whichever records were asked for before. Raises `BadRow` or `Dropped`."""
        row = self._row(record)
        schema = self._schemas.get((record.file, reading)) or self._detect_schema(record.file, reading)
        is_csv = self.cells_are_strings(record.file)
        try:
            return build_example(
                row, schema, reading=reading, string_prompts=self.string_prompts, cells_are_strings=is_csv
            )
        except (ConfigError, DataError) as error:
            raise type(error)(f"{self.where(record.file, record.line)}: {error}") from None

    def _row(self, record: Record) -> Mapping[str, Any]:
        """The record's value after the transform."""
        if isinstance(record.value, BadRow):
            raise record.value
        check_row(record.value)
        if self.transform is None:
            return record.value
        # A copy, so that a transform that edits its argument changes no record that is read again.
        argument = copy.deepcopy(record.value)
        try:
            row = self.transform(argument)
        except (BadRow, Dropped, MemoryError):
            raise
        except Exception as error:
            raise BadRow(f"the transform raised {type(error).__name__}: {str(error)[:200]!r}.") from error
        if row is None:
            raise Dropped("transform")
        if not isinstance(row, Mapping):
            raise ConfigError(
                f"{self.where(record.file, record.line)}: the transform returned {show(row)}. "
                "It must return a dict, or None to drop the row."
            )
        row = dict(row)
        check_row(row)
        return row

    def _detect_schema(self, file: int, reading: Reading) -> FileSchema:
        """Read from the file's start, so that every process finds the same schema whichever rows are its share."""
        with closing(self.read_file(file)) as records:
            schema = FileSchema(self._usable_rows(records), reading=reading, schema=self.schema, columns=self.columns)
        self._schemas[file, reading] = schema
        return schema

    def _usable_rows(self, records: Iterator[Record]) -> Iterator[tuple[str, Mapping[str, Any]]]:
        any_usable = False
        for record in records:
            try:
                row = self._row(record)
            except (BadRow, Dropped):
                continue
            any_usable = True
            yield self.where(record.file, record.line), row
        if not any_usable:
            raise DataError(
                f"The source {self.name} gave other records when it was read again. "
                "Its files must not change meanwhile, and its transform must not be random."
            )


def _checked_columns(columns: Any) -> dict[str, str]:
    if columns is not None and not isinstance(columns, Mapping):
        raise ConfigError(f"data.columns is {show(columns)}, but must be a mapping, as in data.columns.prompt=q.")
    checked = {name: str(key) for name, key in (columns or {}).items() if key is not None}
    for name, key in checked.items():
        if name not in COLUMN_NAMES:
            hint = f"Did you mean data.columns.{key}={name}?" if key in COLUMN_NAMES else suggest(name, COLUMN_NAMES)
            raise ConfigError(f"data.columns.{name} is not a column that any schema has. {hint}")
    return checked
