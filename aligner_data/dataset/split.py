"""A corpus's rows divided between training and validation, and the state that a run on them starts from."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

from aligner_data.config.check import schedule_of
from aligner_data.config.sources import hold_out
from aligner_data.dataset.announcements import describe_drops
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.filters import filter_rows
from aligner_data.dataset.holdout import HoldOut, hold_out_rows
from aligner_data.dataset.leaks import describe_largest_group, validated_samples, warn_of_trained_prompts
from aligner_data.dataset.opened import Indices
from aligner_data.dataset.selection import Selection
from aligner_data.dataset.settings import run_settings, source_settings
from aligner_data.dataset.weights import drawn_sources, sample_weights, samples_per_epoch
from aligner_data.errors import ConfigError, DataError
from aligner_data.order.timeline import TrainingSource, first_state

logger = logging.getLogger("aligner_data")


class TrainValidationSplit:
    """The rows on either side. Runs that began on earlier versions of a file can have other splits of the same rows.

    Args:
        corpus: The opened sources.
        hold_outs: What `hold_outs_of` gave for the run.

    Attributes:
        trained: By source, what is left to train on after the hold-out and the filters.
        training: The samples that the indices of a training step count through.
        validation: The samples of each validation loader.
        start: The state before a new run's first step.
    """

    def __init__(self, corpus: Corpus, hold_outs: dict[str, HoldOut]) -> None:
        self._corpus, self.hold_outs = corpus, hold_outs
        config, sources = corpus.config, corpus.sources
        self._drawn = drawn_sources(config, corpus.training)
        self._check_sides()
        self.trained = filter_rows(corpus, hold_outs, self._drawn)
        self._announce_filters()
        self.training = Selection(sources, {name: self.trained[name].samples for name in self._drawn})
        self.validation = {
            name: Selection(sources, {spec.name: range(len(sources[spec.name]))})
            for name, spec in corpus.validation.items()
        }
        for spec in corpus.validation.values():
            fix = f"To drop those rows from training, set data.decontaminate to the source of {spec.key}."
            self._warn_of_leaks({spec.name: range(sources[spec.name].kept_rows)}, fix)
        if hold_out(config):
            self.validation |= self._held_out()

        totals = {name: rows.totals for name, rows in self.trained.items()}
        entries = {}
        for spec in corpus.training:
            held, trained = hold_outs[spec.name], self.trained[spec.name]
            entry = {**source_settings(corpus, spec), "cutoff": held.cutoff, "held_out": len(held.held)}
            entries[spec.name] = TrainingSource(len(trained.samples), trained.digest, entry)
        self.start = first_state(
            seed=config.seed,
            settings=run_settings(corpus),
            sources=entries,
            weights=sample_weights(config, corpus.training, totals),
            batch_sizes=schedule_of(config),
            last_batch=config.last_batch,
            samples_per_epoch=samples_per_epoch(config, corpus.training, totals),
        )

    def _check_sides(self) -> None:
        corpus, by, amount = self._corpus, self._corpus.config.hold_out_by, hold_out(self._corpus.config)
        for spec in corpus.training:
            if not len(self.hold_outs[spec.name].trained):
                rows = corpus.sources[spec.name].kept_rows
                why = ", counting duplicates of the rows that it takes. Hold out fewer."
                if by != "row":
                    why = f". {describe_largest_group(corpus, spec.name)} Change data.hold_out_by or data.split_seed."
                raise ConfigError(f"data.validation={amount} holds out all {rows} rows of {spec.key}{why}")
        if by == "row" or not amount:
            return
        if not any(len(each.held) for each in self.hold_outs.values()):
            raise ConfigError(
                f"data.validation={amount} with data.hold_out_by={by} holds out no row. "
                f"{describe_largest_group(corpus, corpus.training[0].name)} Hold out a larger fraction, or change "
                "data.hold_out_by or data.split_seed."
            )
        for name, each in self.hold_outs.items():
            if not amount / 2 <= (share := len(each.held) / corpus.sources[name].kept_rows) <= 2 * amount:
                warnings.warn(
                    f"data.hold_out_by={by} holds out {share:.1%} of source {name}, where data.validation asks for "
                    f"{amount * 100:g}%, because a group goes to one side whole. "
                    f"{describe_largest_group(corpus, name)} Another data.split_seed gives another share.",
                    stacklevel=2,
                )

    def _announce_filters(self) -> None:
        corpus = self._corpus
        if corpus.config.deduplicate == "prompt" and corpus.task.judges_replies:
            warnings.warn(
                f"Under data.task={corpus.task.name}, data.deduplicate=prompt leaves only one judgement of each "
                "prompt. To keep the different ones, use data.deduplicate=row.",
                stacklevel=2,
            )
        for name, rows in self.trained.items():
            if not rows.dropped:
                continue
            report = rows.amend(corpus.sources[name])
            outcome = "; ".join(
                describe_drops(report | {"dropped": {why: len(own) for why, own in rows.dropped.items()}})
            )
            if not len(rows.rows):
                raise DataError(
                    f"Source {name} has no row left to train on: {outcome}. Remove the source or the filter."
                )
            logger.warning("Source %s: %d rows to train on; %s", name, len(rows.rows), outcome)

    def _held_out(self) -> dict[str, Selection]:
        corpus, config = self._corpus, self._corpus.config
        rows, samples = validated_samples(corpus, self.hold_outs, self._drawn)
        for name, each in self.hold_outs.items():
            if shared := len(each.held) - len(rows[name]):
                warnings.warn(
                    f"{shared} of the {len(each.held)} rows held out of source {name} are trained on in another "
                    "source, so they are not validated on.",
                    stacklevel=2,
                )
        if not any(map(len, rows.values())):
            warnings.warn(
                f"data.validation={hold_out(config)} holds out no row, so there is no validation.", stacklevel=2
            )
            return {}
        if config.hold_out_by != "prompt":
            fraction = "" if isinstance(hold_out(config), float) else ", and data.validation to a fraction"
            self._warn_of_leaks(rows, f"To keep a prompt's rows on one side, set data.hold_out_by=prompt{fraction}.")
        if config.validation_by_source:
            return {name: Selection(corpus.sources, {name: own}) for name, own in samples.items() if len(own)}
        return {"validation": Selection(corpus.sources, samples)}

    def _warn_of_leaks(self, validated: Mapping[str, Indices], fix: str) -> None:
        corpus = self._corpus
        if corpus.trains_on_text and validated.keys() <= corpus.tokenized.keys():
            sides = [[name, corpus.sources[name].key, self.trained[name].digest] for name in self._drawn]
            cutoffs = [corpus.config.split_seed, *(each.cutoff for each in self.hold_outs.values())]
            key = [sides, cutoffs, [[name, corpus.sources[name].key] for name in validated]]
            warn_of_trained_prompts(
                corpus, validated, {name: self.trained[name].rows for name in self._drawn}, key, fix
            )


def hold_outs_of(corpus: Corpus, saved_sources: Mapping[str, Mapping[str, Any]]) -> dict[str, HoldOut]:
    """Each training source's hold-out in the run whose state has these sources. A new run has none."""
    config = corpus.config
    return {
        spec.name: hold_out_rows(
            corpus.sources[spec.name],
            amount=hold_out(config),
            by=config.hold_out_by,
            seed=config.split_seed,
            cutoff=saved_sources.get(spec.name, {}).get("cutoff"),
            remember=corpus.remember,
        )
        for spec in corpus.training
    }
