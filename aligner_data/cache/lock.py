"""The one lock. The system frees it when its process dies, so a killed job blocks nobody, on any host."""

import enum
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from aligner_data.cache.atomic import staging_dir

# How long to wait for a process that holds a claim and is alive, but may be stopped.
PATIENCE_SECONDS = 60.0


class Lock(enum.Enum):
    """How an attempt to take a lock ended."""

    HELD = enum.auto()
    BUSY = enum.auto()  # another holder kept it for longer than we would wait
    UNSUPPORTED = enum.auto()  # the file system has no locks


@contextmanager
def locking(path: Path, patience: float = 0.0) -> Iterator[Lock]:
    """Hold a lock for the block, which runs in any case. A forked child does not inherit it.

    Raises `OSError` if the lock's file cannot be made. That the file exists means nothing.
    """
    import filelock  # A warm start takes no lock, and does not wait for this import.

    # A soft lock would outlive a job that is killed on another host.
    lock, outcome = filelock.FileLock(path, fallback_to_soft=False), Lock.HELD
    try:
        lock.acquire(timeout=patience)
    except filelock.Timeout:
        outcome = Lock.BUSY
    except OSError as error:
        if error.filename:  # which `flock` does not give
            raise
        outcome = Lock.UNSUPPORTED
    try:
        yield outcome
    finally:
        if outcome is not Lock.BUSY:
            with suppress(OSError):
                path.unlink()
        lock.release()


@contextmanager
def claiming(path: Path, patience: float = 0.0) -> Iterator[bool]:
    """Claim the work of making a cache file, and say whether nobody else has it. The result is the same without."""
    with ExitStack() as stack:
        outcome = Lock.UNSUPPORTED
        with suppress(OSError):  # The cache is read-only, which a write will report if one is needed.
            outcome = stack.enter_context(locking(staging_dir(path.parent) / f"{path.name}.lock", patience))
        yield outcome is not Lock.BUSY
