"""A source's records in order, from its files or from memory."""

import os
import sys
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from aligner_data.errors import BadRow, ConfigError, show
from aligner_data.files.formats import TEXT_FORMATS, format_of, read_file
from aligner_data.files.paths import find_files
from aligner_data.files.splits import choose_split, refuse_split


class Record(NamedTuple):
    """One row as it was read: a dict, or a `BadRow` for a malformed row that could be stepped over."""

    file: int  # an index into `RecordReader.files`; 0 for `records`
    line: int  # from 1: the line that the record starts on, or its number in a format that has no lines
    value: Any


class RecordReader:
    """Files or a sequence of records. Making one reads no record."""

    def __init__(
        self,
        *,
        name: str,
        known_columns: Collection[str],
        path: str | Sequence[str] | None = None,
        records: Sequence[Mapping[str, Any]] | None = None,
        split: str | None = None,
    ) -> None:
        if (path is None) == (records is None):
            raise ConfigError(f"The source {name} needs either `path` or `records`, and not both.")
        self.name, self.split, self._known_columns = name, split, known_columns
        self.records = None if records is None else _checked_records(records, split, name)
        self.files: tuple[Path, ...] = () if path is None else find_files(_checked_paths(path, name), split)
        self._formats = [format_of(file) for file in self.files] or ["records"]

    def read(self) -> Iterator[Record]:
        """Every record, in order. Raises `DataError` at damage that cannot be stepped over."""
        for file in range(len(self._formats)):
            yield from self.read_file(file)

    def cells_are_strings(self, file: int) -> bool:
        """Whether the file is a table, which has no types and no other way to leave a value out than an empty cell."""
        return self._formats[file] == "csv"

    def where(self, file: int, line: int) -> str:
        """The place of a record, for a message."""
        if self._formats[file] in TEXT_FORMATS:
            return f"{self.files[file]}:{line}"
        return f"{self.files[file] if self.files else self.name}, record {line}"

    def read_file(self, file: int) -> Generator[Record, None, None]:
        """The records of one file, in order."""
        if self.records is None:
            values = read_file(self.files[file], self._known_columns)
        else:
            values = _read_records(self.records, self.name)
        for line, value in values:
            if type(value) is not dict and not isinstance(value, BadRow):
                is_object = isinstance(value, Mapping)
                value = dict(value) if is_object else BadRow(f"the row is {show(value)}, but must be an object.")
            yield Record(file, line, value)


def _checked_paths(path: Any, name: str) -> list[str]:
    paths = list(path) if isinstance(path, Sequence) and not isinstance(path, str) else [path]
    if not paths or not all(isinstance(each, str | os.PathLike) and str(each) for each in paths):
        raise ConfigError(f"The path of the source {name} is {show(path)}. Give a file, a glob, a folder or a list.")
    return [str(Path(each).absolute()) for each in paths]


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
        from aligner_data.files.read_arrow import read_dataset

        return read_dataset(records, name)
    return ((index + 1, records[index]) for index in range(len(records)))
