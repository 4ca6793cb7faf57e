"""A source's records in order, from its files or from memory."""

import codecs
import sys
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from aligner_data.errors import ConfigError, DataError, show, suggest
from aligner_data.reading.files.data_file import DataFile
from aligner_data.reading.files.formats import FORMAT_CHOICES, FORMATS, format_by_name, is_named_as_compressed
from aligner_data.reading.files.limits import approximate_size, wrong_encoding
from aligner_data.reading.files.paths import Listing
from aligner_data.reading.files.pieces import CutFile, Piece, cut_whole, digest_of
from aligner_data.reading.files.read_arrow import dataset_records
from aligner_data.reading.files.record import FileInput, Record, as_row
from aligner_data.reading.files.splits import choose_split, refuse_split

__all__ = ["Record", "RecordReader"]

# Raise it when the same bytes would give other records or other pieces. Every cache is then built again.
READER_VERSION = 4
_USUAL_COMPRESSION = 4


class RecordReader:
    """Files or a sequence of records. Making one lists the files, and reads no record.

    The arguments are a source's keys of the same names. `known_columns`, in lower case, tell a table's header from a
    title. `left_out` has each file beside the source's own that is not read, with the reason.
    """

    def __init__(
        self,
        *,
        name: str,
        known_columns: Collection[str],
        path: str | Sequence[str] | None = None,
        records: Sequence[Mapping[str, Any]] | None = None,
        split: str | None = None,
        format: str | None = None,
        encoding: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        rules_version: int = 2,
    ) -> None:
        if records is not None and (format or encoding or storage_options):
            raise ConfigError(
                f"The source {name} has `records`, but `format`, `encoding` and `storage_options` are for files. "
                "Remove them."
            )
        if format is not None and format not in FORMAT_CHOICES:
            raise ConfigError(
                f"The format {show(format)} of the source {name} is not known. {suggest(format, FORMAT_CHOICES)}"
            )
        self.name, self.split, self.format, self.rules_version = name, split, format, rules_version
        self._known_columns, self._codec = known_columns, _codec_name(encoding, name)
        self.records = None if records is None else _checked_records(records, split, name)
        listing = Listing(format, rules_version)
        paths = [path] if isinstance(path, str) else path or []
        try:
            self.files, self.left_out = listing.files(paths, split, storage_options or {}), listing.left_out
        except OSError as error:
            raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from None
        # JSON goes by many extensions, so any unknown one means JSON.
        self._formats = [format or format_by_name(file.base_name) or "json" for file in self.files]

    def read(self) -> Iterator[Record]:
        for file in range(len(self.files) or 1):
            yield from self.read_file(file)

    def read_file(self, file: int) -> Generator[Record, None, None]:
        if self.records is not None:
            yield from self.read_records(0, len(self.records))
            return
        with self._errors_named(file):
            yield from FORMATS[self._formats[file]].read(self._input(file))

    def read_records(self, start: int, stop: int) -> Generator[Record, None, None]:
        """A slice of the records in memory, with the numbers that they have in the whole sequence."""
        assert self.records is not None
        numbers = range(len(self.records))[start:stop]
        # Whoever has a Dataset has imported `datasets` already.
        if isinstance(self.records, getattr(sys.modules.get("datasets"), "Dataset", ())):
            yield from dataset_records(self.records, self.name, self.rules_version, numbers)
            return
        for index in numbers:
            row = as_row(self.records[index])
            yield Record(0, index + 1, row, approximate_size(row))

    def cut_key(self, file: int) -> str | None:
        """A name under which the result of `cut` can be remembered. It needs only the listing."""
        files = self._files_read_for(file)
        if any(each.stamp is None for each in files):
            return None
        return digest_of([(each.place, each.stamp) for each in files], self._reading_options(file))

    def cut(self, file: int, piece_bytes: int) -> CutFile:
        """Read a file once, without parsing it, for its digest and its pieces."""
        given, cut = self._input(file), FORMATS[self._formats[file]].cut
        for each in self._files_read_for(file):
            each.wait_for_stamp()
        with self._errors_named(file), self._unchanged(file):
            least_bytes = piece_bytes if given.file.can_read_ranges() else sys.maxsize // 2
            digest, pieces = cut(given, least_bytes) if cut else cut_whole(given.chunks())
        options = self._reading_options(file)
        growth = _USUAL_COMPRESSION if is_named_as_compressed(given.file.base_name) else 1
        named = (
            piece._replace(digest=digest_of(piece.digest, piece.start == 0, options), size=piece.size * growth)
            for piece in pieces
        )
        return CutFile(digest, tuple(named))

    def read_piece(self, file: int, piece: Piece) -> Generator[Record, None, None]:
        """The records of one piece, with the lines that they have in the whole file."""
        with self._errors_named(file), self._unchanged(file):
            yield from FORMATS[self._formats[file]].read(self._input(file, piece))

    def changed_files(self) -> list[int]:
        """The files that differ from what was listed, of those for which `check_unchanged` cannot tell by itself."""
        unsure = {number: file for number, file in enumerate(self.files) if not file.is_checked_alone}
        for file in unsure.values():
            file.forget_listings()
        return [number for number, file in unsure.items() if file.has_changed()]

    def cells_are_strings(self, file: int) -> bool:
        """Whether the file is a table, which has no types and no other way to leave a value out than an empty cell."""
        return bool(self.files) and FORMATS[self._formats[file]].is_table

    def where(self, file: int, line: int) -> str:
        """The place of a record, for a message."""
        if not self.files:
            return f"{self.name}, record {line}"
        kind = FORMATS[self._formats[file]]
        return f"{self.files[file]}:{line}" if kind.is_text or kind.is_table else f"{self.files[file]}, record {line}"

    def _input(self, file: int, piece: Piece | None = None) -> FileInput:
        data_file, *index_file = self._files_read_for(file)
        is_guessed = not (self.format or format_by_name(data_file.base_name))
        return FileInput(
            data_file, file, self._codec, self._known_columns, is_guessed, self.rules_version, piece, *index_file
        )

    def _files_read_for(self, file: int) -> tuple[DataFile, ...]:
        return self.files[file : file + 1 + (self._formats[file] == "megatron")]

    def _reading_options(self, file: int) -> list[Any]:
        """All but its bytes that decides a file's records."""
        given, name = self._input(file), self._formats[file]
        options: list[Any] = [READER_VERSION, self.rules_version, name, given.format_is_guessed]
        if FORMATS[name].is_text:
            options.append(self._codec)
        if FORMATS[name].is_table:
            options += [sorted(self._known_columns), ".tsv" in given.file.base_name.lower()]
        return options

    @contextmanager
    def _errors_named(self, file: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = (error.strerror or str(error)).strip().rstrip(".")
            raise DataError(f"{self.files[file]} cannot be read: {reason}. Is it whole and readable?") from None
        except UnicodeError:
            raise DataError(f"{self.files[file]}: {wrong_encoding(self._codec)}") from None

    @contextmanager
    def _unchanged(self, file: int) -> Iterator[None]:
        """A file that is being written looks damaged, so a change is named before any other error."""
        try:
            yield
        except (DataError, OSError):
            self.files[file].forget_listings()
            self.files[file].check_unchanged()
            raise
        for each in self._files_read_for(file):
            each.check_unchanged()


def _codec_name(encoding: Any, name: str) -> str:
    if encoding is None:
        return "utf-8"
    try:
        "a".encode(encoding)  # refuses codecs that are no text encodings, such as hex
    except (LookupError, TypeError, ValueError):
        raise ConfigError(
            f"The encoding {show(encoding)} of the source {name} is not one that Python knows. "
            "Use a name such as utf-8, utf-16, cp1252 or shift_jis."
        ) from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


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
