"""The connection to the fsspec file system behind a URL.

Local files do not go through fsspec. Importing it takes 80 ms, a third of a warm start, and its local times are floats,
which lose the nanoseconds that show a quick edit.
"""

import asyncio
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import fsspec

from aligner_data.errors import AlignerDataError
from aligner_data.reading.files.remote_errors import debug_logs_muted, explained, missing_driver
from aligner_data.reading.files.urls import public_url, split_url

# No file system is ever let go. A forked child that collected its parent's would close connections that both share.
_KEPT_ALIVE: dict[int, Any] = {}
_SILENCE_SECONDS = 300
_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
_RETRY_SECONDS = (0.25, 0.5, 1, 2)
_LONGEST_WAIT_SECONDS = 60


class Store:
    """The file system behind one URL of a source. Each process makes its own connection, on first use."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.parts = split_url(url)
        self.is_web = self.parts.scheme in ("http://", "https://")
        self.serves_ranges: bool | None = None if self.is_web else True  # None until a file has tried
        self._options, shown = _plain(options), public_url(url)
        self._has_secrets = bool(options) or shown != url
        self._protocols = [link.partition("://")[0] for link in shown.split("::")]
        self._systems: dict[int, Any] = {}  # by process
        for protocol in self._protocols:
            try:
                fsspec.get_filesystem_class(protocol)
            except (ImportError, ValueError) as error:
                raise missing_driver(protocol, shown, error) from None
        with self.driver(shown) as system:
            system.invalidate_cache()  # fsspec hands out the same one again, with what it listed for an earlier start
        # Such a driver lists a whole folder to learn of one file, so that asking anew for each would be quadratic.
        self.answers_from_listings = self.parts.scheme == "hf://" or type(system).info is fsspec.AbstractFileSystem.info

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_systems": {}}

    @contextmanager
    def driver(self, shown: object, *, is_download: bool = False) -> Iterator[Any]:
        """The file system, for calls whose errors name the URL `shown`."""
        try:
            with debug_logs_muted() if self._has_secrets else nullcontext():
                if os.getpid() not in self._systems:
                    self._connect()
                yield self._systems[os.getpid()]
        except (AlignerDataError, MemoryError):
            raise
        except Exception as error:
            raise explained(error, str(shown), is_download) from None

    def _connect(self) -> None:
        options = _plain(self._options)
        for protocol in {"http", "https"}.intersection(self._protocols):
            import aiohttp

            # By default aiohttp ends any request after five minutes, however well a large download is going.
            timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=_SILENCE_SECONDS)
            own = options if self.is_web else options.setdefault(protocol, {})
            own["client_kwargs"] = {"timeout": timeout, "middlewares": (_retry,), **own.get("client_kwargs", {})}
        system, self.own_path = fsspec.url_to_fs("".join(self.parts._replace(query="")), **options)
        self._systems[os.getpid()] = _KEPT_ALIVE[id(system)] = system


async def _retry(request: Any, send: Any) -> Any:
    """Ask a busy web server again, as the drivers for buckets and the hub do by themselves.

    aiohttp-retry 2.9 does not wait as long as the server asks.
    """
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
