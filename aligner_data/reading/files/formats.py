"""The table of file formats. A new format is one file with its reader, and one line here."""

from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from aligner_data.reading.files.pieces import CutFile
from aligner_data.reading.files.read_arrow import read_arrow
from aligner_data.reading.files.read_csv import read_csv
from aligner_data.reading.files.read_json import cut_json, read_json
from aligner_data.reading.files.read_line_pairs import read_line_pairs
from aligner_data.reading.files.read_megatron import cut_megatron, read_megatron
from aligner_data.reading.files.read_parquet import cut_parquet, read_parquet
from aligner_data.reading.files.read_text import cut_text_lines, read_document, read_lines
from aligner_data.reading.files.read_xlsx import read_xlsx
from aligner_data.reading.files.record import FileInput, Record


class Format(NamedTuple):
    """How one kind of file is found and read."""

    read: Callable[[FileInput], Iterator[Record]]
    suffixes: tuple[str, ...]  # of the files that a folder gives when the source's `format` names this one
    cut: Callable[[FileInput, int], CutFile] | None = None  # without it, a file is one piece
    is_text: bool = False  # it has lines and an encoding, and may be compressed
    is_table: bool = False  # its cells are strings
    by_name: bool = False  # a file with one of `suffixes` has this format unless the source says otherwise
    # A folder gives these files unasked. Never set it in a new format: an old source would gain files.
    in_folders: bool = False


_JSON = (".json", ".jsonl", ".ndjson")
FORMATS = {
    "json": Format(read_json, _JSON, cut_json, is_text=True, by_name=True, in_folders=True),
    "csv": Format(read_csv, (".csv", ".tsv"), is_text=True, is_table=True, by_name=True, in_folders=True),
    "parquet": Format(read_parquet, (".parquet", ".pq"), cut_parquet, by_name=True, in_folders=True),
    "arrow": Format(read_arrow, (".arrow", ".feather"), by_name=True, in_folders=True),
    "xlsx": Format(read_xlsx, (".xlsx",), is_table=True, by_name=True),
    "lines": Format(read_lines, (".txt",), cut_text_lines, is_text=True),
    "document": Format(read_document, (".txt", ".md"), is_text=True),
    "line_pairs": Format(read_line_pairs, _JSON, is_text=True),
    "megatron": Format(read_megatron, (".bin",), cut_megatron, by_name=True, in_folders=True),
    "megatron index": Format(lambda given: iter(()), (".idx",), by_name=True, in_folders=True),
}
# A Megatron pair is found by its names alone.
FORMAT_CHOICES = tuple(name for name in FORMATS if not name.startswith("megatron"))

_BY_SUFFIX = {suffix: name for name, each in FORMATS.items() if each.by_name for suffix in each.suffixes}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip")
_ARCHIVES = (".bz2", ".xz", ".zip", ".lz4", ".lzma", ".br", ".snappy", ".tar", ".tgz", ".7z", ".rar")
_OTHER_TABLES = (".xls", ".xlsm", ".xlsb", ".ods", ".avro", ".orc", ".tfrecord")


def cannot_be_opened(name: str, chosen: str | None) -> bool:
    """Whether the name is that of data which no format reads, and which may belong to a source of the `chosen` one."""
    path = PurePosixPath(name.lower())
    if path.suffix not in _ARCHIVES and _suffix(name)[0] != ".tar":
        return path.suffix in _OTHER_TABLES and not chosen
    inner = PurePosixPath(path.stem).suffix
    return inner in ("", ".tar") or is_named_as_data(path.stem, chosen) or (not chosen and inner[1:].isdigit())


def is_named_as_data(name: str, chosen: str | None) -> bool:
    """Whether a folder gives this file to a source whose `format` is `chosen`."""
    suffix, is_compressed = _suffix(name)
    if chosen:
        return suffix in FORMATS[chosen].suffixes or (is_compressed and not suffix)
    return is_compressed or (suffix in _BY_SUFFIX and FORMATS[_BY_SUFFIX[suffix]].in_folders)


def is_named_as_compressed(name: str) -> bool:
    return _suffix(name)[1]


def format_by_name(name: str) -> str | None:
    """The format that a file's extension stands for, or None if it stands for none."""
    suffix, is_compressed = _suffix(name)
    found = _BY_SUFFIX.get(suffix)
    return found if found and (FORMATS[found].is_text or not is_compressed) else None


def formats_that_take(name: str) -> list[str]:
    """The values of `format` under which a folder would give this file."""
    return [each for each in FORMAT_CHOICES if _suffix(name)[0] in FORMATS[each].suffixes]


def _suffix(name: str) -> tuple[str, bool]:
    """The extension before that of any compression, and whether there is one of compression."""
    path = PurePosixPath(name.lower())
    return (PurePosixPath(path.stem).suffix, True) if path.suffix in _COMPRESSED else (path.suffix, False)
