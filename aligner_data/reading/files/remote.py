"""Paths and files behind a URL."""

import fnmatch
import glob
import io
import posixpath
import sys
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from fsspec.spec import AbstractBufferedFile

from aligner_data.reading.files.data_file import CHUNK_BYTES, DataFile, stream_of
from aligner_data.reading.files.pieces import digest_of
from aligner_data.reading.files.remote_errors import MissingObject, broken_download
from aligner_data.reading.files.remote_store import Store
from aligner_data.reading.files.urls import public_url

# What drivers call the things that change with a file's content, in lower case and from the best to the worst.
_TIMES = ("last-modified", "lastmodified", "last_modified", "updated", "mtime", "modify", "created")
_STAMPS = ("etag", "generation", "blob_id", "sha", "content-md5", "digest", "crc", *_TIMES)
_LARGEST_REQUEST_BYTES = 1 << 23


class RemotePath:
    """A URL with as much of `pathlib.Path` as listing needs, so that one set of rules finds local and remote files.

    universal-pathlib 0.3 prints a URL's secrets, and its glob matches hidden files.
    """

    def __init__(self, store: Store, path: str, location: str) -> None:
        self.store, self.path, self.location = store, path, location
        self.parts = tuple((unquote(location) if store.is_web else location).split("/")) if location else ()
        self.name = self.parts[-1] if location else ""

    @classmethod
    def of(cls, url: str, options: Mapping[str, Any]) -> "RemotePath":
        store = Store(url, options)
        return cls(store, store.own_path.rstrip("/"), store.parts.location.rstrip("/"))

    def __str__(self) -> str:
        return public_url("".join(self.store.parts._replace(location=self.location)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self.place == other.place

    def __hash__(self) -> int:
        return hash(self.place)

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.store, posixpath.join(self.path, name), posixpath.join(self.location, name))

    @property
    def request(self) -> str:
        """What the driver is asked for."""
        return self.path + self.store.parts.query

    @cached_property
    def place(self) -> str:
        """A digest of the whole URL but its password. The query counts, as it may choose the content."""
        parts = self.store.parts
        return digest_of(str(self), parts.login.partition(":")[0], parts.query, parts.container.partition("?")[2])

    @cached_property
    def info(self) -> dict[str, Any] | None:
        """What the server says of this path, or None if nothing is there. A folder's listing fills it in."""
        return None if "*" in self.location else self.current_info()

    def current_info(self) -> dict[str, Any] | None:
        try:
            with self.store.driver(self) as system:
                info = system.info(self.request)
        except MissingObject:
            return None
        # A web server has no folders, only pages of links whose URL ends with a slash.
        is_index = self.store.is_web and info.get("mimetype") == "text/html" and urlsplit(info["url"]).path[-1:] in "/"
        return {**info, "type": "directory"} if is_index else info

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.store, self.path.rpartition("/")[0], self.location.rpartition("/")[0])

    def is_dir(self) -> bool:
        """Whether this is a folder, a prefix in a bucket or a web server's index page."""
        return self.info is not None and self.info["type"] == "directory"

    def is_file(self) -> bool:
        return self.info is not None and not self.is_dir()

    def iterdir(self) -> Iterator["RemotePath"]:
        return iter(self.children.values())

    def read_bytes(self) -> bytes:
        return b"".join(self.as_file().chunks())

    def as_file(self) -> "RemoteFile":
        return RemoteFile(self)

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
    def children(self) -> dict[str, "RemotePath"]:
        """What the folder holds, by name."""
        is_web, children = self.store.is_web, {}
        with self.store.driver(self) as system:
            listed = system.ls(f"{self.path}/" if is_web else self.path, detail=True)
        for info in listed:
            if is_web:  # a page of links may point anywhere
                name = posixpath.normpath(info["name"].removeprefix(self.path).lstrip("/"))
                is_inside = name not in (".", "..") and not set(name) & set("/?#:")
            else:  # a bucket may list the folder itself
                name = posixpath.basename(info["name"].rstrip("/"))
                is_inside = info["name"].strip("/") != self.path.strip("/")
            if is_inside:
                child = self / name
                children[child.name] = child
                if not is_web or info["type"] == "directory":  # a link tells no size
                    child.info = info
        return children


class RemoteFile(DataFile):
    """A file in a bucket or on a server."""

    def __init__(self, path: RemotePath) -> None:
        assert path.info is not None
        self._store, self._path = path.store, path
        self.name, self.base_name, self.place = str(path), path.name, path.place
        self.size, self.is_checked_alone = path.info.get("size"), not self._store.answers_from_listings
        found = _stamp_values(path.info)
        self._stamp_key = next((key for key in _STAMPS if key in found), "")
        self.stamp = (self.size, found[self._stamp_key]) if self._stamp_key else None
        # A web server's ETag is often made from a time in whole seconds too.
        is_by_clock = self._store.is_web or self._stamp_key in _TIMES
        modified = next((_seconds(found[key]) for key in _TIMES if is_by_clock and key in found), 0.0)
        self.settles_at = modified + (0.02 if modified % 1 else 1.1)

    def chunks(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        if self.size is None or (self._store.is_web and start == 0 and stop in (None, self.size)):
            yield from self._stream()
            return
        # Requests start small, because detecting a schema needs only the first rows.
        request_bytes, stop = 8 * CHUNK_BYTES, self.size if stop is None else stop
        while start < stop:
            block = self.read_range(start, min(stop, start + request_bytes))
            yield from (block[offset : offset + CHUNK_BYTES] for offset in range(0, len(block), CHUNK_BYTES))
            start, request_bytes = start + len(block), min(4 * request_bytes, _LARGEST_REQUEST_BYTES)

    def open(self, stop: int | None = None) -> BinaryIO:
        if self.can_read_ranges():
            size = min(stop or sys.maxsize, self.size or 0)
            return io.BufferedReader(_Ranges(self, self.name, size=size, cache_type="none"), CHUNK_BYTES)
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        copy.writelines(self.chunks())
        copy.seek(0)
        return copy

    def can_read_ranges(self) -> bool:
        if self._store.serves_ranges is None and (self.size or 0) > 2:
            with (
                self._store.driver(self) as system,
                system.open(self._path.request, size=self.size, cache_type="none") as file,
            ):
                try:
                    file.seek(1)
                    self._store.serves_ranges = len(file.read(1)) == 1
                except ValueError:
                    self._store.serves_ranges = False
        return self.size is not None and bool(self._store.serves_ranges)

    def forget_listings(self) -> None:
        with self._store.driver(self) as system:
            system.invalidate_cache(self._path.path)

    def has_changed(self) -> bool:
        if self.is_checked_alone:
            self.forget_listings()
        info = self._path.current_info()
        if info is None or info.get("size") != self.size:
            return True
        current = _stamp_values(info).get(self._stamp_key)
        return self.stamp is not None and current is not None and current != self.stamp[1]

    def read_range(self, start: int, stop: int) -> bytes:
        """Exactly the bytes from `start` up to `stop`."""
        with self._store.driver(self, is_download=True) as system:
            # A driver that is not asynchronous opens a file for this, which by default reads megabytes ahead.
            options = {} if system.async_impl else {"cache_type": "none"}
            data = system.cat_file(self._path.request, start=start, end=stop, **options)
        if len(data) != stop - start:
            raise broken_download(self.name, f"{len(data)} bytes came in place of {stop - start}")
        return data

    def _stream(self) -> Iterator[bytes]:
        """The whole file from one request."""
        with self._store.driver(self, is_download=True) as system:
            # A size spares the driver from asking for one, and a stream makes no use of it.
            file = system.open(self._path.request, **({"block_size": 0, "size": 1} if self._store.is_web else {}))

        def read() -> bytes:
            with self._store.driver(self, is_download=True):
                return file.read(CHUNK_BYTES)

        with closing(file), stream_of(iter(read, b"")) as buffered:
            yield from iter(lambda: buffered.read(CHUNK_BYTES), b"")
        if self.size not in (None, file.loc):
            raise broken_download(self.name, f"{file.loc} bytes came in place of {self.size}")


class _Ranges(AbstractBufferedFile):
    """A file that can seek. In place of a file system it has a `RemoteFile`."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.fs.read_range(start, min(end, self.size))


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
