"""One file of a source, wherever it lies."""

import io
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from aligner_data.errors import DataError

CHUNK_BYTES = 1 << 17


class DataFile(ABC):
    """A file as it was when its source was listed. It can be pickled, and holds nothing open."""

    name: str  # the whole path or URL, with no secret in it
    base_name: str  # the last part of `name`, which tells the format
    place: str  # differs between any two files, as `name` need not
    size: int | None  # None if a server does not tell
    stamp: tuple[Any, ...] | None  # changes with the content; None if a server gives nothing that does
    settles_at: float  # the time after which any edit changes the stamp; until then, a coarse clock may hide one
    local_path: Path | None = None
    is_checked_alone = True  # if not, `has_changed` answers from a listing that the folder's files share

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def chunks(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        """Stream a range of the file. Only the last chunk is shorter than `CHUNK_BYTES`."""

    @abstractmethod
    def open(self, stop: int | None = None) -> BinaryIO:
        """Open the file for a reader that seeks, and reads nothing from `stop` on. The caller closes it."""

    @abstractmethod
    def has_changed(self) -> bool:
        """Ask the file system or the server whether the file differs from what was listed."""

    def forget_listings(self) -> None:  # noqa: B027 (a local file has none)
        """Make the next `has_changed` ask anew, also if the file is not checked alone."""

    def can_read_ranges(self) -> bool:
        """Whether `chunks` can start in the middle of the file."""
        return True

    def wait_for_stamp(self) -> None:
        """Wait, for two seconds at most, until the stamp can be trusted to name the bytes that are read next."""
        time.sleep(min(2.0, max(0.0, self.settles_at - time.time())))

    def check_unchanged(self) -> None:
        """Make sure that what was read belongs to the file that was listed."""
        if self.has_changed():
            raise self.changed_error()

    def changed_error(self) -> DataError:
        return DataError(f"{self} changed while it was read. Run again once it is finished.")


class LocalFile(DataFile):
    """A file on a disk of this machine, or on one that it has mounted."""

    local_path: Path
    stamp: tuple[int, ...]

    def __init__(self, path: Path) -> None:
        self.local_path = path
        self.name = self.place = str(path)
        self.base_name = path.name
        self.stamp = self._current_stamp()
        self.size, changed_ns = self.stamp[0], self.stamp[2]
        self.settles_at = changed_ns / 1e9 + (0.02 if changed_ns % 10**9 else 2.0)

    def chunks(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        with self.open() as stream:
            stream.seek(start)
            while chunk := stream.read(CHUNK_BYTES if stop is None else min(CHUNK_BYTES, stop - start)):
                start += len(chunk)
                yield chunk

    def open(self, stop: int | None = None) -> BinaryIO:
        return self.local_path.open("rb")

    def has_changed(self) -> bool:
        try:
            return self._current_stamp() != self.stamp
        except OSError:
            return True

    def _current_stamp(self) -> tuple[int, ...]:
        status = self.local_path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def stream_of(chunks: Iterable[bytes]) -> BinaryIO:
    """Make a file object for a library that wants one."""
    return io.BufferedReader(_ChunkStream(iter(chunks)), CHUNK_BYTES)


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count
