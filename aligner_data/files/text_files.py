"""Opens a text file, compressed or not."""

import io
from pathlib import Path
from typing import Any, TextIO

from aligner_data.errors import DataError
from aligner_data.files.limits import NOT_UTF8

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_OTHER_FORMATS = {
    b"PAR1": "is Parquet. Give it a name that ends in .parquet",
    b"ARROW1": "is Arrow. Give it a name that ends in .arrow",
    b"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xfd7zXZ": "is compressed with xz. Unpack it, or use gzip or zstd",
    b"BZh91AY": "is compressed with bzip2. Unpack it, or use gzip or zstd",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}


def open_text(path: Path) -> TextIO:
    """The file as UTF-8 with `\\n` line ends. A byte that is not UTF-8 is kept, so that its row can be named."""
    with path.open("rb") as file:
        start = file.read(32)
    for signature, problem in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise DataError(f"{path} {problem}.")
    compression = next((name for signature, name in _COMPRESSIONS.items() if start.startswith(signature)), None)
    stream: Any
    if compression:
        import pyarrow

        stream = io.BufferedReader(pyarrow.input_stream(str(path), compression=compression))
    elif b"\0" in start:
        # UTF-16 and binary files would otherwise be read as one bad row for each line.
        raise DataError(f"{path}:1: {NOT_UTF8}")
    else:
        stream = path.open("rb")
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
