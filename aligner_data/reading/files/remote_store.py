"""The calls that we make to fsspec.

Local files do not go through it: importing it takes 80 ms, a third of a warm start, and its local times are floats,
which lose the nanoseconds that show a quick edit.
"""

import os
import posixpath
from collections.abc import Generator, Mapping
from contextlib import AbstractContextManager, closing
from typing import Any
from urllib.parse import urlsplit

from aligner_data.reading.files.data_file import CHUNK_BYTES, stream_of
from aligner_data.reading.files.remote_errors import MissingObject, broken_download, driver_call, missing_driver
from aligner_data.reading.files.urls import split_url, without_secrets

# No file system is ever let go. A forked child that collected its parent's would close connections that both share.
_KEPT_ALIVE: dict[int, Any] = {}
_SILENCE_SECONDS = 300
_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
_RETRY_SECONDS = (0.25, 0.5, 1, 2)
_LONGEST_WAIT_SECONDS = 60


class Store:
    """The file system behind one URL of a source. Each process makes its own connection, on first use.

    The methods take a `path` inside the file system, and `shown`, the URL that an error gives for it.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.parts = split_url(url)
        self.is_web = self.parts.scheme in ("http://", "https://")
        self._options = _plain(options)
        self._shown = without_secrets(url)
        self._has_secrets = bool(options) or self._shown != url
        self._opened: tuple[int, Any, str] | None = None
        self._serves_ranges: bool | None = None if self.is_web else True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def own_path(self) -> str:
        """The path inside the file system that the URL names."""
        return self._open()[1].rstrip("/")

    def forget(self, path: str | None) -> None:
        """Drop what the driver remembers of a path, or with None of all."""
        system = self._open()[0]
        with self._guard(self._shown):
            system.invalidate_cache(path)

    def answers_from_listings(self) -> bool:
        """Whether the driver lists a whole folder to learn of one file, so that asking anew for each is quadratic."""
        import fsspec

        return self.parts.scheme == "hf://" or type(self._open()[0]).info is fsspec.AbstractFileSystem.info

    def info(self, path: str, shown: str) -> dict[str, Any] | None:
        """What the server says of a file or folder, or None if there is none."""
        system = self._open()[0]
        try:
            with self._guard(shown):
                info = system.info(path + self.parts.query)
        except MissingObject:
            return None
        # A web server has no folders, only pages of links whose URL ends with a slash.
        is_index = self.is_web and info.get("mimetype") == "text/html" and urlsplit(info["url"]).path[-1:] in "/"
        return {**info, "type": "directory"} if is_index else info

    def entries(self, path: str, shown: str) -> dict[str, dict[str, Any] | None]:
        """The names in a folder, each with its `info` if the listing has it."""
        system = self._open()[0]
        with self._guard(shown):
            listed = system.ls(f"{path}/" if self.is_web else path, detail=True)
        found: dict[str, dict[str, Any] | None] = {}
        for info in listed:
            if not self.is_web:
                if info["name"].strip("/") != path.strip("/"):  # a bucket may list the folder itself
                    found[posixpath.basename(info["name"].rstrip("/"))] = info
                continue
            # A page of links may point anywhere, and tells no sizes.
            name = posixpath.normpath(info["name"].removeprefix(path).lstrip("/"))
            if name not in (".", "..") and not set(name) & set("/?#:"):
                found[name] = info if info["type"] == "directory" else None
        return found

    def serves_ranges(self, path: str, shown: str, size: int) -> bool:
        """Whether the server can send the middle of a file. Simple web servers cannot."""
        if self._serves_ranges is None and size > 2:
            system = self._open()[0]
            with self._guard(shown), system.open(path + self.parts.query, size=size, cache_type="none") as file:
                try:
                    file.seek(1)
                    self._serves_ranges = len(file.read(1)) == 1
                except ValueError:
                    self._serves_ranges = False
        return bool(self._serves_ranges)

    def read_range(self, path: str, shown: str, start: int, stop: int) -> bytes:
        """Exactly the bytes from `start` up to `stop`."""
        system = self._open()[0]
        with self._guard(shown, is_download=True):
            # A driver that is not asynchronous opens a file for this, which by default reads megabytes ahead.
            options = {} if system.async_impl else {"cache_type": "none"}
            data = system.cat_file(path + self.parts.query, start=start, end=stop, **options)
        if len(data) != stop - start:
            raise broken_download(shown, f"{len(data)} bytes came in place of {stop - start}")
        return data

    def stream(self, path: str, shown: str) -> Generator[bytes, None, None]:
        """A whole file from one request, in chunks of `CHUNK_BYTES`."""
        system = self._open()[0]
        with self._guard(shown, is_download=True):
            # A size spares the driver from asking for one, and a stream makes no use of it.
            options = {"block_size": 0, "size": 1} if self.is_web else {}
            file = system.open(path + self.parts.query, **options)
        with closing(file), stream_of(iter(lambda: file.read(CHUNK_BYTES), b"")) as buffered:
            while True:
                with self._guard(shown, is_download=True):
                    chunk = buffered.read(CHUNK_BYTES)
                if not chunk:
                    return
                yield chunk

    def _guard(self, shown: str, *, is_download: bool = False) -> AbstractContextManager[None]:
        return driver_call(shown, has_secrets=self._has_secrets, is_download=is_download)

    def _open(self) -> tuple[Any, str]:
        if self._opened is None or self._opened[0] != os.getpid():
            import fsspec

            for link in self._shown.split("::"):
                try:
                    fsspec.get_filesystem_class(protocol := link.partition("://")[0])
                except (ImportError, ValueError):
                    raise missing_driver(protocol, self._shown) from None
            with self._guard(self._shown):
                system, path = fsspec.url_to_fs("".join(self.parts._replace(query="")), **self._driver_options())
            _KEPT_ALIVE[id(system)] = system
            self._opened = (os.getpid(), system, path)
        return self._opened[1:]

    def _driver_options(self) -> dict[str, Any]:
        options = _plain(self._options)
        for protocol in {"http", "https"}.intersection(link.partition("://")[0] for link in self._shown.split("::")):
            import aiohttp

            # By default aiohttp ends any request after five minutes, however well a large download is going.
            timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=_SILENCE_SECONDS)
            own = options if self.is_web else options.setdefault(protocol, {})
            own["client_kwargs"] = {"timeout": timeout, "middlewares": (_retry,), **own.get("client_kwargs", {})}
        return options


async def _retry(request: Any, send: Any) -> Any:
    """Ask a busy web server again, as the drivers for buckets and the hub do by themselves."""
    import asyncio

    for seconds in _RETRY_SECONDS:
        response = await send(request)
        if response.status not in _PASSING_FAULTS:
            return response
        response.release()
        asked = response.headers.get("Retry-After", "")
        await asyncio.sleep(min(int(asked), _LONGEST_WAIT_SECONDS) if asked.isdecimal() else seconds)
    return await send(request)


def _plain(value: Any) -> Any:
    """A copy in which every mapping is a dict, as drivers expect."""
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value
