"""A corpus's rows divided between training and validation, and the state that a run on them starts from."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from aligner_data.config.check import schedule_of
from aligner_data.config.sources import hold_out
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.holdout import Split, held_and_never_trained, split_rows
from aligner_data.errors import ConfigError
from aligner_data.loaders.pool import Selection
from aligner_data.order.blend import Share
from aligner_data.order.pace import Pace, Progress
from aligner_data.order.state import Change, DataState


@dataclass(frozen=True)
class Division:
    """Runs that began on earlier versions of a file can have other divisions of the same rows."""

    splits: dict[str, Split]  # by training source
    training: Selection
    validation: dict[str, Selection]
    start: DataState


def divide(corpus: Corpus, saved_sources: Mapping[str, Mapping[str, Any]]) -> Division:
    """The division that keeps the hold-out of the run with these sources in its state. A new run has none."""
    config, amount = corpus.config, hold_out(corpus.config)
    splits, weights = {}, {}
    for spec in corpus.training:
        rows, cutoff = corpus.rows[spec.name], saved_sources.get(spec.name, {}).get("cutoff")
        split = split_rows(rows, amount=amount, seed=config.split_seed, cutoff=cutoff, cache_dir=Path(config.cache_dir))
        if not len(split.trained):
            raise ConfigError(
                f"data.validation={amount} holds out all {len(rows)} rows of {spec.key}, counting duplicates of the "
                "rows that it takes. Hold out fewer."
            )
        splits[spec.name] = split
        weights[spec.name] = Fraction(len(split.trained)) if spec.weight is None else spec.weight
    drawn = {name: split for name, split in splits.items() if weights[name]}
    training = Selection(corpus.pool, {name: split.trained for name, split in drawn.items()})

    validation = {
        name: Selection(corpus.pool, {spec.name: range(len(corpus.rows[spec.name]))})
        for name, spec in corpus.validation.items()
    }
    if amount and len(held := _held_out(corpus, splits, drawn)):
        validation["validation"] = held
    elif amount:
        warnings.warn(f"data.validation={amount} holds out no row, so there is no validation.", stacklevel=2)

    total = sum(weights.values())
    mix = tuple(
        Share(name, len(split.trained), weights[name] / total, kept=split.trained_digest)
        for name, split in splits.items()
    )
    sources = {
        name: {**corpus.rows[name].fingerprint, "cutoff": split.cutoff, "held_out": len(split.held)}
        for name, split in splits.items()
    }
    pace = Pace(schedule_of(config), config.last_batch, config.samples_per_epoch or len(training))
    changes = (Change(Progress(), 0, pace, mix),)
    start = DataState(seed=config.seed, _changes=changes, _settings=corpus.settings, _sources=sources)
    return Division(splits, training, validation, start)


def _held_out(corpus: Corpus, splits: dict[str, Split], drawn: dict[str, Split]) -> Selection:
    """The held-out rows, less those that another source trains on."""
    chosen = held_and_never_trained(corpus.rows, splits, list(drawn), Path(corpus.config.cache_dir))
    for name, split in splits.items():
        if shared := len(split.held) - len(chosen[name]):
            warnings.warn(
                f"{shared} of the {len(split.held)} rows held out of source {name} are trained on in another source, "
                "so they are not validated on.",
                stacklevel=2,
            )
    return Selection(corpus.pool, chosen)
