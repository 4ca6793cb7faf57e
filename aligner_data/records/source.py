"""A source: its files, its records in order, and the example that each record means."""

import copy
import os
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from aligner_data.errors import ConfigError, DataError, suggest
from aligner_data.records.columns import COLUMN_NAMES, FileSchema
from aligner_data.records.example import BadRow, Dropped, Example
from aligner_data.records.fields import SCHEMAS
from aligner_data.records.formats import TEXT_FORMATS, format_of, read_file
from aligner_data.records.limits import check_row
from aligner_data.records.paths import find_files
from aligner_data.records.schemas import build_example
from aligner_data.records.splits import choose_split, refuse_split
from aligner_data.records.values import show


class Record(NamedTuple):
    """One row as it was read: a dict, or a `BadRow` for a malformed row that could be stepped over."""

    file: int  # an index into `Source.files`; 0 for `records`
    line: int  # from 1: the line that the record starts on, or its number in a format that has no lines
    value: Any


class Source:
    """Files or a sequence of records, and how to read them. Making one reads no record."""

    def __init__(
        self,
        *,
        name: str,
        path: str | Sequence[str] | None = None,
        records: Sequence[Mapping[str, Any]] | None = None,
        split: str | None = None,
        schema: str | None = None,
        columns: Mapping[str, str] | None = None,
        transform: Callable[[dict[str, Any]], dict[str, Any] | None] | None = None,
        string_prompts: str = "auto",
    ) -> None:
        if (path is None) == (records is None):
            raise ConfigError(f"The source {name} needs either `path` or `records`, and not both.")
        if schema is not None and schema not in tuple(SCHEMAS):
            raise ConfigError(f"data.schema={schema} is not known. {suggest(schema, SCHEMAS)}")
        if transform is not None and not callable(transform):
            raise ConfigError(f"The transform of the source {name} is {show(transform)}, but must be a function.")
        self.name, self.split, self.schema = name, split, schema
        self.transform, self.string_prompts = transform, string_prompts
        self.columns = _checked_columns(columns)
        self.records = None if records is None else _checked_records(records, split, name)
        self.files: tuple[Path, ...] = () if path is None else find_files(_checked_paths(path, name), split)
        self._formats = [format_of(file) for file in self.files] or ["records"]
        self._schemas: dict[tuple[int, str], FileSchema] = {}

    def read(self) -> Iterator[Record]:
        """Every record, in order. Raises `DataError` at damage that cannot be stepped over."""
        for file in range(len(self._formats)):
            yield from self._read(file)

    def example(self, record: Record, task: str) -> Example:
        """What the record means for the task, whichever records were asked for before. Raises `BadRow` or `Dropped`."""
        row = self._row(record)
        schema = self._schemas.get((record.file, task)) or self._detect_schema(record.file, task)
        is_csv = self._formats[record.file] == "csv"
        try:
            return build_example(row, schema, task=task, string_prompts=self.string_prompts, cells_are_strings=is_csv)
        except (ConfigError, DataError) as error:
            raise type(error)(f"{self.where(record.file, record.line)}: {error}") from None

    def where(self, file: int, line: int) -> str:
        """The place of a record, for a message."""
        if self._formats[file] in TEXT_FORMATS:
            return f"{self.files[file]}:{line}"
        return f"{self.files[file] if self.files else self.name}, record {line}"

    def _read(self, file: int) -> Generator[Record, None, None]:
        if self.records is None:
            known_columns = COLUMN_NAMES.union(key.strip().lower() for key in self.columns.values())
            values = read_file(self.files[file], known_columns)
        else:
            values = _read_records(self.records, self.name)
        for line, value in values:
            if type(value) is not dict and not isinstance(value, BadRow):
                is_object = isinstance(value, Mapping)
                value = dict(value) if is_object else BadRow(f"the row is {show(value)}, but must be an object.")
            yield Record(file, line, value)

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

    def _detect_schema(self, file: int, task: str) -> FileSchema:
        """Read from the file's start, so that every process finds the same schema whichever rows are its share."""
        with closing(self._read(file)) as records:
            schema = FileSchema(self._usable_rows(records), task=task, schema=self.schema, columns=self.columns)
        self._schemas[file, task] = schema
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


def _checked_paths(path: Any, name: str) -> list[str]:
    paths = list(path) if isinstance(path, Sequence) and not isinstance(path, str) else [path]
    if not paths or not all(isinstance(each, str | os.PathLike) and str(each) for each in paths):
        raise ConfigError(f"The path of the source {name} is {show(path)}. Give a file, a glob, a folder or a list.")
    return [str(Path(each).absolute()) for each in paths]


def _checked_columns(columns: Any) -> dict[str, str]:
    if columns is not None and not isinstance(columns, Mapping):
        raise ConfigError(f"data.columns is {show(columns)}, but must be a mapping, as in data.columns.prompt=q.")
    checked = {name: str(key) for name, key in (columns or {}).items() if key is not None}
    for name, key in checked.items():
        if name not in COLUMN_NAMES:
            hint = f"Did you mean data.columns.{key}={name}?" if key in COLUMN_NAMES else suggest(name, COLUMN_NAMES)
            raise ConfigError(f"data.columns.{name} is not a column that any schema has. {hint}")
    return checked


def _checked_records(records: Any, split: str | None, name: str) -> Any:
    """The sequence itself, or the chosen one of a mapping of splits such as a `DatasetDict`."""
    if isinstance(records, Mapping):
        records = records[choose_split(split, [str(key) for key in records], f"The source {name}")]
    elif split != str(getattr(records, "split", None)):
        refuse_split(split, f"The source {name}")
    is_sequence = hasattr(records, "__len__") and hasattr(records, "__getitem__")
    if not is_sequence or isinstance(records, str | bytes | Mapping) or hasattr(records, "columns"):
        raise ConfigError(
            f"The records of the source {name} are a {type(records).__name__}, but must be a sequence of dicts, "
            'such as a list, a datasets.Dataset that does not stream, or a DataFrame\'s to_dict("records").'
        )
    return records


def _read_records(records: Any, name: str) -> Iterator[tuple[int, Any]]:
    # Whoever has a Dataset has imported `datasets` already.
    if isinstance(records, getattr(sys.modules.get("datasets"), "Dataset", ())):
        from aligner_data.records.read_arrow import read_dataset

        return read_dataset(records, name)
    return ((index + 1, records[index]) for index in range(len(records)))
