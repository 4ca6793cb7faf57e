"""A corpus's rows divided between training and validation, and the state that a run on them starts from."""

import logging
import warnings
from typing import Any, cast

import numpy as np

from aligner_data.cache.remember import Arrays
from aligner_data.config.check import schedule_of
from aligner_data.config.sources import hold_out
from aligner_data.dataset.announcements import describe_drops
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.filters import filter_rows
from aligner_data.dataset.holdout import HoldOut, hold_outs_of
from aligner_data.dataset.identities import Identities
from aligner_data.dataset.leaks import shared_with_training, validated_samples
from aligner_data.dataset.opened import Indices, first_sample
from aligner_data.dataset.selection import SampleLengths, Selection
from aligner_data.dataset.settings import run_settings, source_settings
from aligner_data.dataset.weights import drawn_sources, draws_of, sample_weights, sizing_of
from aligner_data.errors import FOR_SAVED_RUNS, DataError, NothingHeldOutError
from aligner_data.order.budget import TokenBudget
from aligner_data.order.resume import Data
from aligner_data.order.timeline import TrainingSource, first_state

logger = logging.getLogger("aligner_data")


class TrainValidationSplit:
    """The rows on either side. Runs that began on earlier versions of a file can have other splits of the same rows.

    `training` has the samples that a step's indices count through, and `validation` those of each validation loader.
    """

    def __init__(self, corpus: Corpus, hold_outs: dict[str, HoldOut], budget: TokenBudget | None = None) -> None:
        self._lengths: dict[Selection, SampleLengths] = {}
        self._corpus, self.hold_outs = corpus, hold_outs
        config, sources = corpus.config, corpus.sources
        self._drawn = drawn_sources(config, corpus.training)
        self.trained = filter_rows(corpus, hold_outs, self._drawn)
        self._announce_filters()
        self.training = Selection(sources, {name: self.trained[name].samples for name in self._drawn})
        self.validation = {
            name: Selection(sources, {spec.name: range(len(sources[spec.name]))})
            for name, spec in corpus.validation.items()
        }
        self._validated: dict[str, Indices] = {
            spec.name: range(sources[spec.name].kept_rows) for spec in corpus.validation.values()
        }
        self._warn_of_trained_prompts()
        if hold_out(config):
            self.validation |= self._held_out()

        totals = {name: rows.totals for name, rows in self.trained.items()}
        self.identities = {name: Identities(corpus, name, rows) for name, rows in self.trained.items()}
        for name in self._drawn:
            self.identities[name].store()
        entries = {}
        for spec in corpus.training:
            held, trained = hold_outs[spec.name], self.trained[spec.name]
            entry = {**source_settings(corpus, spec), "cutoff": held.cutoff, "held_out": len(held.held)}
            entries[spec.name] = TrainingSource(len(trained.samples), self.identities[spec.name].kept, entry)
        draws = (draws_of(spec, entries[spec.name].size) for spec in corpus.training if spec.name in self._drawn)
        self.start = first_state(
            seed=config.seed,
            settings=run_settings(corpus),
            sources=entries,
            weights=sample_weights(config, corpus.training, totals),
            batch_sizes=schedule_of(config),
            budget=budget,
            last_batch=cast(str, config.last_batch),
            samples_per_epoch=config.samples_per_epoch or sum(draws),
        )
        self.data = Data(self.start, sizing_of(config, corpus.training, self._drawn), self.identities)

    def lengths_of(self, selection: Selection) -> SampleLengths:
        """The lengths of `training` or of a validation set, for steps that are counted in tokens."""
        if selection not in self._lengths:
            self._lengths[selection] = SampleLengths(selection, self._corpus.remember)
        return self._lengths[selection]

    def report(self) -> dict[str, dict[str, Any]]:
        """What became of each source's rows."""
        corpus, reports = self._corpus, {}
        # A hold-out by prompt has none, which saves reading all hashes.
        has_none = hold_out(corpus.config) and corpus.config.hold_out_by == "prompt"
        trained_prompts = {} if has_none else self._shared("prompt")
        for name, source in corpus.sources.items():
            held = len(self.hold_outs[name].held) if name in self.trained else 0
            reports[name] = {
                **(self.trained[name].amend(source) if name in self.trained else source.report()),
                "held_out": held,
                "held_out_share": held / source.kept_rows,
                "held_out_unused": held and held - len(self._validated[name]),
                "trained_prompts": len(trained_prompts.get(name, ())),
                "equal_rows": self._equal_rows(name),
            }
        return reports

    def _equal_rows(self, name: str) -> int:
        source = self._corpus.sources[name]

        def compute() -> Arrays:
            return Arrays({}, {"count": source.kept_rows - len(np.unique(source.row_hashes("content")))})

        return int(self._corpus.remember(["equal rows", source.key], compute).metadata["count"])

    def _announce_filters(self) -> None:
        for name, rows in self.trained.items():
            if not rows.dropped:
                continue
            outcome = "; ".join(describe_drops(rows.amend(self._corpus.sources[name]), rows.dropped))
            if not len(rows.rows):
                raise DataError(
                    f"Source {name} has no row left to train on: {outcome}. Remove the source or the filter."
                )
            logger.info("Source %s: %d rows to train on; %s", name, len(rows.rows), outcome)

    def _held_out(self) -> dict[str, Selection]:
        corpus, config = self._corpus, self._corpus.config
        rows, samples = validated_samples(corpus, self.hold_outs, self._drawn)
        self._validated |= rows
        if not any(map(len, rows.values())):
            problem = f"data.validation={hold_out(config)} holds out no row that is not also trained on"
            # A run that has begun keeps its cutoffs, whatever its files have lost since.
            cutoffs = [each.cutoff for each in self.hold_outs.values()]
            if config.rules_version != 1 and cutoffs == [each.cutoff for each in hold_outs_of(corpus, {}).values()]:
                other = "" if config.hold_out_by == "row" else "set data.hold_out_by=row, "
                raise NothingHeldOutError(
                    f"{problem}. Hold out more, {other}or set data.validation to a file or to null. {FOR_SAVED_RUNS}"
                )
            logger.info("%s, so there is no validation.", problem)
            return {}
        if config.validation_by_source:
            return {name: Selection(corpus.sources, {name: own}) for name, own in samples.items() if len(own)}
        return {"validation": Selection(corpus.sources, samples)}

    def _warn_of_trained_prompts(self) -> None:
        for spec in self._corpus.validation.values():
            if len(rows := self._shared("prompt").get(spec.name, ())):
                source, whole = self._corpus.sources[spec.name], len(self._shared("content")[spec.name])
                warnings.warn(
                    f"{len(rows)} of the {source.kept_rows} validation rows have a prompt that is also trained on, "
                    f"first {source.where(first_sample(source, rows[0]))}. "
                    + (f"{whole} of them are also in training as they are. " if whole else "")
                    + "Their loss will look better than that of new prompts. To drop those rows from training, set "
                    f"data.decontaminate to the source of {spec.key}.",
                    stacklevel=2,
                )

    def _shared(self, kind: str) -> dict[str, Any]:
        """By source, the validation rows that have the prompt or the content of a training row."""
        corpus = self._corpus
        validated = {name: rows for name, rows in self._validated.items() if name in corpus.tokenized}
        if not (validated and corpus.trains_on_text):
            return {}
        trained = {name: self.trained[name].rows for name in self._drawn}
        sides = [[name, corpus.sources[name].key] for name in (*trained, *validated)]
        chosen = [[self.trained[name].digest, each.cutoff] for name, each in self.hold_outs.items()]
        key = ["shared", kind, sides, chosen, corpus.config.hold_out_by, corpus.config.split_seed]
        return corpus.remember(key, lambda: Arrays(shared_with_training(corpus, kind, validated, trained), {})).arrays
