"""Results that are slow to derive, such as a hold-out, kept in the cache so that a warm start need not repeat them."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from aligner_data.cache.array_file import Arrays, mark_as_used, read_array_file, write_array_file
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.lock import PATIENCE_SECONDS, claiming

__all__ = ["Arrays", "recall", "remembered", "remembered_at", "remembered_path"]


def remembered(cache_dir: Path, key: object, compute: Callable[[], Arrays], *, verify: bool = False) -> Arrays:
    """What `compute` returns, from the cache if it is there. A cache that cannot be written only costs time.

    `key` is a JSON value that covers all that the result depends on, the version of `compute` included.
    """
    return remembered_at(remembered_path(cache_dir, key), compute, verify=verify) or compute()


def remembered_at(
    path: Path, compute: Callable[[], Arrays], *, verify: bool = False, patience: float = PATIENCE_SECONDS
) -> Arrays | None:
    """As `remembered`, but with no `patience` it gives None if another process is computing the same."""
    if stored := recall(path, verify=verify):
        return stored
    with claiming(path, patience) as ours:
        if (stored := recall(path, verify=verify)) or not (ours or patience):
            return stored
        computed = compute()
        with suppress(OSError):
            write_array_file(path, *computed)
    # A map is shared with the node's other ranks, and the computed arrays are not.
    return recall(path, verify=verify) or computed


def remembered_path(cache_dir: Path, key: object) -> Path:
    """The file in which `remembered` keeps the result for `key`."""
    return cache_dir / "remembered" / f"{digest(key)}.arrays"


def recall(path: Path, *, verify: bool = False) -> Arrays | None:
    """The result that lies at `path`, or None if it is missing, damaged or unreadable."""
    with suppress(OSError):
        if stored := read_array_file(path, verify=verify):
            mark_as_used(path)
            return Arrays(stored.arrays, stored.metadata)
    return None
