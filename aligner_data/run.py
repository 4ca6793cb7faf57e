"""What a run does next. `DataModule`, `prepare`, `show` and `find` all ask this one object. It loads no torch."""

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np

from aligner_data.batching import LAYOUTS
from aligner_data.batching.layout import round_up
from aligner_data.cache.fingerprints import digest
from aligner_data.compat.pickled_modules import arguments_of_run
from aligner_data.config import DataConfig
from aligner_data.config.check import schedule_of
from aligner_data.config.resolve import RESOLVED_KEYS, resolve
from aligner_data.config.sources import hold_out
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.holdout import hold_outs_of
from aligner_data.dataset.opened import OpenedSource, described_in_blocks
from aligner_data.dataset.settings import source_settings
from aligner_data.dataset.split import TrainValidationSplit
from aligner_data.errors import ConfigError, DataError, NoStepFitsError, ResumeError, show, suggest
from aligner_data.loaders.planner import Planner
from aligner_data.loaders.pool import Pool
from aligner_data.order.budget import TokenBudget
from aligner_data.order.differences import differences
from aligner_data.order.resume import exclude, resume
from aligner_data.order.state import DataState
from aligner_data.order.timeline import Timeline
from aligner_data.order.token_steps import timeline_of
from aligner_data.sampling.megatron import check_divisible, whole_number
from aligner_data.topology import Topology

# Beside what a state records, these decide what a rank gets, or how many collectives it makes.
_SAME_ON_ALL_RANKS = (
    *("micro_batch_size", "balance", "samples_per_prompt", "layout", "pack_to", "pack_fixed_shape"),
    *("equal_micro_batches", "micro_batches_multiple_of", "pad_to_multiple_of"),
    *("validation_shuffle", "limit_val_batches"),
)


class Run:
    """A checked config with its sources opened. It keeps no position.

    Args:
        config: What `check_config` gave.
        topology: This process's ranks.
        collate_fn: For a torch Dataset.
        corpus: The config's sources, if they are open already.
        state: A saved run, whose rules then hold in place of a new run's.

    Attributes:
        config: The values in force. `corpus.given` has None where the user left a key unset.
        steps_read: The steps of so many epochs, for each count that the program has asked for.
        is_replaced: Whether the module has opened the data again under other rules.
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
        self.config, self.topology, self._collate_fn = config, topology, collate_fn
        self.steps_read: dict[int, int] = {}
        self.is_replaced = False
        self.validation_batch_size = config.validation_global_batch_size or config.global_batch_size
        validation_micro_batch_size = config.validation_micro_batch_size or config.micro_batch_size
        self._check_batch_sizes(validation_micro_batch_size)
        self.corpus = corpus or Corpus(config, saved=state and Timeline(state).settings_in_force)
        self.config = config = self.corpus.config
        self.layout = LAYOUTS[config.layout](
            use=self.corpus.task.use,
            pad_id=self.corpus.pad_id,
            max_length=config.max_length,
            pad_to_multiple_of=config.pad_to_multiple_of or 1,
            pack_to=config.pack_to,
            pack_fixed_shape=config.pack_fixed_shape,
            cp_rank=topology.cp_rank,
            cp_size=topology.cp_size,
        )
        self._check_that_samples_fit_a_pack()
        self.budget = self._token_budget()
        self.pool = Pool(self.corpus, self.layout, collate_fn)
        self.planner = Planner(
            layout=self.layout,
            first_indices=self.pool.first_indices,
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
        return {"members": cloudpickle.dumps({**vars(self), "_splits": {}})}

    def __setstate__(self, state: dict[str, bytes] | bytes) -> None:
        if isinstance(state, bytes):
            Run.__init__(self, *arguments_of_run(state))
        else:
            vars(self).update(pickle.loads(state["members"]))

    def use_unequal_micro_batches(self) -> None:
        """Make them the default for pairs too, for a loop that weighs each micro-batch by its share of the step."""
        config = self.config
        if self.corpus.given.equal_micro_batches is None and config.rules_version != 1 and config.task == "dpo":
            self.config = replace(config, equal_micro_batches=False)
            self.planner = replace(self.planner, equal_micro_batches=False)
            self.validation_planner = replace(self.validation_planner, equal_micro_batches=False)

    def split_of(self, state: DataState | None) -> TrainValidationSplit:
        """The rows as this state's run divides them, or as a new run does."""
        sources = Timeline(state).sources if state else {}
        cutoffs = tuple(sources.get(spec.name, {}).get("cutoff") for spec in self.corpus.training)
        if cutoffs not in self._splits:
            hold_outs = hold_outs_of(self.corpus, sources)
            own_cutoffs = tuple(each.cutoff for each in hold_outs.values())
            if own_cutoffs not in self._splits:
                split = TrainValidationSplit(self.corpus, hold_outs, self.budget)
                _check_that_a_step_fits(Timeline(split.start))
                self._splits[own_cutoffs] = split
            self._splits[cutoffs] = self._splits[own_cutoffs]
        return self._splits[cutoffs]

    def timeline(self, state: DataState) -> Timeline:
        """The steps of a state of this data."""
        split = self.split_of(state)
        return timeline_of(state, split.lengths_of(split.training))

    def under_rules_of(self, state: DataState) -> "Run":
        """This run if the state has its rules, and otherwise the same config, opened again under the state's."""
        corpus = self.corpus
        wanted = resolve(corpus.given, corpus.facts, Timeline(state).settings_in_force)
        if all(getattr(wanted, key) == getattr(corpus.config, key) for key in RESOLVED_KEYS):
            return self
        run = Run(corpus.given, self.topology, self._collate_fn, state=state)
        if self.config.equal_micro_batches != corpus.config.equal_micro_batches:
            run.use_unequal_micro_batches()
        for epochs, steps in self.steps_read.items():
            if (now := run.total_steps(epochs)) != steps:
                raise ResumeError(
                    f"This program has read that {epochs} epoch{'s have' if epochs > 1 else ' has'} {steps} steps, "
                    f"but under the saved run's rules there are {now}, so a learning-rate schedule would be wrong. "
                    "Restore the state before you read a number of steps, or set "
                    f"data.rules_version={state.rules_version}{_other_defaults(run.corpus)}."
                )
        return run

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
            rules = "" if state.rules_version == self.config.rules_version else " Or name its rules ahead, with {}."
            raise ResumeError(
                f"This state belongs to another configuration: {'; '.join(found)}. Carry it over with "
                f"data.restore(state.to_dict()).{rules.format(f'data.rules_version={state.rules_version}')}"
            )
        return state

    def total_steps(self, epochs: int, state: DataState | None = None) -> int:
        """The steps of a whole run of `epochs` epochs, following the changes that `state` has recorded."""
        if state is None or self.own(state) == self.start:
            return self.steps_read.setdefault(epochs, self.timeline(self.start).total_steps(epochs))
        return self.timeline(state).total_steps(epochs)

    def report(self) -> dict[str, dict[str, Any]]:
        """What became of each source's rows in a new run."""
        return self.split_of(None).report()

    def settings_of_all_ranks(self) -> dict[str, Any]:
        """What the ranks must agree on beside the state, under the labels that a message gives them."""
        sources = self.corpus.sources
        return {
            **{f"data.{key}": getattr(self.config, key) for key in _SAME_ON_ALL_RANKS},
            # 1 is one step and 1.0 is all of them, though they compare equal.
            "data.limit_val_batches": str(self.config.limit_val_batches),
            "data.validation_global_batch_size": self.config.validation_global_batch_size,
            "data.validation_micro_batch_size": self.config.validation_micro_batch_size,
            **{
                f"the content of validation source {name}": digest(
                    source_settings(self.corpus, spec), sources[spec.name].kept_digest, len(sources[spec.name])
                )
                for name, spec in self.corpus.validation.items()
            },
        }

    def _check_batch_sizes(self, validation_micro_batch_size: int) -> None:
        config, ranks = self.config, self.topology.dp_size
        if config.pack_to:
            return  # packing deals single samples, so any size suits any number of ranks
        scheduled = {start for start, _ in config.batch_size_schedule or ()}
        for start, size in schedule_of(config):
            key = "data.global_batch_size"
            if start in scheduled:
                key = f"data.batch_size_schedule: at {start} samples, size"
            check_divisible(key, size, "micro_batch_size", config.micro_batch_size, ranks)
        if hold_out(config) or not isinstance(config.validation, int | float | None) or config.validation_sets:
            key, micro_key = "data.validation_global_batch_size", "validation_micro_batch_size"
            check_divisible(key, self.validation_batch_size, micro_key, validation_micro_batch_size, ranks)

    def _token_budget(self) -> TokenBudget | None:
        config, layout, ranks = self.config, self.layout, self.topology.dp_size
        if not (config.global_batch_tokens and layout.pack_to and layout.capacity):
            return None
        packs, unit = config.global_batch_tokens // layout.pack_to, ranks * config.micro_batches_multiple_of
        if packs % unit:
            choices = [each * layout.pack_to for each in (packs // unit * unit, round_up(packs, unit)) if each]
            groups = f", in multiples of {config.micro_batches_multiple_of}" if unit > ranks else ""
            raise ConfigError(
                f"data.global_batch_tokens={config.global_batch_tokens} makes {packs} packs, which cannot be shared "
                f"equally among {ranks} ranks{groups}. Use {' or '.join(map(str, choices))}, or another data.pack_to."
            )
        if config.weight_schedule and config.last_batch == "drop":
            raise ConfigError(
                "With data.global_batch_tokens and last_batch=drop, only reading the whole run would tell where a "
                "phase of data.weight_schedule starts. Set data.last_batch=pad or carry."
            )
        return TokenBudget(packs, layout.capacity, layout.shift, layout.sequence_multiple)

    def _check_that_samples_fit_a_pack(self) -> None:
        """The packer never cuts."""
        layout, sequences = self.layout, len(self.corpus.task.sequence_names)
        for source in self.corpus.tokenized.values():
            # The stored longest sample usually settles it, which keeps a warm start from reading every length.
            if not layout.capacity or source.longest + sequences * (layout.multiple - 1) <= layout.capacity:
                continue
            needed, index, start = 0, 0, 0
            for described in described_in_blocks(source, range(len(source))):
                room = layout.packed_length(described.lengths).sum(axis=1)
                if room.max() > needed:
                    needed, index = int(room.max()), start + int(room.argmax())
                start += len(room)
            if needed > layout.capacity:
                raise ConfigError(
                    f"data.pack_to={layout.pack_to} is below the longest sample: {source.where(index)} takes {needed} "
                    f"tokens. Use {round_up(needed, layout.multiple)} or more, or lower data.max_length."
                )


def _samples_of_rows(
    sources: Mapping[str, OpenedSource], sample_ids: Iterable[Sequence[Any] | None]
) -> dict[str, np.ndarray]:
    """By source, the samples of the rows with these ids. Filler and rows that were dropped have none."""
    found: dict[str, list[int]] = {}
    for sample_id in sample_ids:
        if sample_id is None:
            continue
        try:
            name, row = sample_id
        except (TypeError, ValueError):
            raise DataError(f"{show(sample_id)} is not a (source, row) pair. Pass a list of such pairs.") from None
        if name not in sources:
            raise DataError(f"{show(name)} is not a source to train on. {suggest(name, sources)}")
        if not (samples := sources[name].samples_of(row := whole_number("row", row))) and not sources[name].why_dropped(
            row
        ):
            raise DataError(f"Source {name} has no row {row}. Use an id from a batch of this configuration.")
        found.setdefault(name, []).extend(samples)
    return {name: np.array(samples, np.int64) for name, samples in found.items()}


def _other_defaults(corpus: Corpus) -> str:
    """The unset keys that a saved run holds other values for than its version's defaults, to end a sentence."""
    plain = resolve(replace(corpus.given, rules_version=corpus.config.rules_version), corpus.facts)
    values = {key: getattr(corpus.config, key) for key in RESOLVED_KEYS}
    return "".join(f" and data.{key}={value}" for key, value in values.items() if value != getattr(plain, key))


def _check_that_a_step_fits(timeline: Timeline) -> None:
    schedule = timeline.schedule
    largest = max(size for _, size in schedule.batch_sizes)
    if schedule.last_batch == "drop" and largest > schedule.samples_per_epoch:
        key = "batch_size_schedule's size " if len(schedule.batch_sizes) > 1 else "global_batch_size="
        raise NoStepFitsError(
            f"data.{key}{largest} is more than the {schedule.samples_per_epoch} samples of an epoch, so "
            "last_batch=drop would drop them all. Use a smaller batch, or data.last_batch=pad or carry."
        )
