"""A file of named arrays that appears whole or not at all, and is read through a memory map.

A JSON table of contents, its place, a checksum and a mark end the file, so one that was cut short is never taken for
a whole one. That checksum covers the table and the first bytes, and is checked at every opening. The table holds
another for all the arrays, which is checked on request, since it takes as long as the file is large.

Arrow's and numpy's own files have no checksum. For one unit, which opens in 0.1 ms here, Arrow's took twice as long,
and numpy's nine times as long and six descriptors.
"""

import fcntl
import json
import os
import struct
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow

from aligner_data.cache.atomic import publishing

_MARK = b"ALIGNED2"
_TAIL = struct.Struct("<QQI8s")  # the table's offset and length, the checksum, and the mark
_CHECKED_BYTES = 2**16
_ALIGNMENT = 64
# A smaller file is copied, so that any number of small sources uses up none of the process's maps.
_SMALLEST_MAP = 2**14


class Arrays(NamedTuple):
    """Numeric arrays by name, and the JSON values that are stored with them."""

    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]


class ArrayFile(NamedTuple):
    """The read-only contents of a file. Two files of one name with the same `checksum` hold the same."""

    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]
    checksum: int


def write_array_file(path: Path, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, Any]) -> None:
    """Publish a file, unless a whole one is there already. So its name must decide its contents."""
    # Every opening checks all of a small file, so the many that a blend has need not each wait for the disk.
    sync = sum(array.nbytes + _ALIGNMENT for array in arrays.values()) > _CHECKED_BYTES
    with publishing(path, lambda taken: read_array_file(taken, verify=True) is not None, sync=sync) as file:
        places, head, size, checksum = {}, b"", 0, 0
        for name, array in arrays.items():
            padding = bytes(-size % _ALIGNMENT)
            places[name] = (array.shape, array.dtype.str, size + len(padding))
            for chunk in (padding, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data):
                size += file.write(chunk)
                checksum = zlib.crc32(chunk, checksum)
                head += chunk[: _CHECKED_BYTES - len(head)]
        table = json.dumps({"name": path.name, "arrays": places, "checksum": checksum, "metadata": metadata}).encode()
        file.write(table + _TAIL.pack(size, len(table), zlib.crc32(table, zlib.crc32(head)), _MARK))


def mark_as_used(path: Path) -> None:
    """Set the time by which cleaning goes, if the cache can be written."""
    with suppress(OSError):
        os.utime(path)


def read_array_file(path: Path, *, verify: bool = False, hold: bool = False) -> ArrayFile | None:
    """A file's contents, or None if it is missing or damaged. Only with `verify` does the time grow with its size.

    With `hold`, cleaning leaves the file alone for as long as one of the arrays lives: Linux keeps a shared lock until
    the last map of its file is gone.
    """
    try:
        data = _mapped(path, hold=hold)
    except FileNotFoundError:
        return None
    if len(data) < _TAIL.size:
        return None
    size, length, checksum, mark = _TAIL.unpack(data[-_TAIL.size :].data)
    if mark != _MARK or size + length + _TAIL.size != len(data):
        return None
    text = data[size : size + length].tobytes()
    if zlib.crc32(text, zlib.crc32(data[: min(size, _CHECKED_BYTES)].data)) != checksum:
        return None
    table = json.loads(text)
    if table["name"] != path.name or (verify and zlib.crc32(data[:size].data) != table["checksum"]):
        return None
    arrays = {name: np.ndarray(shape, kind, data, start) for name, (shape, kind, start) in table["arrays"].items()}
    return ArrayFile(arrays, table["metadata"], checksum)


def _mapped(path: Path, *, hold: bool) -> np.ndarray:
    # Python's own `mmap` keeps a descriptor for each map before 3.13, and a cache has thousands of files.
    with pyarrow.memory_map(os.fsencode(path)) as file:
        if hold:
            with suppress(OSError):  # Without locks, nothing is cleaned.
                fcntl.flock(file.fileno(), fcntl.LOCK_SH)
            path.stat()  # It may have been removed while we waited.
        return np.frombuffer(file.read_buffer() if hold or file.size() >= _SMALLEST_MAP else file.read(), np.uint8)
