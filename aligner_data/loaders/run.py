"""What a run does next. `DataModule`, `prepare`, `show` and `find` all ask this one object. It loads no torch."""

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import cloudpickle
import numpy as np

from aligner_data.batching import LAYOUTS
from aligner_data.compat.pickles import arguments_of_run
from aligner_data.config import DataConfig
from aligner_data.config.resolve import RESOLVED_KEYS, resolve
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.holdout import hold_outs_of
from aligner_data.dataset.opened import OpenedSource
from aligner_data.dataset.split import TrainValidationSplit
from aligner_data.errors import ConfigError, DataError, ResumeError, show, suggest
from aligner_data.loaders import sizes
from aligner_data.loaders.planner import Planner
from aligner_data.loaders.pool import Pool
from aligner_data.order.differences import differences
from aligner_data.order.resume import exclude, resume
from aligner_data.order.state import DataState
from aligner_data.order.timeline import Timeline
from aligner_data.order.token_steps import timeline_of
from aligner_data.sampling.arguments import whole_number
from aligner_data.topology import Topology


class Run:
    """A checked config with its sources opened, or with a `corpus` that is open already. It keeps no position.

    `config` has the values in force: a new run's, or else those of the run that `state` belongs to.
    """

    def __init__(
        self,
        config: DataConfig,
        topology: Topology,
        collate_fn: Callable[..., Any] | None = None,
        *,
        corpus: Corpus | None = None,
        state: DataState | None = None,
    ) -> None:
        self.topology, self.collate_fn = topology, collate_fn
        self._steps_read: dict[int, int] = {}  # by each number of epochs that the program has asked for
        self.is_replaced = False  # by one under other rules
        self.has_met_ranks = False
        self.validation_batch_size = config.validation_global_batch_size or config.global_batch_size
        validation_micro_batch_size = config.validation_micro_batch_size or config.micro_batch_size
        sizes.check_batch_sizes(config, topology.dp_size)
        self.corpus = corpus or Corpus(config, saved=Timeline(state).settings_in_force if state else None)
        self.config = config = self.corpus.config
        self.layout = LAYOUTS[config.layout](
            use=self.corpus.task.use,
            pad_id=self.corpus.pad_id,
            max_length=cast(int, config.max_length),
            pad_to_multiple_of=config.pad_to_multiple_of or 1,
            pack_to=config.pack_to,
            pack_fixed_shape=config.pack_fixed_shape,
            cp_rank=topology.cp_rank,
            cp_size=topology.cp_size,
        )
        sizes.check_that_samples_fit_a_pack(self.corpus, self.layout)
        self.budget = sizes.token_budget(config, self.layout, topology.dp_size)
        self.pool = Pool(self.corpus, self.layout, collate_fn, topology.dp_size)
        self.planner = Planner(
            layout=self.layout,
            first_indices=self.pool.first_indices,
            widths=self.pool.widths,
            reserved=self.pool.reserved,
            rank=topology.dp_rank,
            ranks=topology.dp_size,
            micro_batch_size=config.micro_batch_size,
            micro_batches_multiple_of=config.micro_batches_multiple_of,
            balance=config.balance,
            equal_micro_batches=bool(config.equal_micro_batches),
            samples_per_prompt=config.samples_per_prompt,
        )
        self.validation_planner = replace(self.planner, micro_batch_size=validation_micro_batch_size)
        self._splits: dict[tuple[str | None, ...], TrainValidationSplit] = {}
        self.start = self.split_of(None).start

    def __getstate__(self) -> dict[str, bytes]:
        # A config may hold a lambda. The splits hold an index for each row, and the cache has them.
        return {"members": cloudpickle.dumps({**vars(self), "_splits": {}, "has_met_ranks": False})}

    def __setstate__(self, state: dict[str, bytes] | bytes) -> None:
        if isinstance(state, bytes):
            Run.__init__(self, *arguments_of_run(state))
        else:
            vars(self).update(pickle.loads(state["members"]))

    def under_rules_of(self, state: DataState) -> "Run":
        """This run if the state has its rules, and otherwise the same config, opened again under the state's."""
        corpus = self.corpus
        if not self._values_unlike(resolve(corpus.given, corpus.facts, Timeline(state).settings_in_force)):
            return self
        reopened = Run(corpus.given, self.topology, self.collate_fn, state=state)
        for epochs, steps in self._steps_read.items():
            if (now := reopened.total_steps(epochs)) != steps:
                keys = [f"rules_version={state.rules_version}", *reopened.values_unlike(state.rules_version)]
                raise ResumeError(
                    f"This program has read that {epochs} epoch{'s have' if epochs > 1 else ' has'} {steps} steps, but "
                    f"under the saved run's rules there are {now}, so a learning-rate schedule would be wrong. Restore "
                    f"the state before you read a number of steps, or set data.{' and data.'.join(keys)}."
                )
        return reopened

    def values_unlike(self, rules_version: int) -> list[str]:
        """As `key=value`, the unset keys to which a new run under that version would give other values."""
        return self._values_unlike(resolve(replace(self.corpus.given, rules_version=rules_version), self.corpus.facts))

    def _values_unlike(self, other: DataConfig) -> list[str]:
        own = self.corpus.config
        return [f"{key}={getattr(own, key)}" for key in RESOLVED_KEYS if getattr(own, key) != getattr(other, key)]

    def split_of(self, state: DataState | None) -> TrainValidationSplit:
        """The rows as this state's run divides them, or as a new run does."""
        sources = Timeline(state).sources if state else {}
        cutoffs = tuple(sources.get(spec.name, {}).get("cutoff") for spec in self.corpus.training)
        if cutoffs not in self._splits:
            hold_outs = hold_outs_of(self.corpus, sources)
            own_cutoffs = tuple(each.cutoff for each in hold_outs.values())
            if own_cutoffs not in self._splits:
                split = TrainValidationSplit(self.corpus, hold_outs, self.budget)
                sizes.check_that_a_step_fits(Timeline(split.start).schedule)
                self._splits[own_cutoffs] = split
            self._splits[cutoffs] = self._splits[own_cutoffs]
        return self._splits[cutoffs]

    def timeline(self, state: DataState) -> Timeline:
        """The steps of a state of this data."""
        split = self.split_of(state)
        return timeline_of(state, split.lengths_of(split.training))

    def resume(self, state: DataState) -> DataState:
        """The saved state, carried over to this data."""
        return resume(state, self.split_of(state).data, self.config.on_change)

    def exclude(self, state: DataState, sample_ids: Iterable[Sequence[Any] | None]) -> DataState:
        """`state`, in which the rows with these ids are never drawn again."""
        split = self.split_of(self.own(state))
        samples = _samples_of_rows({name: self.corpus.sources[name] for name in split.trained}, sample_ids)
        return exclude(state, split.data, {name: split.identities[name].find(own) for name, own in samples.items()})

    def differences(self, state: DataState) -> list[str]:
        """How this data differs from that of the state."""
        return [each.text for each in differences(state, self.split_of(state).start)]

    def own(self, state: DataState) -> DataState:
        """`state`, if it describes this data. Otherwise its indices would silently name other rows."""
        if not isinstance(state, DataState):
            raise ConfigError(
                f"The position is a {type(state).__name__}, not a DataState. Get one from data.initial_state(), "
                "data.restore(saved) or data.state_from_consumed_samples(n)."
            )
        if found := self.differences(state):
            rules = f" Or name its rules ahead, with data.rules_version={state.rules_version}."
            raise ResumeError(
                f"This state belongs to another configuration: {'; '.join(found)}. Carry it over with "
                f"data.restore(state.to_dict()).{rules if state.rules_version != self.config.rules_version else ''}"
            )
        return state

    def total_steps(self, epochs: int, state: DataState | None = None) -> int:
        """The steps of a whole run of `epochs` epochs, following the changes that `state` has recorded."""
        if state is None or self.own(state) == self.start:
            return self._steps_read.setdefault(epochs, self.timeline(self.start).total_steps(epochs))
        return self.timeline(state).total_steps(epochs)

    def report(self) -> dict[str, dict[str, Any]]:
        """What became of each source's rows in a new run."""
        return self.split_of(None).report()


def _samples_of_rows(
    sources: Mapping[str, OpenedSource], sample_ids: Iterable[Sequence[Any] | None]
) -> dict[str, np.ndarray]:
    """By source, the samples of the rows with these ids. Filler and rows that were dropped have none."""
    found: dict[str, list[int]] = {}
    for sample_id in (each for each in sample_ids if each is not None):
        try:
            name, row = sample_id
        except (TypeError, ValueError):
            raise DataError(f"{show(sample_id)} is not a (source, row) pair. Pass a list of such pairs.") from None
        if not isinstance(name, str) or name not in sources:
            raise DataError(f"{show(name)} is not a source to train on. {suggest(name, sources)}")
        samples = sources[name].samples_of(row := whole_number("row", row))
        if not (samples or sources[name].why_dropped(row)):
            raise DataError(f"Source {name} has no row {row}. Use an id from a batch of this configuration.")
        found.setdefault(name, []).extend(samples)
    return {name: np.array(samples, np.int64) for name, samples in found.items()}
