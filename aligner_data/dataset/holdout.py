"""Holding rows out of training by their content. Which rows are held out is a stored format."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from aligner_data.cache.remember import Arrays
from aligner_data.config.sources import SourceSpec, hold_out
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.opened import Indices, is_among
from aligner_data.errors import FOR_SAVED_RUNS, ConfigError, NothingHeldOutError
from aligner_data.order.permutation import hashes_at, stream_key


class HoldOut(NamedTuple):
    """A source's kept rows, on either side."""

    trained: Indices
    held: Indices
    # Split hashes in hexadecimal, joined by hyphens. A row is held out if its hash is below the first and is none of
    # the others, which are those of the large groups.
    cutoff: str | None


def hash_kind(hold_out_by: str | None) -> str:
    """Which of a row's hashes decides its side."""
    return {"row": "content", "prompt": "prompt"}.get(hold_out_by or "", "group")


def hold_outs_of(corpus: Corpus, saved_sources: Mapping[str, Mapping[str, Any]]) -> dict[str, HoldOut]:
    """Each training source's hold-out in the run whose state has these sources. A new run has none."""
    return {
        spec.name: _hold_out(corpus, spec, saved_sources.get(spec.name, {}).get("cutoff")) for spec in corpus.training
    }


def _hold_out(corpus: Corpus, spec: SourceSpec, saved_cutoff: str | None) -> HoldOut:
    """A split hash is a hash of the seed and the row's prompt, group or content, so equal ones stay together.

    A run keeps its cutoff, so a row keeps its side when the file is edited.
    """
    config, source, amount = corpus.config, corpus.sources[spec.name], hold_out(corpus.config)
    by = config.hold_out_by
    if amount is None:
        return HoldOut(range(source.kept_rows), range(0), None)

    def new_cutoff(hashes: np.ndarray) -> list[int]:
        if by == "row":
            return [_cutoff_by_row(hashes, amount)]
        if config.rules_version == 1 and isinstance(amount, float):
            return [_share_of_hashes(amount)]
        if hashes.min() == hashes.max():
            raise NothingHeldOutError(
                f"Source {spec.name} has only one {by if by == 'prompt' else f'value of {by}'}, so data.validation="
                f"{amount} cannot keep any of its {len(hashes)} rows apart from training. Set data.hold_out_by=row to "
                f"validate on other rows of it, or data.validation=null. {FOR_SAVED_RUNS}"
            )
        return _cutoff_by_group(hashes, amount)

    def split_at(given: str | None) -> HoldOut:
        def compute() -> Arrays:
            hashes = hashes_at(stream_key("hold-out", config.split_seed), source.row_hashes(hash_kind(by)))
            numbers = [int(each, 16) for each in given.split("-")] if given else new_cutoff(hashes)
            held = (hashes < numbers[0]) & ~is_among(hashes, np.array(numbers[1:], np.uint64))
            del hashes
            arrays = {"trained": np.flatnonzero(~held), "held": np.flatnonzero(held)}
            return Arrays(arrays, {"cutoff": "-".join(f"{number:x}" for number in numbers)})

        key = ["hold-out", source.key, by, config.split_seed, given or [amount, config.rules_version]]
        arrays, metadata = corpus.remember(key, compute)
        return HoldOut(arrays["trained"], arrays["held"], metadata["cutoff"])

    found = split_at(saved_cutoff)
    if config.rules_version == 1 and by == "row":
        # That version's hold-out shrinks back once the file has grown so much that it is twice a new run's.
        new = split_at(None)
        found = found if len(found.held) <= 2 * len(new.held) and len(found.trained) else new
    if not len(found.trained):
        raise ConfigError(
            f"data.validation={amount} holds out all {source.kept_rows} rows of {spec.key}, since rows with the same "
            f"{'text' if by == 'row' else by} go to one side. Hold out fewer."
            + ("" if by == "row" else f" {FOR_SAVED_RUNS}")
        )
    return found


def _share_of_hashes(fraction: float) -> int:
    """This cutoff does not depend on the rows, so a prompt is on the same side in every file and task."""
    return int(Fraction(str(fraction)) * 2**64)


def _cutoff_by_group(hashes: np.ndarray, amount: int | float) -> list[int]:
    """The cutoff, and then the groups below it that stay in training because they would be most of the hold-out."""
    groups, sizes = np.unique(hashes, return_counts=True)
    twice_wanted = max(2, int(2 * Fraction(str(amount)) * len(hashes))) if isinstance(amount, float) else 2 * amount
    is_large = sizes > max(twice_wanted, sizes.min())
    small = groups[~is_large]
    if isinstance(amount, float):
        cutoff = max(_share_of_hashes(amount), int(small[0]) + 1)
    else:
        cutoff = int(small.take(sizes[~is_large].cumsum().searchsorted(amount), mode="clip")) + 1
    if amount < len(hashes) and not is_large.any():
        cutoff = min(cutoff, int(groups[-1]))  # one group is left to train on
    return [cutoff, *groups[is_large & (groups < cutoff)].tolist()]


def _cutoff_by_row(hashes: np.ndarray, amount: int | float) -> int:
    rows = len(hashes)
    count = max(1, round(amount * rows)) if isinstance(amount, float) else min(amount, rows)
    if isinstance(amount, float):
        # A fraction takes at least one row, but never the last distinct one.
        count = min(count, int(np.count_nonzero(hashes < hashes.max())))
    return int(np.partition(hashes, count - 1)[count - 1]) + 1 if count else 0
