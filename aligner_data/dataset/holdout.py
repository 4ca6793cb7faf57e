"""Holding rows out of training by their content. Which rows are held out is a stored format."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from aligner_data.cache.fingerprints import digest_of_hashes
from aligner_data.cache.remember import Arrays
from aligner_data.dataset.opened import Indices, OpenedSource, Remember
from aligner_data.order.permutation import hashes_at, stream_key


class HoldOut(NamedTuple):
    """A source's kept rows, on either side."""

    trained: Indices
    held: Indices
    trained_digest: str
    cutoff: str | None  # in hexadecimal: a row whose split hash is below it is held out


def hash_kind(hold_out_by: str) -> str:
    """Which of a row's hashes decides its side."""
    return {"row": "content", "prompt": "prompt"}.get(hold_out_by, "group")


def hold_out_rows(
    source: OpenedSource, *, amount: int | float | None, by: str, seed: int, cutoff: str | None, remember: Remember
) -> HoldOut:
    """Hold out the rows with the lowest split hashes: `amount` of them, or those below a saved run's `cutoff`.

    A split hash is a hash of the seed and the content, so duplicates stay together. A run keeps its cutoff, so an
    unchanged row keeps its side when the file is edited. But if the file grew so much that this would hold out more
    than twice `amount`, the cutoff comes down again, which never brings a trained row into validation.

    By prompt or by a column, the cutoff is the fraction itself, so that a value has the same side in every source.
    """
    if amount is None:
        return HoldOut(range(source.kept_rows), range(0), source.kept_digest, None)

    def split_at(given: str | None) -> HoldOut:
        def compute() -> Arrays:
            split_hashes = hashes_at(stream_key("hold-out", seed), source.row_hashes(hash_kind(by)))
            limit = int(given, 16) if given else _cutoff(split_hashes, amount)
            held = split_hashes < limit
            del split_hashes
            metadata = {"cutoff": f"{limit:x}", "trained": digest_of_hashes([source.row_hashes("content")[~held]])}
            return Arrays({"trained": np.flatnonzero(~held), "held": np.flatnonzero(held)}, metadata)

        arrays, metadata = remember(["hold-out", source.key, by, seed, given or amount], compute)
        return HoldOut(arrays["trained"], arrays["held"], metadata["trained"], metadata["cutoff"])

    if by != "row":
        return split_at(f"{int(Fraction(str(amount)) * 2**64):x}")
    fresh = split_at(None)
    kept = fresh if cutoff in (None, fresh.cutoff) else split_at(cutoff)
    return kept if len(kept.held) <= 2 * len(fresh.held) and len(kept.trained) else fresh


def _cutoff(split_hashes: np.ndarray, amount: int | float) -> int:
    rows = len(split_hashes)
    count = max(1, round(amount * rows)) if isinstance(amount, float) else min(amount, rows)
    if isinstance(amount, float):
        # A fraction takes at least one row, but never the last distinct one.
        count = min(count, int(np.count_nonzero(split_hashes < split_hashes.max())))
    return int(np.partition(split_hashes, count - 1)[count - 1]) + 1 if count else 0
