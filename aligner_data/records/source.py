"""A source: its files, its records in order, and the example that each record means."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from aligner_data.errors import DataError
from aligner_data.records.example import BadRow, Chat, Dropped, Example, Plain


class Record(NamedTuple):
    """One row as it was read. `value` is a `BadRow` for a malformed row that could be stepped over."""

    file: int
    line: int
    value: Any


class Source:
    """Files or a sequence of records, and how to read them."""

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
        self.name, self.records, self.split, self.schema = name, records, split, schema
        self.columns, self.transform, self.string_prompts = dict(columns or {}), transform, string_prompts
        self.files = tuple(Path(each) for each in ([path] if isinstance(path, str) else path or ()))
        for file in self.files:
            if not file.is_file():
                raise DataError(f"{file} does not exist. Check the path of the source {name}.")

    def read(self) -> Iterator[Record]:
        """Every record, in order."""
        for number, value in enumerate(self.records or (), 1):
            yield Record(0, number, value)
        for index, file in enumerate(self.files):
            content = file.read_bytes()
            if content.lstrip().startswith(b"["):
                for number, value in enumerate(orjson.loads(content), 1):
                    yield Record(index, number, value)
                continue
            for number, line in enumerate(content.split(b"\n"), 1):
                if line.strip():
                    try:
                        yield Record(index, number, orjson.loads(line))
                    except orjson.JSONDecodeError as error:
                        yield Record(index, number, BadRow(f"the line is not valid JSON: {error.msg}."))

    def example(self, record: Record, task: str) -> Example:
        """What the record means for the task. Raises `BadRow` or `Dropped`."""
        if isinstance(record.value, BadRow):
            raise record.value
        row = self.transform(dict(record.value)) if self.transform else dict(record.value)
        if row is None:
            raise Dropped("transform")
        for ours, theirs in self.columns.items():
            row[ours] = row.pop(theirs)
        if "messages" in row:
            return Example((Chat(row.pop("messages")),), row)
        if "prompt" in row and "completion" in row:
            return Example((Plain(row.pop("prompt"), row.pop("completion")),), row)
        raise BadRow("the row has neither messages nor a prompt and a completion.")

    def where(self, file: int, line: int) -> str:
        """The place of a record, for a message."""
        return f"{self.files[file]}:{line}" if self.files else f"{self.name}, record {line}"
