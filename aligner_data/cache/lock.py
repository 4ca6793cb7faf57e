"""The one lock. The system frees it when its process dies, so a killed job blocks nobody, on any host."""

import enum
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from aligner_data.cache.atomic import staging_dir

# How long to wait for a process that holds a claim and is alive, but may be stopped.
PATIENCE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 0.1

_open_locks: set[int] = set()


class Lock(enum.Enum):
    """How an attempt to take a lock ended."""

    HELD = enum.auto()
    BUSY = enum.auto()  # another holder kept it for longer than we would wait
    UNSUPPORTED = enum.auto()  # the file system has no locks


@contextmanager
def locking(path: Path, patience: float = 0.0) -> Iterator[Lock]:
    """Hold a lock for the length of the block. A forked child, such as a loader's worker, does not inherit it.

    Args:
        path: The lock's file, which is made with its folder, and removed afterwards. That it exists means nothing.
        patience: How many seconds to wait for another holder.

    Yields:
        Whether the lock is held. The block runs in any case.

    Raises:
        OSError: The file cannot be made.
    """
    deadline = time.monotonic() + patience
    while True:
        with _opened(path) as descriptor:
            outcome = _acquire(descriptor, deadline)
            if outcome is Lock.HELD and not _is_at(descriptor, path):
                continue  # The last holder removed this file, so others no longer look at it.
            try:
                yield outcome
            finally:
                if outcome is not Lock.BUSY:
                    with suppress(OSError):
                        path.unlink()
            return


@contextmanager
def claiming(path: Path, patience: float = 0.0) -> Iterator[bool]:
    """Claim the work of making a cache file. A claim only saves work: the result is the same without it.

    Args:
        path: The file to make.
        patience: How many seconds to wait for another process that has claimed it.

    Yields:
        False if another process is still making the file.
    """
    with ExitStack() as stack:
        outcome = Lock.UNSUPPORTED
        with suppress(OSError):  # The cache is read-only, which a write will report if one is needed.
            outcome = stack.enter_context(locking(staging_dir(path.parent) / f"{path.name}.lock", patience))
        yield outcome is not Lock.BUSY


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _open_locks.add(descriptor)
    try:
        yield descriptor
    finally:
        _open_locks.discard(descriptor)
        os.close(descriptor)


def _acquire(descriptor: int, deadline: float) -> Lock:
    pause = 0.002
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return Lock.BUSY
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        except OSError:
            return Lock.UNSUPPORTED
        else:
            return Lock.HELD


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _let_go_in_child() -> None:
    """A lock lasts while any copy of its descriptor is open, so a child that outlived its parent would keep it."""
    for descriptor in _open_locks:
        placeholder = os.open(os.devnull, os.O_RDONLY)  # The number stays valid for whoever closes it.
        os.dup2(placeholder, descriptor, inheritable=False)
        os.close(placeholder)
    _open_locks.clear()


os.register_at_fork(after_in_child=_let_go_in_child)
