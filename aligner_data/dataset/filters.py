"""`decontaminate`, `deduplicate` and `max_rows`, which remove training rows after the hold-out is taken."""

import functools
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
    together = [name for name in hold_outs if name in drawn and config.deduplicate]

    @functools.cache
    def joint_fates() -> dict[str, np.ndarray]:
        fates = {name: _fates(corpus, name, hold_outs[name]) for name in together}
        _mark_duplicates(fates, sources, "samples" if config.deduplicate == "row" else "turns")
        return fates

    def filtered(name: str, limit: int | None) -> TrainingRows:
        source, banned = sources[name], corpus.banned_prompts and corpus.banned_prompts.digest
        if not (name in together or limit or banned or hold_outs[name].cutoff):
            whole = {key: source.report()[key] for key in ("samples", "tokens", "loss_tokens")}
            return TrainingRows(range(source.kept_rows), range(len(source)), source.kept_digest, whole, {}, {})

        def compute() -> Arrays:
            fates = joint_fates()[name] if name in together else _fates(corpus, name, hold_outs[name])
            if limit:
                rows = np.flatnonzero(fates == _TRAINED)
                draws = hashes_at(stream_key("max-rows", config.split_seed), source.row_hashes("content")[rows])
                fates[rows[draws.argsort(kind="stable")[limit:]]] = _OVER_MAX_ROWS
            return _stored(source, fates)

        own, *rivals = ([sources[each].key, hold_outs[each].cutoff] for each in (name, *together))
        duplicates = name in together and [config.deduplicate, rivals, together.index(name)]
        key = ["filters", own, config.hold_out_by, config.split_seed, banned, duplicates, limit]
        arrays, metadata = corpus.remember(key, compute)
        dropped = {reason: arrays[reason] for reason in _FATES[_CONTAMINATED:] if len(arrays[reason])}
        return TrainingRows(arrays["trained"], arrays.get("samples", arrays["trained"]), dropped=dropped, **metadata)

    return {spec.name: filtered(spec.name, spec.max_rows) for spec in corpus.training}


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
