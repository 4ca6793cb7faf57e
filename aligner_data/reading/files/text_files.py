"""Opens a text file, compressed or not, and cuts one that is plain UTF-8."""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import TextIO

from aligner_data.errors import DataError
from aligner_data.reading.files.data_file import CHUNK_BYTES, stream_of
from aligner_data.reading.files.limits import wrong_encoding
from aligner_data.reading.files.pieces import CutFile, cut_lines, cut_whole
from aligner_data.reading.files.record import FileInput

# A zstd file may start with a skippable frame, as those of pzstd do.
_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd"}
_OTHER_FORMATS = {
    rb"PAR1\x15": "is Parquet. Give it a name that ends in .parquet, or set the source's `format` to parquet",
    rb"ARROW1\0": "is Arrow. Give it a name that ends in .arrow, or set the source's `format` to arrow",
    rb"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or set the source's `format` to xlsx",
    rb"\xd0\xcf\x11\xe0": "is an old or encrypted Office file. Save it as .xlsx or CSV, with no password",
    rb"\xfd7zXZ": "is compressed with xz. Unpack it, or use gzip or zstd",
    rb"BZh[1-9]1AY": "is compressed with bzip2. Unpack it, or use gzip or zstd",
    rb"\x04\x22\x4d\x18": "is compressed with lz4. Unpack it, or use gzip or zstd",
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)


def text_chunks(given: FileInput) -> Iterator[bytes]:
    """Stream a text file's bytes, decompressed."""
    chunks = given.chunks()
    if given.piece and given.piece.start:
        return chunks
    head = next(chunks, b"")
    whole = chain([head], chunks)
    if compression := _compression(head):
        import pyarrow

        stream = pyarrow.input_stream(stream_of(whole), compression=compression)
        return iter(partial(stream.read, CHUNK_BYTES), b"")
    _check_head(head, given)
    return whole


def decoded(chunks: Iterable[bytes], encoding: str) -> TextIO:
    """Decode a stream. Under UTF-8 a wrong byte is kept, so that it spoils only its own row."""
    encoding, errors = ("utf-8-sig", "surrogateescape") if encoding == "utf-8" else (encoding, "strict")
    return io.TextIOWrapper(stream_of(chunks), encoding, errors)


def cut_text(given: FileInput, piece_bytes: int, boundary: re.Pattern[bytes], opening: re.Pattern[bytes]) -> CutFile:
    """Cut a text file, unless it is compressed or in another encoding than UTF-8."""
    chunks = given.chunks()
    head = next(chunks, b"")
    whole = chain([head], chunks)
    if given.encoding != "utf-8" or _compression(head) or not opening.match(head):
        return cut_whole(whole)
    return cut_lines(boundary, whole, piece_bytes)


def _compression(head: bytes) -> str | None:
    return next((name for signature, name in _COMPRESSIONS.items() if re.match(signature, head)), None)


def _check_head(head: bytes, given: FileInput) -> None:
    file = given.file
    for signature, problem in _OTHER_FORMATS.items():
        if re.match(signature, head):
            raise DataError(f"{file} {problem}.")
    if file.local_path is None and _WEB_PAGE.match(head) and ".htm" not in file.base_name.lower():
        raise DataError(f"{file} is a web page, perhaps one that asks for a login. Give the URL of the raw file.")
    # Both would decode without an error, and give wrong text.
    if "\0" in head[:4].decode(given.encoding, "ignore") or (given.encoding != "utf-8" and head.startswith(BOM_UTF8)):
        raise DataError(f"{file}:1: {wrong_encoding(given.encoding)}")
