"""A source: its files, its records in order, and the example that each record means."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import chain
from typing import Any

from aligner_data.errors import BadRow, ConfigError, DataError, Dropped, show, suggest
from aligner_data.files.limits import check_row
from aligner_data.files.reader import Record, RecordReader
from aligner_data.records.example import Example
from aligner_data.records.groups import assign_group
from aligner_data.records.reading import Reading
from aligner_data.records.schemas.build import build_example
from aligner_data.records.schemas.columns import COLUMN_NAMES, FileSchema
from aligner_data.records.schemas.fields import SCHEMAS
from aligner_data.records.transforms import transformed


class Source(RecordReader):
    """Files or a sequence of records, and how to read them. Making one reads no record."""

    def __init__(
        self,
        *,
        name: str,
        schema: str | None = None,
        columns: Mapping[str, str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        string_prompts: str = "auto",
        system: str | None = None,
        tools: Any = None,
        hold_out_by: str | None = None,
        **files: Any,
    ) -> None:
        if schema is not None and schema not in tuple(SCHEMAS):
            raise ConfigError(f"data.schema={schema} is not known. {suggest(schema, SCHEMAS)}")
        if transform is not None and not callable(transform):
            raise ConfigError(f"The transform of the source {name} is {show(transform)}, but must be a function.")
        self.schema = schema
        self.transform, self.string_prompts = transform, string_prompts
        self.system, self.tools = system, tools
        # Without a transform a row has one part, and so one prompt. Its examples then do not depend on this key.
        self.hold_out_by = None if hold_out_by == "row" or (hold_out_by == "prompt" and not transform) else hold_out_by
        self.columns = _checked_columns(columns)
        known_columns = COLUMN_NAMES.union(key.strip().lower() for key in self.columns.values())
        super().__init__(name=name, known_columns=known_columns, **files)
        self._schemas: dict[tuple[int, Reading], FileSchema] = {}

    def examples(self, record: Record, reading: Reading) -> list[Example | Dropped]:
        """What a row means for the task, whichever rows were asked for before.

        Args:
            record: A row as it was read.
            reading: What the task takes from it.

        Returns:
            An example for each record that the transform makes of the row. One that is left out stays in the list
            as its `Dropped`, so that the others keep their numbers. At least one is an example.

        Raises:
            BadRow: Any record of the row is malformed.
            Dropped: The row gives no example.
            DataError: The file cannot be read this way, or the transform met a fault that is not the row's.
            ConfigError: The source's keys do not fit its rows.
        """
        rows = self._rows(record)
        schema = self._schemas.get((record.file, reading)) or self._detect_schema(record.file, reading)
        is_csv = self.cells_are_strings(record.file)
        parts: list[Example | Dropped] = []
        for row in rows:
            try:
                if row is None:
                    raise Dropped("transform")
                example = build_example(
                    row, schema, reading=reading, string_prompts=self.string_prompts, cells_are_strings=is_csv
                )
                parts.append(example)
            except Dropped as reason:
                parts.append(reason.with_traceback(None))
            except (ConfigError, DataError) as error:
                raise type(error)(f"{self.where(record.file, record.line)}: {error}") from None
        if isinstance(parts[0], Dropped) and all(isinstance(part, Dropped) for part in parts):
            raise parts[0]
        if self.hold_out_by is not None:
            assign_group(rows, parts, self.hold_out_by)
        return parts

    def example(self, record: Record, reading: Reading) -> Example:
        """The first of `examples`, for a source whose rows have one part."""
        return next(part for part in self.examples(record, reading) if isinstance(part, Example))

    def options(self) -> dict[str, Any]:
        """The source's own settings that decide its examples, as JSON for a cache key. The transform is not one."""
        names = ("schema", "string_prompts", "system", "tools", "hold_out_by")
        return {"columns": dict(sorted(self.columns.items())), **{name: getattr(self, name) for name in names}}

    def detected(self, file: int, reading: Reading) -> dict[str, Any] | None:
        """All that detection takes from the head of a file, as JSON for a cache key.

        Args:
            file: An index into `files`, or 0 for records in memory.
            reading: What the task takes from a record.

        Returns:
            The schema and its columns, or None if no row of the file is usable.

        Raises:
            DataError: No schema fits the file, or several do.
        """
        if (file, reading) not in self._schemas:
            with closing(self.read_file(file)) as records:
                rows = self._usable_rows(records)
                if (first := next(rows, None)) is None:
                    return None
                rows = chain([first], rows)
                self._schemas[file, reading] = FileSchema(
                    rows, reading=reading, schema=self.schema, columns=self.columns
                )
        return self._schemas[file, reading].summary()

    def _rows(self, record: Record) -> list[Mapping[str, Any] | None]:
        """The record's values after the transform."""
        if isinstance(record.value, BadRow):
            raise record.value
        check_row(record.value)
        if self.transform is None:
            return [record.value]
        try:
            return transformed(record.value, self.transform)
        except (ConfigError, DataError) as error:
            raise type(error)(f"{self.where(record.file, record.line)}: {error}") from error.__cause__

    def _detect_schema(self, file: int, reading: Reading) -> FileSchema:
        """Read from the file's start, so that every process finds the same schema whichever rows are its share."""
        if self.detected(file, reading) is None:
            raise DataError(
                f"The source {self.name} gave other records when it was read again. "
                "Its files must not change meanwhile, and its transform must not be random."
            )
        return self._schemas[file, reading]

    def _usable_rows(self, records: Iterator[Record]) -> Iterator[tuple[str, Mapping[str, Any]]]:
        for record in records:
            try:
                rows = self._rows(record)
            except (BadRow, Dropped):
                continue
            yield from ((self.where(record.file, record.line), row) for row in rows if row is not None)


def _checked_columns(columns: Any) -> dict[str, str]:
    if columns is not None and not isinstance(columns, Mapping):
        raise ConfigError(f"data.columns is {show(columns)}, but must be a mapping, as in data.columns.prompt=q.")
    checked = {name: str(key) for name, key in (columns or {}).items() if key is not None}
    for name, key in checked.items():
        if name not in COLUMN_NAMES:
            hint = f"Did you mean data.columns.{key}={name}?" if key in COLUMN_NAMES else suggest(name, COLUMN_NAMES)
            raise ConfigError(f"data.columns.{name} is not a column that any schema has. {hint}")
    return checked
