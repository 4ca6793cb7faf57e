"""A file of named flat arrays that appears whole or not at all, and is read through a memory map.

The arrays come first, so that they can be streamed. A JSON index, its length and a mark end the file,
so a file that was cut short is never taken for a whole one.
"""

import json
import mmap
import os
import struct
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

_MARK = b"ALIGNED1"
_TAIL = struct.Struct("<QQI8s")  # the index's offset and length, a checksum, and the mark
_CHECKED_BYTES = 2**16  # with the index; checking all would make a start as slow as the file is large
_ALIGNMENT = 64


class Arrays(NamedTuple):
    """The read-only arrays of one file, and the facts stored with them."""

    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk."""
    partial = (scratch or path.parent) / f"{uuid.uuid4().hex}.partial"
    try:
        with partial.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_arrays(
    path: Path, arrays: Mapping[str, Iterable[np.ndarray]], facts: Mapping[str, Any], scratch: Path | None = None
) -> None:
    """Write each array from its pieces, of which there is at least one."""
    with replacing(path, scratch) as file:
        index = {}
        for name, pieces in arrays.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset, count = file.tell(), 0
            for piece in pieces:
                file.write(np.ascontiguousarray(piece).data)
                count += len(piece)
            index[name] = (piece.dtype.str, count, offset)
        text = json.dumps({"name": path.name, "arrays": index, "facts": facts}).encode()
        file.flush()
        checksum = zlib.crc32(os.pread(file.fileno(), _CHECKED_BYTES, 0) + text)
        file.write(text + _TAIL.pack(file.tell(), len(text), checksum, _MARK))


def open_arrays(path: Path) -> Arrays | None:
    """None if the file is missing or damaged, which means that it is to be built again."""
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        offset, length, checksum, mark = _TAIL.unpack(data[-_TAIL.size :])
        if mark != _MARK or offset + length + _TAIL.size != len(data):
            return None
        text = data[offset : offset + length]
        if zlib.crc32(data[: min(offset, _CHECKED_BYTES)] + text) != checksum:
            return None
        index = json.loads(text)
        arrays = {name: np.frombuffer(data, *place) for name, place in index["arrays"].items()}
    except (FileNotFoundError, ValueError, struct.error):
        return None
    return Arrays(arrays, index["facts"]) if index["name"] == path.name else None
