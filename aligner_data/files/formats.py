"""Tells a file's format from its name, and hands it to that format's reader."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from aligner_data.errors import DataError
from aligner_data.files.read_csv import read_csv
from aligner_data.files.read_json import read_json
from aligner_data.files.read_megatron import read_megatron

TEXT_FORMATS = ("json", "csv")
_FORMATS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".bin": "megatron",
    ".idx": "megatron index",
}
# The last three cannot be read. They count as data so that they are refused, not passed over.
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip")


def is_named_as_data(path: Path) -> bool:
    """Whether the extension is that of a data file."""
    return path.suffix.lower() in _FORMATS or path.suffix.lower() in _COMPRESSED


def format_of(path: Path) -> str:
    """The file's format. JSON goes by many extensions, so any unknown one means JSON."""
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED:
        return "csv" if _FORMATS.get(Path(path.stem).suffix.lower()) == "csv" else "json"
    return _FORMATS.get(suffix, "json")


def read_file(path: Path, known_columns: Collection[str]) -> Iterator[tuple[int, Any]]:
    """Each record with its line, or with its number in a format that has no lines."""
    file_format = format_of(path)
    try:
        if file_format == "megatron":
            yield from read_megatron(path)
        elif file_format == "megatron index" or path.stat().st_size == 0:
            return
        elif file_format == "json":
            yield from read_json(path)
        elif file_format == "csv":
            yield from read_csv(path, known_columns)
        else:
            from aligner_data.files.read_arrow import read_arrow, read_parquet

            yield from read_parquet(path) if file_format == "parquet" else read_arrow(path)
    except OSError as error:
        reason = (error.strerror or str(error)).strip().rstrip(".")
        raise DataError(f"{path} cannot be read: {reason}. Check that the file is whole and readable.") from None
