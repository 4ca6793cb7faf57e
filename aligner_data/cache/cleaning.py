"""What the cache holds, and removing what was used longest ago.

An entry is a source's index, or the plan of a preparation that has not ended. A process holds each entry that it uses
(see `mapping.py`), and a unit is removed only if no entry that stays names it.
"""

import fcntl
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aligner_data.cache.array_file import read_array_file, write_array_file
from aligner_data.cache.atomic import remove_abandoned, staging_dir
from aligner_data.cache.index import Index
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

Files = dict[Path, os.stat_result]


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One source under one set of settings. Entries may share units, which then count in the size of each."""

    path: Path
    source: str
    tokenizer: str
    last_used: float
    files: Mapping[Path, int]  # its own and its units', with their sizes

    @property
    def is_finished(self) -> bool:
        """False for the plan of a preparation that is going on or was stopped."""
        return self.path.suffix == ".index"

    def is_in_use(self) -> bool:
        """Whether a process holds it, or may."""
        with _taken(self.path) as is_ours:
            return not is_ours


@contextmanager
def planning(path: Path, keys: Sequence[str], labels: Mapping[str, str]) -> Iterator[None]:
    """Keep the units of these keys from being removed while they are made. A stopped preparation leaves its plan."""
    table = np.frombuffer(bytes.fromhex("".join(keys)), np.uint8).reshape(len(keys), -1)
    write_array_file(path, {"keys": table}, labels)
    held = read_array_file(path, hold=True)
    if (gate := _gate(path.parents[1])).exists():  # A cleaning that is going on may not have seen the plan.
        with locking(gate, _PATIENCE_SECONDS):
            write_array_file(path, {"keys": table}, labels)
            held = read_array_file(path, hold=True)
    yield
    path.unlink(missing_ok=True)
    del held


def entries(cache_dir: Path) -> list[Entry]:
    """The cache's entries, from the one that was used last."""
    return _entries(cache_dir, _own_files(cache_dir, "units"))


def size_in_bytes(cache_dir: Path) -> int:
    """The size of all files that can be removed."""
    return sum(status.st_size for folder in _OWN_FILES for status in _own_files(cache_dir, folder).values())


def clean(cache_dir: Path, *, keep_days: float | None, keep_bytes: float | None) -> None:
    """Remove what was last used over `keep_days` ago, and then the oldest until `keep_bytes` are left."""
    if not (cache_dir / "sources").is_dir():
        return
    oldest = -np.inf if keep_days is None else time.time() - keep_days * _SECONDS_A_DAY
    room = np.inf if keep_bytes is None else keep_bytes
    with locking(_gate(cache_dir), _PATIENCE_SECONDS) as lock:
        if lock is not Lock.HELD:
            why = (
                "is being cleaned already" if lock is Lock.BUSY else "has no file locks, which would show running jobs"
            )
            raise DataError(f"The cache in {cache_dir} {why}. Nothing was removed.")
        units = _own_files(cache_dir, "units")
        found = _entries(cache_dir, units)
        counted: set[Path] = set()
        for entry in sorted(found, key=Entry.is_in_use, reverse=True):
            room -= sum(size for path, size in entry.files.items() if path not in counted)
            counted.update(entry.files)
            if room < 0 or entry.last_used < oldest:
                with _taken(entry.path) as is_ours:
                    if is_ours:
                        entry.path.unlink()
        # Read again, since a preparation may have ended meanwhile.
        needed = {path: size for entry in _entries(cache_dir, units) for path, size in entry.files.items()}
        room = np.inf if keep_bytes is None else keep_bytes - sum(needed.values())
        others = units | _own_files(cache_dir, "remembered") | _own_files(cache_dir, "tokenizers")
        for path in sorted(others.keys() - needed, key=lambda path: -others[path].st_mtime):
            if path in counted or others[path].st_mtime < oldest or others[path].st_size > room:
                path.unlink(missing_ok=True)
            else:
                room -= others[path].st_size
        for folder in _OWN_FILES:
            remove_abandoned(cache_dir / folder)


def _gate(cache_dir: Path) -> Path:
    return staging_dir(cache_dir / "sources") / "cleaning.lock"


def _own_files(cache_dir: Path, folder: str) -> Files:
    files: Files = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(cache_dir / folder) as listed:
        for each in listed:
            if re.fullmatch(_OWN_FILES[folder], each.name) and each.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    files[Path(each.path)] = each.stat()
    return files


def _entries(cache_dir: Path, units: Files) -> list[Entry]:
    by_key: dict[str, list[Path]] = {}
    for path in units:
        by_key.setdefault(path.stem.partition("-")[0], []).append(path)
    found = []
    for suffix in (".plan", ".index"):  # in this order, since an index is written before its plan is removed
        for path, status in _own_files(cache_dir, "sources").items():
            if path.suffix != suffix or not ((stored := read_array_file(path)) or path.exists()):
                continue
            if stored and suffix == ".index":
                index = Index(path, stored)
                own = [index.path_of(unit) for unit in range(len(index))]
            else:
                own = [
                    unit
                    for key in (stored.arrays["keys"] if stored else ())
                    for unit in by_key.get(key.tobytes().hex(), ())
                ]
            labels = {
                name: (stored.metadata if stored else {}).get(name, "unknown") for name in ("source", "tokenizer")
            }
            files = {path: status.st_size} | {unit: units[unit].st_size for unit in own if unit in units}
            found.append(Entry(path=path, last_used=status.st_mtime, files=files, **labels))
    return sorted(found, key=lambda entry: -entry.last_used)


@contextmanager
def _taken(path: Path) -> Iterator[bool]:
    """Keep any process from holding the entry during the block, and say whether that worked."""
    descriptor, is_ours = None, False
    with suppress(OSError):
        # NFS gives an exclusive lock only on a file that is open for writing.
        descriptor = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_ours = True
    try:
        yield is_ours
    finally:
        if descriptor is not None:
            os.close(descriptor)
