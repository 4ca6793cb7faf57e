"""A file's bytes in memory, with no descriptor left open.

Python's `mmap` keeps a descriptor for each map before 3.13, and a cache has thousands of files. pyarrow's map keeps
none, but importing it adds 30 ms to every start. So this calls the system's own function.
"""

import ctypes
import fcntl
import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

# A smaller file is copied, so that any number of small sources uses up none of the process's maps.
_SMALLEST_MAP = 2**14

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = ctypes.c_void_p(-1).value


class _Map:
    """Owns a read-only map. Every array over it refers to this object, so it is unmapped after the last of them."""

    def __init__(self, address: int, size: int) -> None:
        self._address, self._size, self._unmap = address, size, _libc.munmap
        self.__array_interface__ = {"version": 3, "data": (address, True), "shape": (size,), "typestr": "|u1"}

    def __del__(self) -> None:
        self._unmap(self._address, self._size)


def map_file(path: Path, *, hold: bool = False) -> np.ndarray:
    """The bytes of a file, as a read-only array. The file may be removed while the array is in use.

    With `hold`, cleaning leaves the file alone for as long as the array lives: Linux keeps a shared lock until the
    last map of its file is gone, and needs no descriptor for that.
    """
    with path.open("rb", buffering=0) as file:
        if hold:
            with suppress(OSError):  # Without locks, nothing is cleaned.
                fcntl.flock(file, fcntl.LOCK_SH)
            path.stat()  # It may have been removed while we waited.
        size = os.fstat(file.fileno()).st_size
        if size < (1 if hold else _SMALLEST_MAP):
            return np.frombuffer(file.readall(), np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return np.asarray(_Map(address, size))
