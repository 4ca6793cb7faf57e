"""`DataModule`: from a config to loaders that are pure functions of the trainer's state."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import Any

from omegaconf import DictConfig
from torch.utils.data import DataLoader

from aligner_data.batching.batch import Batch
from aligner_data.config import DataConfig
from aligner_data.config.check import check_config, schedule_of
from aligner_data.config.sources import hold_out
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.division import Division, divide
from aligner_data.errors import ConfigError, DataError, NoStepFitsError, ResumeError, suggest
from aligner_data.loaders.planner import Planner
from aligner_data.loaders.pool import Plan, Selection
from aligner_data.loaders.step_loader import StepLoader, StepSampler
from aligner_data.order.blend import Blend, Mix
from aligner_data.order.pace import Pace
from aligner_data.order.resume import differences, hold_out_risks, resume
from aligner_data.order.state import DataState, read_state
from aligner_data.order.steps import Step, training_steps, validation_steps
from aligner_data.samplers.megatron import check_divisible, whole_number
from aligner_data.topology import Topology

logger = logging.getLogger("aligner_data")

Position = DataState | Callable[[], DataState]


class DataModule:
    """Builds loaders and states. It keeps no position, so every method gives the same result each time.

    Attributes:
        config: the checked `DataConfig`, with absolute paths.
        tokenizer: the Hugging Face tokenizer; None if only torch Datasets are read and none is named.
    """

    def __init__(
        self, *, topology: Topology | None = None, collate_fn: Callable[[list[Any]], Any] | None = None, **keys: Any
    ) -> None:
        """Takes the keys of the `data` node, as `hydra.utils.instantiate` passes them."""
        self.config = config = check_config(keys)
        # instantiate turns a dataclass among its keywords into a config node.
        topology = Topology(**topology) if isinstance(topology, DictConfig | dict) else topology or Topology.detect()
        if not isinstance(topology, Topology):
            raise ConfigError(f"topology={topology!r} is not a Topology. Pass Topology(dp_rank=..., dp_size=...).")
        self._validation_batch_size = config.validation_global_batch_size or config.global_batch_size
        validation_micro_batch_size = config.validation_micro_batch_size or config.micro_batch_size
        self._check_batch_sizes(topology.dp_size, validation_micro_batch_size)
        self._corpus = Corpus(config, topology, collate_fn)
        self.tokenizer: Any = self._corpus.tokenizer
        self._planner = Planner(
            pool=self._corpus.pool,
            rank=topology.dp_rank,
            ranks=topology.dp_size,
            micro_batch_size=config.micro_batch_size,
            balance=config.balance,
            samples_per_prompt=config.samples_per_prompt,
        )
        self._validation_planner = replace(self._planner, micro_batch_size=validation_micro_batch_size)
        self._divisions: dict[tuple[str | None, ...], Division] = {}
        self._initial = self._division_of(None).start
        self._warn_of_lost_rows()

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, Any] | DataConfig,
        *,
        topology: Topology | None = None,
        tokenizer: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> "DataModule":
        """`config` is the `data` node. `tokenizer` replaces the config's, and `collate_fn` is for a torch Dataset."""
        keys = check_config(config).to_dict()
        if tokenizer is not None:
            keys["tokenizer"] = tokenizer
        return cls(topology=topology, collate_fn=collate_fn, **keys)

    def initial_state(self) -> DataState:
        """The state before the first step."""
        return self._initial

    def restore(self, mapping: Mapping[str, Any]) -> DataState:
        """The state that `to_dict` saved, checked against this data. An accepted change is recorded in it."""
        saved = read_state(mapping)
        today = self._division_of(saved).start
        state = resume(saved, today, accept_changes=self.config.on_change == "continue")
        if state is not saved:
            logger.warning("Resuming after step %d with changes: %s.", state.step, "; ".join(state._changes[-1].what))
            for risk in hold_out_risks(saved, today):
                logger.warning(risk)
        return state

    def state_from_consumed_samples(self, n: int) -> DataState:
        """The state of a run of this configuration, never changed, after `n` real samples over all ranks."""
        return self._initial._at(self._initial._changes[0].pace.at_consumed(whole_number("consumed_samples", n)))

    def skip(self, state: DataState, steps: int = 1) -> DataState:
        """The state that `steps` calls of `advance` would give. It takes constant time and reads no row."""
        change = self._own(state)._changes[-1]
        at = change.pace.after(state._progress, whole_number("steps", steps))
        if change.draw_at(at) >= 2**62:
            raise ConfigError(f"Step {at.step + 1} lies past the order's last sample, number 2^62. Use an earlier one.")
        return state._at(at)

    @property
    def steps_per_epoch(self) -> int:
        """The steps of epoch 0."""
        return self.total_steps(1)

    def total_steps(self, epochs: int, state: DataState | None = None) -> int:
        """The steps of a whole run of `epochs` epochs, following the changes that `state` has recorded."""
        epochs, changes = (
            whole_number("epochs", epochs),
            (self._initial if state is None else self._own(state))._changes,
        )
        ends = [change.pace.start_of_epoch(change.at, epochs).step for change in changes]
        in_time = (end for end, (_, later) in zip(ends, pairwise(changes), strict=False) if end <= later.at.step)
        return next(in_time, ends[-1])

    def train_dataloader(self, state: Position) -> DataLoader[Batch]:
        """The steps from `state` to the end of its epoch.

        If `state` is a function, each iteration calls it as it starts, and `len` is `steps_per_epoch`.
        """

        def plans(start: DataState) -> Iterator[Plan]:
            steps, rows = self._steps_from(start)
            return (self._planner.plan(step, rows) for step in steps)

        known = self._initial if callable(state) else self._own(state)
        pace = known._changes[-1].pace
        return self._loader(
            state,
            plans=plans,
            steps=pace.steps_left_in_epoch(known._progress),
            training=True,
            planner=self._planner,
            total_samples=pace.samples_per_epoch,
            global_batch_size=pace.batch_size(known._progress),
            last_batch=pace.last_batch,
        )

    def validation_dataloaders(self, state: Position) -> dict[str, DataLoader[Batch]]:
        """A loader for each validation set, in the order of the state's next run. Empty if there is no validation."""
        known = self._initial if callable(state) else self._own(state)
        sets = self._division_of(known).validation if self.config.limit_val_batches else {}
        return {name: self._validation_loader(state, name, rows) for name, rows in sets.items()}

    def report(self) -> dict[str, dict[str, Any]]:
        """By source: `rows`, `kept` (of which `cut` and `held_out`), `dropped` by reason, `notes` and `locations`."""
        held = {name: len(split.held) for name, split in self._division_of(None).splits.items()}
        return {name: {**rows.report(), "held_out": held.get(name, 0)} for name, rows in self._corpus.rows.items()}

    def batch_of(self, sample_ids: Iterable[Sequence[Any]]) -> Batch:
        """A batch on this rank whose `sample_ids` are exactly these (source, row) pairs. It is not a step."""
        sources, pool, indices, kinds = self._corpus.rows, self._corpus.pool, [], set()
        for sample_id in sample_ids:
            try:
                name, row = sample_id
            except (TypeError, ValueError):
                raise DataError(f"{sample_id!r} is not a (source, row) pair. Use a batch's sample_ids.") from None
            if name not in sources:
                raise DataError(f"There is no source {name}. {suggest(name, sources)}")
            if (index := sources[name].index_of(whole_number("row", row))) is None:
                raise DataError(f"Source {name} has no kept row {row}. Use an id from a batch of this configuration.")
            indices.append(pool.first_index[name] + index)
            kinds.add(type(sources[name]))
        if len(kinds) > 1:
            raise DataError("A torch Dataset's items and tokenized rows cannot share a batch. Fetch them separately.")
        return pool.__getitems__(self._planner.plan_rows(indices))

    def _check_batch_sizes(self, ranks: int, validation_micro_batch_size: int) -> None:
        config = self.config
        if config.pack_to:
            return  # packing deals single samples, so any size suits any number of ranks
        scheduled = {start for start, _ in config.batch_size_schedule or ()}
        for start, size in schedule_of(config):
            key = (
                f"data.batch_size_schedule: at {start} samples, size"
                if start in scheduled
                else "data.global_batch_size"
            )
            check_divisible(key, size, "micro_batch_size", config.micro_batch_size, ranks)
        if hold_out(config) or not isinstance(config.validation, int | float | None) or config.validation_sets:
            key, micro_key = "data.validation_global_batch_size", "validation_micro_batch_size"
            check_divisible(key, self._validation_batch_size, micro_key, validation_micro_batch_size, ranks)

    def _division_of(self, state: DataState | None) -> Division:
        """The rows as this state's run divides them, or as a new run does."""
        sources = state._sources if state else {}
        cutoffs = tuple(sources.get(spec.name, {}).get("cutoff") for spec in self._corpus.training)
        if cutoffs not in self._divisions:
            division = divide(self._corpus, sources)
            _check_that_a_step_fits(division.start._changes[0].pace)
            own_cutoffs = tuple(split.cutoff for split in division.splits.values())
            self._divisions[cutoffs] = self._divisions.setdefault(own_cutoffs, division)
        return self._divisions[cutoffs]

    def _steps_from(self, state: DataState) -> tuple[Iterator[Step], Selection]:
        """The steps to the end of the state's epoch, and the rows that their indices count through."""
        blend = _blend(state._changes[-1].mix, state.seed, self.config.shuffle)
        return training_steps(state, blend), self._division_of(state).training

    def _warn_of_lost_rows(self) -> None:
        pace, rows = self._initial._changes[0].pace, len(self._division_of(None).training)
        lost = pace.samples_per_epoch % pace.schedule[-1][1]
        if lost and pace.last_batch == "drop" and not self.config.shuffle:
            warnings.warn(
                f"With data.shuffle=false, last_batch=drop loses the same rows again and again: the last {lost} of "
                f"each epoch over {rows} rows. Set data.last_batch=pad or carry to train on them.",
                stacklevel=3,
            )

    def _own(self, state: DataState) -> DataState:
        """`state`, if it describes this data. Otherwise its indices would silently name other rows."""
        if not isinstance(state, DataState):
            raise ConfigError(
                f"The position is a {type(state).__name__}, not a DataState. Get one from data.initial_state(), "
                "data.restore(saved) or data.state_from_consumed_samples(n)."
            )
        if found := differences(state, self._division_of(state).start):
            raise ResumeError(
                f"This state belongs to another configuration: {'; '.join(each.text for each in found)}. Carry it "
                "over with data.restore(state.to_dict())."
            )
        return state

    def _validation_loader(self, state: Position, name: str, rows: Selection) -> DataLoader[Batch]:
        size, limit = self._validation_batch_size, self.config.limit_val_batches

        def steps_for(count: int) -> int:
            steps = -(-count // size)
            return min(steps, limit if isinstance(limit, int) else max(1, int(steps * Fraction(str(limit)))))

        def plans(start: DataState) -> Iterator[Plan]:
            chosen = self._division_of(start).validation.get(name)
            steps, promised = steps_for(len(chosen)) if chosen else 0, steps_for(len(rows))
            if steps != promised:
                warnings.warn(
                    f"This run began on an earlier version of the data, so it validates in {steps} steps, and this "
                    f"loader's len says {promised}. For a true len, build the loader from the state, not a function.",
                    stacklevel=2,
                )
            if not chosen:
                return iter(())
            run = validation_steps(
                name=name,
                rows=len(chosen),
                rows_per_run=min(len(chosen), steps * size),
                batch_size=size,
                mode=self.config.validation_shuffle,
                seed=start.seed,
                run=start.validation_runs,
            )
            return (self._validation_planner.plan(step, chosen) for step in run)

        return self._loader(
            state,
            plans=plans,
            steps=steps_for(len(rows)),
            training=False,
            planner=self._validation_planner,
            total_samples=len(rows),
            global_batch_size=size,
            last_batch="pad",
        )

    def _loader(self, state: Position, **sampler_options: Any) -> DataLoader[Batch]:
        def current() -> DataState:
            return self._own(state()) if callable(state) else state

        sampler = StepSampler(state=current, seed=self.config.seed, **sampler_options)
        return StepLoader(sampler, num_workers=self.config.num_workers, pin_memory=self.config.pin_memory)


def _check_that_a_step_fits(pace: Pace) -> None:
    largest = max(size for _, size in pace.schedule)
    if pace.last_batch == "drop" and largest > pace.samples_per_epoch:
        key = "batch_size_schedule's size " if len(pace.schedule) > 1 else "global_batch_size="
        raise NoStepFitsError(
            f"data.{key}{largest} is more than the {pace.samples_per_epoch} samples of an epoch, so last_batch=drop "
            "would drop them all. Use a smaller batch, or data.last_batch=pad or carry."
        )


@functools.lru_cache(maxsize=4)
def _blend(mix: Mix, seed: int, shuffle: bool) -> Blend:
    return Blend(mix, seed=seed, shuffle=shuffle)
