"""`decontaminate`, `deduplicate` and `max_rows`, which remove training rows after the hold-out is taken."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from aligner_data.cache.fingerprints import digest_of_hashes
from aligner_data.cache.remember import Arrays
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.holdout import HoldOut
from aligner_data.dataset.opened import Indices, OpenedSource, first_sample, is_among, samples_of_rows, totals
from aligner_data.order.permutation import hashes_at, stream_key

_LOCATIONS_SHOWN = 5
# What becomes of a kept row. The names from `contaminated` on are the reasons that a report gives.
_FATES = ("trained", "held_out", "contaminated", "duplicate", "over_max_rows")
_TRAINED, _HELD_OUT, _CONTAMINATED, _DUPLICATE, _OVER_MAX_ROWS = range(len(_FATES))


class TrainingRows(NamedTuple):
    """What is left of a source to train on."""

    rows: Indices
    samples: Indices
    digest: str  # of the rows' content
    totals: Mapping[str, int]  # the samples, tokens and loss tokens of the rows
    dropped: Mapping[str, np.ndarray]  # the kept rows that a filter took, by reason
    dropped_totals: Mapping[str, int]

    def amend(self, source: OpenedSource) -> dict[str, Any]:
        """The source's report, in which the rows that the filters took count as dropped."""
        report = source.report()
        for reason, rows in self.dropped.items():
            report["kept"] -= len(rows)
            report["dropped"][reason] = len(rows)
            report["locations"][reason] = [source.where(first_sample(source, row)) for row in rows[:_LOCATIONS_SHOWN]]
        return report | {key: report[key] - count for key, count in self.dropped_totals.items() if count}


def filter_rows(corpus: Corpus, hold_outs: Mapping[str, HoldOut], drawn: Collection[str]) -> dict[str, TrainingRows]:
    """Each training source's rows after the filters. Only the sources in `drawn` take part in `deduplicate`."""
    config, sources = corpus.config, corpus.sources
    limits = {spec.name: spec.max_rows for spec in corpus.training}

    def compute(names: list[str], deduplicate: str | None) -> Arrays:
        fates = {name: _fates(corpus, name, hold_outs[name]) for name in names}
        if deduplicate:
            _mark_duplicates(fates, sources, {"row": "samples", "prompt": "turns"}[deduplicate])
        arrays: dict[str, np.ndarray] = {}
        metadata = {}
        for number, name in enumerate(names):
            if limit := limits[name]:
                _mark_over_max_rows(fates[name], sources[name], limit, config.split_seed)
            own, metadata[str(number)] = _stored(sources[name], fates.pop(name))
            arrays |= {f"{number} {key}": array for key, array in own.items()}
        return Arrays(arrays, metadata)

    def filtered(names: list[str], deduplicate: str | None) -> dict[str, TrainingRows]:
        inputs = [[sources[name].key, config.hold_out_by, hold_outs[name].cutoff, limits[name]] for name in names]
        banned = corpus.banned_prompts and corpus.banned_prompts.digest
        key = ["filters", inputs, config.split_seed, deduplicate, banned]
        arrays, metadata = corpus.remember(key, lambda: compute(names, deduplicate))
        return {name: _loaded(arrays, metadata[str(number)], number) for number, name in enumerate(names)}

    together = [name for name in hold_outs if name in drawn and config.deduplicate]
    found = filtered(together, config.deduplicate) if together else {}
    for name in hold_outs.keys() - found.keys():
        if limits[name] or corpus.banned_prompts or hold_outs[name].cutoff is not None:
            found |= filtered([name], None)
        else:
            source = sources[name]
            whole = {key: source.report()[key] for key in ("samples", "tokens", "loss_tokens")}
            found[name] = TrainingRows(range(source.kept_rows), range(len(source)), source.kept_digest, whole, {}, {})
    return {name: found[name] for name in hold_outs}


def _fates(corpus: Corpus, name: str, hold_out: HoldOut) -> np.ndarray:
    fates = np.full(corpus.sources[name].kept_rows, _TRAINED, np.uint8)
    if corpus.banned_prompts:
        source, banned = corpus.tokenized[name], corpus.banned_prompts.hashes
        rows, later_prompts = source.later_prompts()
        fates[is_among(source.row_hashes("prompt"), banned)] = _CONTAMINATED
        fates[rows[is_among(later_prompts, banned)]] = _CONTAMINATED
    fates[hold_out.held] = _HELD_OUT
    return fates


def _mark_duplicates(fates: Mapping[str, np.ndarray], sources: Mapping[str, OpenedSource], kind: str) -> None:
    """Keep the first of the training rows with equal hashes, with the sources taken in their order."""
    hashes = np.concatenate([sources[name].row_hashes(kind)[own == _TRAINED] for name, own in fates.items()])
    order = hashes.argsort(kind="stable")
    hashes.sort()
    is_repeat = np.zeros(len(hashes), bool)
    is_repeat[order[1:][hashes[1:] == hashes[:-1]]] = True
    for own in fates.values():
        count = np.count_nonzero(own == _TRAINED)
        own[own == _TRAINED], is_repeat = is_repeat[:count] * np.uint8(_DUPLICATE), is_repeat[count:]


def _mark_over_max_rows(fates: np.ndarray, source: OpenedSource, limit: int, seed: int) -> None:
    rows = np.flatnonzero(fates == _TRAINED)
    draws = hashes_at(stream_key("max-rows", seed), source.row_hashes("content")[rows])
    fates[rows[draws.argsort(kind="stable")[limit:]]] = _OVER_MAX_ROWS


def _stored(source: OpenedSource, fates: np.ndarray) -> Arrays:
    arrays = {_FATES[fate]: np.flatnonzero(fates == fate) for fate in (_TRAINED, *range(_CONTAMINATED, len(_FATES)))}
    if len(source) != source.kept_rows:
        arrays["samples"] = samples_of_rows(source, arrays["trained"])
    dropped, held = (
        totals(source, samples_of_rows(source, np.flatnonzero(is_chosen)))
        for is_chosen in (fates >= _CONTAMINATED, fates == _HELD_OUT)
    )
    whole = source.report()
    metadata = {
        "digest": digest_of_hashes([source.row_hashes("content")[fates == _TRAINED]]),
        "totals": {key: (whole[key] or 0) - dropped[key] - held[key] for key in dropped},
        "dropped_totals": dropped,
    }
    return Arrays(arrays, metadata)


def _loaded(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, Any], number: int) -> TrainingRows:
    rows = arrays[f"{number} trained"]
    dropped = {reason: found for reason in _FATES[_CONTAMINATED:] if len(found := arrays[f"{number} {reason}"])}
    return TrainingRows(rows, arrays.get(f"{number} samples", rows), dropped=dropped, **metadata)
