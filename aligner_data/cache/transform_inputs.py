"""The files that a transform reads while it runs, so that the cache notices when one changes.

They are known only afterwards, and a unit's name is needed before. So each name of a transform has a record of the
files that were read under it, with their digests. If one differs now, the differences lead on to another name, which
has a record of its own. Every process arrives at the same name, and putting a file back finds the old units again.
"""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from blake3 import blake3

from aligner_data.cache.array_file import write_array_file
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.remember import recall
from aligner_data.cache.transforms import is_installed, transform_digests
from aligner_data.reading.records.source import Source

_READS = ("open", "os.listdir", "os.scandir")
_WRITES = {"os.rename": 1, "os.remove": 0, "os.mkdir": 0}  # which argument is the path
_EVENTS = frozenset([*_READS, *_WRITES])
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
_SETTLED_AFTER_SECONDS = 2
# What is recorded of a file that the transform writes itself, such as a log. It never counts as changed.
_WRITTEN = ["written", None]

_running = threading.local()


class WatchedTransform:
    """A transform, or None, as the cache knows it. Make it before the transform runs.

    Attributes:
        state: The digest that a data state records.
        key: Covers the transform's code, its data, and the files that it is known to read, as they are now.
    """

    def __init__(self, transform: Callable[..., Any] | None, cache_dir: Path) -> None:
        self.state, self._code, self._memos, self._paths = transform_digests(transform)
        self._folder = cache_dir.absolute() / "transforms"
        self.key: str | None = None
        self._known: dict[str, list[Any]] = {}  # each path's digest, and the stamp that spares reading it again
        self._unrecorded: dict[str, list[Any]] = {}
        self._forgot_for: str | None = None
        self.follow_changes()

    def follow_changes(self) -> list[str]:
        """Move `key` on to the files as they are now. If that is another key, give the files that led to it."""
        before, key, changed = self.key, self._code, []
        known: dict[str, list[Any]] = {}
        while key is not None:
            records = self._records(key)
            written = {path for path, then in records if then == _WRITTEN}
            now = {path: _WRITTEN if path in written else _look_at(path, then) for path, then in dict(records).items()}
            known |= now
            differences = {
                path: now[path][0] for path, then in records if path not in written and then[0] != now[path][0]
            }
            if not differences:
                # A module or a memo may hold what was read under an earlier key, and will not read it again.
                self._known, self._unrecorded = known, {path: known[path] for path in known if path not in now}
                break
            key, changed = digest(key, sorted(differences.items())), sorted(differences)
        self.key = key
        return changed if key != before else []

    @contextmanager
    def watching(self, source: Source) -> Iterator[None]:
        """Note what the source's transform reads within the block."""
        if (transform := source.transform) is None:
            yield
            return
        _add_hook()
        if self._forgot_for != self.key:
            self._forgot_for = self.key
            for memo in self._memos:
                memo.cache_clear()  # or a file that it has read already would go unseen
        for path in filter(os.path.isfile, self._paths):  # Compiled code and other programs open files unheard.
            if Path(path).stat().st_size:  # An empty one is a signal, and no input.
                self._note(path, is_write=False)

        def watched(row: dict[str, Any]) -> Any:
            _running.transform = self
            try:
                return transform(row)
            finally:
                _running.transform = None

        source.transform = watched
        try:
            yield
        finally:
            source.transform = transform

    def record(self) -> None:
        """Store what was noted. It must come before anything that the transform made is stored."""
        if files := self._unrecorded:
            write_array_file(self._folder / str(self.key) / f"{digest(sorted(files.items()))}.arrays", {}, files)
            self._unrecorded = {}

    def _records(self, key: str) -> list[tuple[str, list[Any]]]:
        records: list[tuple[str, list[Any]]] = []
        for path in sorted((self._folder / key).glob("*.arrays")):
            stored = recall(path)
            records += stored.metadata.items() if stored else [(path.name, ["damaged", None])]
        return records

    def _note(self, path: str, *, is_write: bool) -> None:
        if str(Path(path).absolute()).startswith(_SYSTEM_FOLDERS):
            return
        if not is_write and path not in self._known:
            self._known[path] = self._unrecorded[path] = _look_at(path)
        for each in (path, str(Path(path).parent)) if is_write else ():
            if self._known.setdefault(each, _WRITTEN) != _WRITTEN:  # It was read first.
                self._known[each] = self._unrecorded[each] = _WRITTEN


def _look_at(name: str, then: list[Any] | None = None) -> list[Any]:
    """The digest of a file's bytes or of a folder's names, and its stamp if that can be trusted."""
    path, total = Path(name), blake3()
    try:
        status = path.stat()
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        if then and then[1] == stamp:
            return then
        if path.is_dir():
            total.update(digest(sorted(each.name for each in path.iterdir() if each.name != "__pycache__")).encode())
        elif path.is_file():
            total.update_mmap(path)
    except OSError:
        return ["missing", None]
    return [total.hexdigest(16), stamp if time.time() - status.st_ctime > _SETTLED_AFTER_SECONDS else None]


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (transform := getattr(_running, "transform", None)) is None:
        return
    if not isinstance(place := arguments[_WRITES.get(event, 0)] or ".", str | bytes | os.PathLike):
        return  # a descriptor
    path = os.path.normpath(os.fsdecode(place))
    is_write = event in _WRITES or (event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
    if sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
        # Of all that an import touches, only a user's own module counts.
        if is_write or not path.endswith((".py", ".pyc")) or is_installed(path):
            return
        with suppress(ValueError):
            path = source_from_cache(path)
    elif event != "open" and not is_write and Path(path).absolute() in (Path(each).absolute() for each in sys.path):
        return  # A library looks for its plug-ins.
    _running.transform = None  # We open files too.
    try:
        transform._note(path, is_write=is_write)
    finally:
        _running.transform = transform
