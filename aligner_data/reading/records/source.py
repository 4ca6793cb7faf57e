"""A source: its files, its records in order, and the examples that each row means."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aligner_data.errors import BadRow, ConfigError, DataError, Dropped, setting, show, suggest
from aligner_data.reading.files.limits import MAX_VALUES, check_row
from aligner_data.reading.files.reader import Record, RecordReader
from aligner_data.reading.records import hashes
from aligner_data.reading.records.chat.tools import read_tools
from aligner_data.reading.records.example import Example
from aligner_data.reading.records.groups import check_one_group
from aligner_data.reading.records.images import MARKER
from aligner_data.reading.records.lookup import folded, with_paths
from aligner_data.reading.records.needs import Needs
from aligner_data.reading.records.prepared import PREPARED, read_prepared
from aligner_data.reading.records.rows import Defaults, RowReader
from aligner_data.reading.records.rules import ModelFormat, Rules
from aligner_data.reading.records.schemas.columns import COLUMN_NAMES, HEADER_NAMES, SCHEMAS
from aligner_data.reading.records.schemas.detection import FileSchema
from aligner_data.reading.records.schemas.vendors import VENDOR_SCHEMAS
from aligner_data.reading.records.transforms import transformed
from aligner_data.reading.records.values import as_list, check_json_in_strings, is_empty
from aligner_data.reading.records.vendors import usual_tools

if TYPE_CHECKING:
    from aligner_data.images.image import Image, ImageReader

# Part of every cache key. Raise it with any change that can alter an example, a note or a drop.
_VERSION = 7
_ROWS_TO_TRANSFORM_AGAIN = 16
_NOT_PURE = (
    "A transform runs more than once on a row, and in several processes, so it must not be random or remember the rows "
    "that it has seen. To drop repeated rows, set data.deduplicate=row or data.deduplicate=prompt."
)


class Source(RecordReader):
    """Files or a sequence of records, and how to read them. Making one reads no record.

    The arguments are the config's keys of the same names, and `files` are those of `RecordReader`. `hold_out_by` may
    name "prompt" or a column, whose value all parts of a row must then share. `model` is set before a row is read.
    """

    row_reader = RowReader
    content_hash = staticmethod(hashes.content_hash)

    def __init__(
        self,
        *,
        name: str,
        schema: str | None = None,
        columns: Mapping[str, str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        string_prompts: str | None = None,
        system: str | None = None,
        tools: Any = None,
        ignore: Collection[str] = (),
        rules_version: int = 2,
        hold_out_by: str | None = None,
        image_folder: str | None = None,
        **files: Any,
    ) -> None:
        if schema is not None and schema not in (names := (*SCHEMAS, *VENDOR_SCHEMAS)) and schema != PREPARED:
            raise ConfigError(f"data.schema={schema} is not known. {suggest(schema, names)}")
        self.schema, self.transform, self.string_prompts = schema, transform, string_prompts
        self.ignore, self.model = frozenset(map(folded, ignore)), ModelFormat()
        self.columns = _checked_columns(columns)
        # Without a transform a row has one part, and so one prompt. Its examples then do not depend on this key.
        self.hold_out_by = None if hold_out_by == "row" or (hold_out_by == "prompt" and not transform) else hold_out_by
        self._defaults = _checked_defaults(system, tools, name)
        self._paths = [key for key in self.columns.values() if "." in key]
        self._image_folder = image_folder
        self._images: ImageReader | str | None = "the run has no processor for images."
        self._readers: dict[tuple[int, str], RowReader] = {}
        known_columns = HEADER_NAMES.union(map(folded, self.columns.values()))
        super().__init__(name=name, known_columns=known_columns, rules_version=rules_version, **files)

    def __getstate__(self) -> dict[str, Any]:
        """What was detected stays behind, since another process finds the same."""
        return {**vars(self), "_readers": {}}

    def examples(self, record: Record, needs: Needs) -> list[Example | Dropped]:
        """What a row means for the task, whichever rows were asked for before.

        There is a part for each record that the transform makes of the row, and at least one is an example. One that is
        left out stays in the list as its `Dropped`, so that the others keep their numbers. Raises `Dropped` if there is
        no example, `BadRow` if any record is malformed, and `DataError` or `ConfigError` if the file cannot be read.
        """
        if self.schema == PREPARED:
            return read_prepared(record.value)
        rows = self._rows(record)
        reader = self._readers.get((record.file, needs.task)) or self._reader_of_usable_file(record.file, needs)
        try:
            parts = reader.examples(rows[0] or {}) if len(rows) == 1 else _parts(rows, reader)
        except (ConfigError, DataError) as error:
            raise type(error)(f"{self.where(record.file, record.line)}: {error}") from None
        if self.hold_out_by is not None and len(parts) > 1:
            check_one_group(parts, self.hold_out_by)
        return parts

    def read_images(self, token: str = MARKER) -> None:
        """Read them from now on. Until then, they are refused. `token` is what the chat template writes for one."""
        from aligner_data.images.image import ImageReader

        self._images, self._readers = ImageReader(token, self.keeps_images), {}

    def refuse_images(self, reason: str | None) -> None:
        """Make each row with an image bad for this reason. With None, the first raises `ImagesFound` instead."""
        self._images, self._readers = reason, {}

    @property
    def image_reader(self) -> "ImageReader | None":
        """What reads the rows' images, if they are read."""
        return None if isinstance(self._images, str) else self._images

    @property
    def keeps_images(self) -> bool:
        """Whether `images_of` can give the images that are no files, so that the cache needs no copy of them."""
        return self.records is not None and self.transform is None

    def images_of(self, row: int, needs: Needs) -> dict[str, "Image"]:
        """The images of a row in memory, by their digests."""
        parts = self.examples(next(self.read_records(row, row + 1)), needs)
        sides = [side for part in parts if isinstance(part, Example) for side in part.sides]
        return {image.digest: image for side in sides for image in getattr(side, "images", ())}

    def folder_of_images(self, file: int) -> Path | None:
        """Where a file's relative paths start. A remote file has no such folder of its own."""
        if self._image_folder is not None or self.records is not None:
            return Path(self._image_folder or ".").absolute()
        return (path := self.files[file].local_path) and path.parent

    def details_hash(self, parts: hashes.Parts) -> int:
        """What `content_hash` leaves out of a row."""
        return hashes.details_hash(parts, self.ignore)

    def options(self) -> dict[str, Any]:
        """The source's own settings that decide its examples, as JSON for a cache key. The transform is not one."""
        return {
            "version": _VERSION,
            "schema": self.schema,
            "columns": dict(sorted(self.columns.items())),
            "string_prompts": self.string_prompts,
            "system": self._defaults.system,
            "tools": self._defaults.tools,
            "ignore": sorted(self.ignore),
            "rules_version": self.rules_version,
            "hold_out_by": self.hold_out_by,
            "images": self.image_reader is not None or self._images,
        }

    def detected(self, file: int, needs: Needs) -> dict[str, Any] | None:
        """All that detection takes from the head of a file, as JSON for a cache key. None if no row is usable."""
        if self.schema == PREPARED:
            return {"schema": PREPARED}
        reader = self._readers.get((file, needs.task)) or self._detect(file, needs)
        return reader.schema.summary() if reader else None

    def _rows(self, record: Record) -> list[Mapping[str, Any] | None]:
        """The record's values after the transform, with a column for each dotted name."""
        row = record.value
        if isinstance(row, BadRow):
            raise row
        check_row(row)
        if record.size > MAX_VALUES and self.rules_version > 1:
            check_json_in_strings(row)
        try:
            rows = [row] if self.transform is None else transformed(row, self.transform)
        except (ConfigError, DataError) as error:
            raise type(error)(f"{self.where(record.file, record.line)}: {error}") from error.__cause__
        return [row and with_paths(row, self._paths) for row in rows] if self._paths else rows

    def _reader_of_usable_file(self, file: int, needs: Needs) -> RowReader:
        if reader := self._detect(file, needs):
            return reader
        fix = _NOT_PURE if self.transform else "Its files must not change meanwhile."
        raise DataError(f"The source {self.name} gave other records when it was read again. {fix}")

    def _detect(self, file: int, needs: Needs) -> RowReader | None:
        """Reads from the file's start, so that every process finds the same schema whichever rows are its share."""
        kept: list[Record] = []
        act = self.rules_version > 1
        with closing(self.read_file(file)) as records:
            rows = self._usable_rows(records, kept)
            if (first := next(rows, None)) is None:
                return None
            schema = FileSchema(chain([first], rows), needs, self.schema, self.columns, self.ignore, act)
        if kept and next(self._usable_rows(iter(kept), []), None) is None:
            raise ConfigError(f"{first[0]}: the transform kept this row once, and then dropped it. {_NOT_PURE}")
        choice = self.string_prompts or (None if act else "auto")
        rules = Rules(
            act=act,
            needs=needs,
            ignore=self.ignore,
            model=self.model,
            string_prompts="plain" if choice == "auto" and not self.model.has_template else choice,
            cells_are_strings=self.cells_are_strings(file),
            images=self._images,
            image_folder=self.folder_of_images(file),
        )
        group_column = None if self.hold_out_by == "prompt" else self.hold_out_by
        reader = self._readers[file, needs.task] = self.row_reader(schema, rules, self._defaults, group_column)
        return reader

    def _usable_rows(self, records: Iterator[Record], kept: list[Record]) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Each usable record after its place. The first few rows that a transform keeps are added to `kept`."""
        for record in records:
            try:
                rows = self._rows(record)
            except (BadRow, Dropped):
                continue
            if self.transform and len(kept) < _ROWS_TO_TRANSFORM_AGAIN:
                kept.append(record)
            yield from ((self.where(record.file, record.line), row) for row in rows if row is not None)


def _parts(rows: list[Mapping[str, Any] | None], reader: RowReader) -> list[Example | Dropped]:
    """The parts of a row of which the transform made several records."""
    parts: list[Example | Dropped] = []
    for row in rows:
        try:
            parts += [Dropped("transform")] if row is None else reader.examples(row)
        except Dropped as reason:
            parts.append(reason.with_traceback(None))
    if all(isinstance(part, Dropped) for part in parts):
        raise Dropped(next(str(part) for part, row in zip(parts, rows, strict=True) if row is not None))
    return parts


def _checked_columns(columns: Any) -> dict[str, str]:
    if columns is not None and not isinstance(columns, Mapping):
        raise ConfigError(f"data.columns is {show(columns)}, but must be a mapping, as in data.columns.prompt=q.")
    checked = {name: str(key) for name, key in (columns or {}).items() if key is not None}
    for name, key in checked.items():
        if name not in COLUMN_NAMES:
            hint = (
                f"Did you mean {setting(f'data.columns.{key}', name)}?"
                if key in COLUMN_NAMES
                else suggest(name, COLUMN_NAMES)
            )
            raise ConfigError(f"data.columns.{name} is not a column that any schema has. {hint}")
    return checked


def _checked_defaults(system: Any, tools: Any, name: str) -> Defaults:
    if system is not None and not isinstance(system, str):
        raise ConfigError(f"The system prompt of the source {name} is {show(system)}, but must be a string.")
    try:
        check_row([system, tools])
        usual = None if is_empty(tools) else read_tools(usual_tools(as_list(tools, "the tools")))
    except BadRow as error:
        raise ConfigError(f"The system prompt or the tools of the source {name} cannot be read: {error}") from None
    return Defaults(system or None, usual)
