"""What validation shares with training."""

from collections.abc import Mapping

import numpy as np

from aligner_data.cache.remember import Arrays
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.holdout import HoldOut, hash_kind
from aligner_data.dataset.opened import Indices, is_among, samples_of_rows


def shared_with_training(
    corpus: Corpus, kind: str, validated: Mapping[str, Indices], trained: Mapping[str, Indices]
) -> dict[str, np.ndarray]:
    """The rows in `validated` that have a hash of this kind in common with a row in `trained`."""

    def hashes_of(name: str, rows: Indices) -> tuple[np.ndarray, np.ndarray]:
        """The hashes of these rows, with the row of each. A row has several if its parts have several prompts."""
        source, rows = corpus.tokenized[name], np.arange(len(rows)) if isinstance(rows, range) else rows
        hashes = source.row_hashes(kind)[rows]
        if kind != "prompt":
            return hashes, rows
        places, later = source.later_prompts()
        is_chosen = is_among(places, rows)
        return np.append(hashes, later[is_chosen]), np.append(rows, places[is_chosen])

    own = {name: hashes_of(name, rows) for name, rows in validated.items()}
    # The validation side is the small one, so it is the one to sort.
    candidates = np.unique(np.concatenate([hashes for hashes, _ in own.values()]))
    all_trained = (hashes_of(name, rows)[0] for name, rows in trained.items())
    shared = np.unique(np.concatenate([hashes[is_among(hashes, candidates)] for hashes in all_trained]))
    return {name: np.unique(rows[is_among(hashes, shared)]) for name, (hashes, rows) in own.items()}


def validated_samples(
    corpus: Corpus, hold_outs: Mapping[str, HoldOut], drawn: list[str]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each source's held-out rows whose prompt, group or content no drawn source trains on, and their samples.

    Sources have cutoffs of their own, so one may hold out what another trains on. The filters are left out of this, so
    that they never change a hold-out.
    """
    by = corpus.config.hold_out_by

    def compute() -> Arrays:
        rows = {name: np.asarray(each.held) for name, each in hold_outs.items()}
        if corpus.trains_on_text and (len(hold_outs) > 1 or by == "prompt"):
            trained = {name: hold_outs[name].trained for name in drawn}
            shared = shared_with_training(corpus, hash_kind(by), rows, trained)
            rows = {name: own[~is_among(own, shared[name])] for name, own in rows.items()}
        samples = {f"samples {name}": samples_of_rows(corpus.sources[name], own) for name, own in rows.items()}
        return Arrays({f"rows {name}": own for name, own in rows.items()} | samples, {})

    sides = [[name, corpus.sources[name].key, each.cutoff, name in drawn] for name, each in hold_outs.items()]
    arrays = corpus.remember(["validated", sides, by, corpus.config.split_seed], compute).arrays
    return {name: arrays[f"rows {name}"] for name in hold_outs}, {name: arrays[f"samples {name}"] for name in hold_outs}
