"""Holding rows out of training by their content. Which rows are held out is a stored format."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aligner_data.cache.arrays import Arrays, open_arrays, write_arrays
from aligner_data.cache.fingerprints import digest, digest_of_hashes
from aligner_data.cache.rows import CachedRows, Rows
from aligner_data.cache.shards import LAYOUT_VERSION
from aligner_data.order.permutation import hashes_at, stream_key


class Split(NamedTuple):
    """Ascending indices of a source's kept rows, on either side."""

    trained: np.ndarray | range
    held: np.ndarray | range
    trained_digest: str
    cutoff: str | None  # in hexadecimal: a row whose ticket is below it is held out


def split_rows(rows: Rows, *, amount: int | float | None, seed: int, cutoff: str | None, cache_dir: Path) -> Split:
    """Hold out the rows with the lowest tickets: `amount` of them, or those below a saved run's `cutoff`.

    A ticket is a hash of the seed and the content, so duplicates stay together. A run keeps its cutoff, so an
    unchanged row keeps its side when the file is edited. But if the file grew so much that this would hold out more
    than twice `amount`, the cutoff comes down again, which never brings a trained row into validation.
    """
    if amount is None:
        return Split(range(len(rows)), range(0), rows.kept_digest, None)

    def split_at(given: str | None) -> Split:
        def compute() -> Arrays:
            hashes = rows.hashes()
            tickets = hashes_at(stream_key("hold-out", seed), hashes)
            limit = int(given, 16) if given else _cutoff(tickets, amount)
            held = tickets < limit
            facts = {"cutoff": f"{limit:x}", "trained": digest_of_hashes([hashes[~held]])}
            return Arrays({"trained": np.flatnonzero(~held), "held": np.flatnonzero(held)}, facts)

        arrays, facts = _remembered(cache_dir, [rows.kept_digest, seed, given or amount], compute)
        return Split(arrays["trained"], arrays["held"], facts["trained"], facts["cutoff"])

    fresh = split_at(None)
    kept = fresh if cutoff in (None, fresh.cutoff) else split_at(cutoff)
    return kept if len(kept.held) <= 2 * len(fresh.held) and len(kept.trained) else fresh


def held_and_never_trained(
    sources: Mapping[str, Rows], splits: Mapping[str, Split], drawn: list[str], cache_dir: Path
) -> Mapping[str, np.ndarray | range]:
    """Each source's held-out rows whose content no drawn source trains on. Sources have cutoffs of their own."""
    if len(splits) == 1 or not isinstance(sources[drawn[0]], CachedRows):
        return {name: split.held for name, split in splits.items()}

    def compute() -> Arrays:
        held = {name: sources[name].hashes()[split.held] for name, split in splits.items()}
        all_held = np.concatenate(list(held.values()))
        trained = (sources[name].hashes()[splits[name].trained] for name in drawn)
        shared = np.concatenate([hashes[np.isin(hashes, all_held)] for hashes in trained])
        return Arrays({name: np.asarray(splits[name].held)[~np.isin(held[name], shared)] for name in splits}, {})

    key = [[name, sources[name].kept_digest, split.trained_digest, name in drawn] for name, split in splits.items()]
    return _remembered(cache_dir, key, compute).arrays


def _cutoff(tickets: np.ndarray, amount: int | float) -> int:
    count = max(1, round(amount * len(tickets))) if isinstance(amount, float) else min(amount, len(tickets))
    if isinstance(amount, float):
        # A fraction takes at least one row, but never the last distinct one.
        count = min(count, int(np.count_nonzero(tickets < tickets.max())))
    return int(np.partition(tickets, count - 1)[count - 1]) + 1 if count else 0


def _remembered(cache_dir: Path, key: object, compute: Callable[[], Arrays]) -> Arrays:
    """Kept in the cache, so that a warm start does not read every row's hash."""
    path = cache_dir / f"{digest(LAYOUT_VERSION, key)}.split"
    if (stored := open_arrays(path)) is None:
        stored = compute()
        with suppress(OSError):  # it only saves time
            cache_dir.mkdir(parents=True, exist_ok=True)
            write_arrays(path, {name: [array] for name, array in stored.arrays.items()}, stored.facts)
    return stored
