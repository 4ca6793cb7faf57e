"""What the cache holds, and removing what was used longest ago.

An entry is a source's index, or the plan of a preparation that has not ended. A process holds each entry that it uses
(see `read_array_file`), and a unit is removed only if no entry that stays names it.
"""

import errno
import fcntl
import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from aligner_data.cache.array_file import read_array_file, write_array_file
from aligner_data.cache.atomic import remove_abandoned, staging_dir
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.index import key_table
from aligner_data.cache.lock import Lock, locking
from aligner_data.errors import DataError

# Nothing else is ever removed. `transforms` stays, since a unit without its record would miss a change.
_OWN_FILES = {
    "units": r"[0-9a-f]{32}(-\d+)?\.unit",
    "sources": r"[0-9a-f]{32}\.(index|plan)",
    "remembered": r"[0-9a-f]{32}\.arrays",
    "tokenizers": r"[0-9a-f]{32}",
}
_PATIENCE_SECONDS = 600
_SECONDS_A_DAY = 86_400
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Entry(NamedTuple):
    """One source under one set of settings. Entries may share units, which then count in the size of each."""

    path: Path
    source: str
    tokenizer: str
    last_used: float
    files: Mapping[Path, int]  # its own and its units', with their sizes
    is_finished: bool  # False for the plan of a preparation that is going on or was stopped

    def is_in_use(self) -> bool:
        """Whether a process holds it."""
        with _taken(self.path) as is_ours:
            return not is_ours


@contextmanager
def planning(cache_dir: Path, keys: Sequence[str], labels: Mapping[str, str]) -> Iterator[None]:
    """Keep the units of these keys from being removed while they are made. A stopped preparation leaves its plan."""
    path = cache_dir / "sources" / f"{digest(keys)}.plan"

    def hold() -> object:
        write_array_file(path, {"keys": key_table(keys)}, labels)
        return read_array_file(path, hold=True)

    held = hold()
    if _gate(cache_dir).exists():  # A cleaning that is going on may not have seen the plan.
        with locking(_gate(cache_dir), _PATIENCE_SECONDS):
            held = hold()
    yield
    del held
    _remove_unless_held(path)  # as by a slower rank


def entries(cache_dir: Path) -> list[Entry]:
    """The cache's entries, from the one that was used last."""
    units: dict[str, dict[Path, int]] = {}
    for path, status in _own_files(cache_dir, "units").items():
        units.setdefault(path.stem.partition("-")[0], {})[path] = status.st_size
    found = []
    for suffix in (".plan", ".index"):  # in this order, since an index is written before its plan is removed
        for path, status in _own_files(cache_dir, "sources").items():
            if path.suffix != suffix or not ((stored := read_array_file(path)) or path.exists()):
                continue
            files, metadata = {path: status.st_size}, stored.metadata if stored else {}
            for key in {each.tobytes().hex() for each in stored.arrays["keys"]} if stored else ():
                files |= units.get(key, {})
            source, tokenizer = (metadata.get(name, "unknown") for name in ("source", "tokenizer"))
            found.append(Entry(path, source, tokenizer, status.st_mtime, files, is_finished=suffix == ".index"))
    return sorted(found, key=lambda entry: -entry.last_used)


def size_in_bytes(cache_dir: Path) -> int:
    """The size of all files that can be removed."""
    return sum(status.st_size for folder in _OWN_FILES for status in _own_files(cache_dir, folder).values())


def clean(cache_dir: Path, *, keep_days: float = math.inf, keep_gb: float = math.inf) -> None:
    """Remove what was last used over `keep_days` ago, and then the oldest until `keep_gb` are left."""
    if not (cache_dir / "sources").is_dir():
        return
    oldest, room = time.time() - keep_days * _SECONDS_A_DAY, keep_gb * 1e9
    with locking(_gate(cache_dir), _PATIENCE_SECONDS) as lock:
        if lock is Lock.BUSY:
            raise DataError(f"The cache in {cache_dir} is being cleaned already. Nothing was removed.")
        if lock is Lock.UNSUPPORTED:
            raise DataError(f"The cache in {cache_dir} has no file locks to show running jobs. Nothing was removed.")
        files = _own_files(cache_dir, "units") | _own_files(cache_dir, "remembered")
        files |= _own_files(cache_dir, "tokenizers")
        counted: set[Path] = set()
        for entry in sorted(entries(cache_dir), key=Entry.is_in_use, reverse=True):
            room -= sum(size for path, size in entry.files.items() if path not in counted)
            counted.update(entry.files)
            if room < 0 or entry.last_used < oldest:
                _remove_unless_held(entry.path)
        # Read again, since a preparation may have ended meanwhile. The files of no entry get the room that is left.
        needed = {path: size for entry in entries(cache_dir) for path, size in entry.files.items()}
        room = keep_gb * 1e9 - sum(needed.values())
        for path in sorted(files.keys() - needed, key=lambda path: -files[path].st_mtime):
            if path in counted or files[path].st_mtime < oldest or files[path].st_size > room:
                path.unlink(missing_ok=True)
            else:
                room -= files[path].st_size
        for folder in _OWN_FILES:
            remove_abandoned(cache_dir / folder)


def _gate(cache_dir: Path) -> Path:
    return staging_dir(cache_dir / "sources") / "cleaning.lock"


def _own_files(cache_dir: Path, folder: str) -> dict[Path, os.stat_result]:
    files = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(cache_dir / folder) as listed:
        for each in listed:
            if re.fullmatch(_OWN_FILES[folder], each.name) and each.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    files[Path(each.path)] = each.stat()
    return files


def _remove_unless_held(path: Path) -> None:
    with _taken(path) as is_ours:
        if is_ours:
            path.unlink(missing_ok=True)


@contextmanager
def _taken(path: Path) -> Iterator[bool]:
    """Keep any process from holding the entry during the block. It gives False if one holds it already."""
    with ExitStack() as stack:
        is_ours = True
        try:
            # NFS gives an exclusive lock only on a file that is open for writing.
            file = stack.enter_context(path.open("r+b" if os.access(path, os.W_OK) else "rb"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_ours = error.errno in _NO_LOCKS
        yield is_ours
