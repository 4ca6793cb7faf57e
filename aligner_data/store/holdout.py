"""Holding rows out of training by their content. Which rows are held out is a stored format."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aligner_data.order.permutation import hashes_at, stream_key
from aligner_data.store.arrays import Arrays, open_arrays, write_arrays
from aligner_data.store.fingerprints import digest, digest_of_hashes
from aligner_data.store.rows import Rows


class Split(NamedTuple):
    """Ascending indices of a source's kept rows, on either side."""

    trained: np.ndarray | range
    held: np.ndarray | range
    trained_digest: str
    cutoff: str | None  # in hexadecimal: a row whose ticket is below it is held out


def split_rows(rows: Rows, *, amount: int | float | None, seed: int, cutoff: str | None, cache_dir: Path) -> Split:
    """Hold out the rows with the lowest tickets: `amount` of them, or those below a saved run's `cutoff`.

    A ticket is a hash of the seed and the content, so duplicates stay together. A run keeps its first cutoff,
    so no row changes sides when the file is edited.
    """
    if amount is None:
        return Split(range(len(rows)), range(0), rows.kept_digest, None)
    path = cache_dir / f"{digest(rows.kept_digest, seed, cutoff or amount)}.split"
    if (stored := open_arrays(path)) is None:
        hashes = rows.hashes()
        tickets = hashes_at(stream_key("hold-out", seed), hashes)
        limit = int(cutoff, 16) if cutoff else _cutoff(tickets, amount)
        held = tickets < limit
        facts = {"cutoff": f"{limit:x}", "trained": digest_of_hashes([hashes[~held]])}
        stored = Arrays({"trained": np.flatnonzero(~held), "held": np.flatnonzero(held)}, facts)
        with suppress(OSError):  # it only saves time
            cache_dir.mkdir(parents=True, exist_ok=True)
            write_arrays(path, {name: [array] for name, array in stored.arrays.items()}, facts)
    return Split(stored.arrays["trained"], stored.arrays["held"], stored.facts["trained"], stored.facts["cutoff"])


def _cutoff(tickets: np.ndarray, amount: int | float) -> int:
    count = max(1, round(amount * len(tickets))) if isinstance(amount, float) else min(amount, len(tickets))
    cutoff = int(np.partition(tickets, count - 1)[count - 1]) + 1
    # A fraction takes at least one row, but never the last distinct one.
    return min(cutoff, int(tickets.max())) if isinstance(amount, float) else cutoff
