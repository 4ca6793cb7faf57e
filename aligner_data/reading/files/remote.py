"""Paths and files behind a URL."""

import fnmatch
import glob
import io
import posixpath
import sys
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, BinaryIO
from urllib.parse import unquote

from aligner_data.reading.files.data_file import CHUNK_BYTES, DataFile
from aligner_data.reading.files.pieces import digest_of
from aligner_data.reading.files.remote_errors import MissingObject, broken_download
from aligner_data.reading.files.remote_store import Store
from aligner_data.reading.files.urls import without_secrets

# What drivers call the things that change with a file's content, in lower case and from the best to the worst.
_TIMES = ("last-modified", "lastmodified", "last_modified", "updated", "mtime", "modify", "created")
_STAMPS = ("etag", "generation", "blob_id", "sha", "content-md5", "digest", "crc", *_TIMES)
_LARGEST_REQUEST_BYTES = 1 << 23


class RemotePath:
    """A URL with as much of `pathlib.Path` as listing needs, so that one set of rules finds local and remote files."""

    def __init__(self, store: Store, path: str, location: str) -> None:
        self.store, self.path, self.location = store, path, location
        self.parts = tuple((unquote(location) if store.is_web else location).split("/")) if location else ()
        self.name = self.parts[-1] if location else ""

    @classmethod
    def of(cls, url: str, options: Mapping[str, Any]) -> "RemotePath":
        """The path that a URL names."""
        store = Store(url, options)
        store.forget(None)  # fsspec hands out the same file system again, with what it listed for an earlier start
        return cls(store, store.own_path(), store.parts.location.rstrip("/"))

    def __str__(self) -> str:
        return without_secrets("".join(self.store.parts._replace(location=self.location)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self.place == other.place

    def __hash__(self) -> int:
        return hash(self.place)

    def __truediv__(self, name: str) -> "RemotePath":
        if "_children" not in vars(self) or "/" in name:
            return self._joined(name)
        if name in self._children:
            return self._children[name]
        missing = self._joined(name)
        missing.info = None
        return missing

    @cached_property
    def place(self) -> str:
        """A digest of the whole URL but its password. The query counts, as it may choose the content."""
        parts = self.store.parts
        return digest_of(str(self), parts.login.partition(":")[0], parts.query, parts.container.partition("?")[2])

    @cached_property
    def info(self) -> dict[str, Any] | None:
        """What the server says of this path, or None if nothing is there. A folder's listing fills it in."""
        return None if "*" in self.location else self.store.info(self.path, str(self))

    @property
    def parent(self) -> "RemotePath":
        """The folder that holds this path."""
        return RemotePath(self.store, self.path.rpartition("/")[0], self.location.rpartition("/")[0])

    def is_dir(self) -> bool:
        """Whether this is a folder, a prefix in a bucket or a web server's index page."""
        return self.info is not None and self.info["type"] == "directory"

    def is_file(self) -> bool:
        """Whether something other than a folder is here."""
        return self.info is not None and not self.is_dir()

    def iterdir(self) -> Iterator["RemotePath"]:
        """What the folder holds. It is listed at once, and only the first time."""
        return iter(self._children.values())

    def read_bytes(self) -> bytes:
        """Download the whole file."""
        return b"".join(RemoteFile(self).chunks())

    def expand(self) -> tuple["RemotePath", list["RemotePath"]]:
        """Match the path as a glob, by the rules of a local one.

        fsspec's own glob matches hidden files, and passes over a folder that it fails to list.
        """
        literal = next(count for count, part in enumerate(self.parts) if glob.escape(part) != part)
        root = self
        for _ in self.parts[literal:]:
            root = root.parent
        try:
            root.iterdir()
        except MissingObject:
            return root, []
        return root, list(dict.fromkeys(root._matches(self.parts[literal:])))

    def _matches(self, pattern: tuple[str, ...]) -> Iterator["RemotePath"]:
        first, rest = pattern[0], pattern[1:]
        if first == "**" and rest:
            yield from self._matches(rest)
        for child in self.iterdir():
            if not fnmatch.fnmatchcase(child.name, first) or (child.name.startswith(".") and not first.startswith(".")):
                continue
            if not rest:
                yield child
            if (below := pattern if first == "**" else rest) and child.is_dir():
                yield from child._matches(below)

    @cached_property
    def _children(self) -> dict[str, "RemotePath"]:
        children = {}
        for name, info in self.store.entries(self.path, str(self)).items():
            child = self._joined(name)
            if info is not None:
                child.info = info
            children[child.name] = child
        return children

    def _joined(self, name: str) -> "RemotePath":
        return RemotePath(self.store, posixpath.join(self.path, name), posixpath.join(self.location, name))


class RemoteFile(DataFile):
    """A file in a bucket or on a server."""

    def __init__(self, path: RemotePath) -> None:
        assert path.info is not None
        self._store, self._path = path.store, path.path
        self.name, self.base_name, self.place = str(path), path.name, path.place
        self.size, self.is_checked_alone = path.info.get("size"), not self._store.answers_from_listings()
        found = _stamp_values(path.info)
        self._stamp_key = next((key for key in _STAMPS if key in found), "")
        self.stamp = (self.size, found[self._stamp_key]) if self._stamp_key else None
        # A web server's ETag is often made from a time in whole seconds too.
        is_by_clock = self._store.is_web or self._stamp_key in _TIMES
        self._modified = next((_seconds(found[key]) for key in _TIMES if is_by_clock and key in found), 0.0)

    def chunks(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        if self.size is None or (self._store.is_web and start == 0 and stop in (None, self.size)):
            for chunk in self._store.stream(self._path, self.name):
                start += len(chunk)
                yield chunk
            if self.size not in (None, start):
                raise broken_download(self.name, f"{start} bytes came in place of {self.size}")
            return
        # Requests start small, because detecting a schema needs only the first rows.
        request_bytes, stop = 8 * CHUNK_BYTES, self.size if stop is None else stop
        while start < stop:
            block = self._read_range(start, min(stop, start + request_bytes))
            yield from (block[offset : offset + CHUNK_BYTES] for offset in range(0, len(block), CHUNK_BYTES))
            start, request_bytes = start + len(block), min(4 * request_bytes, _LARGEST_REQUEST_BYTES)

    def open(self, stop: int | None = None) -> BinaryIO:
        if self.can_read_ranges():
            return io.BufferedReader(_RangeStream(self, min(stop or sys.maxsize, self.size or 0)), CHUNK_BYTES)
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        try:
            copy.writelines(self.chunks())
            copy.seek(0)
        except BaseException:
            copy.close()
            raise
        return copy

    def can_read_ranges(self) -> bool:
        return self.size is not None and self._store.serves_ranges(self._path, self.name, self.size)

    def forget_listings(self) -> None:
        self._store.forget(self._path)

    def has_changed(self) -> bool:
        if self.is_checked_alone:
            self.forget_listings()
        info = self._store.info(self._path, self.name)
        if info is None or info.get("size") != self.size:
            return True
        current = _stamp_values(info).get(self._stamp_key)
        return self.stamp is not None and current is not None and current != self.stamp[1]

    def stamp_settles_at(self) -> float:
        return self._modified + (0.02 if self._modified % 1 else 1.1)

    def _read_range(self, start: int, stop: int) -> bytes:
        return self._store.read_range(self._path, self.name, start, stop)


class _RangeStream(io.RawIOBase):
    def __init__(self, file: RemoteFile, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("the file is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            buffer[:count] = self._file._read_range(self._position, self._position + count)
            self._position += count
        return count


def _stamp_values(info: Mapping[str, Any]) -> dict[str, Any]:
    found = {key.lower(): value for key, value in info.items() if key.lower() in _STAMPS and value}
    # A driver may give one time in two forms, in a folder's listing and in a file's own `info`.
    return {key: (key in _TIMES and _seconds(value)) or str(value) for key, value in found.items()}


def _seconds(time: Any) -> float:
    """A driver's time as seconds since 1970, or 0 if it has another form."""
    with suppress(ValueError, TypeError, OverflowError):
        time = parsedate_to_datetime(time) if isinstance(time, str) else time
        return time.timestamp() if isinstance(time, datetime) else float(time)
    return 0.0
