"""`DataModule`: from a config to loaders that are pure functions of the trainer's state."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from omegaconf import DictConfig
from torch.utils.data import DataLoader

from aligner_data.batching.batch import Batch
from aligner_data.config import DataConfig
from aligner_data.config.check import check_config
from aligner_data.config.schema import RULES_VERSION
from aligner_data.errors import AlignerDataError, ConfigError
from aligner_data.loaders.chosen import batch_of
from aligner_data.loaders.ranks import check_ranks
from aligner_data.loaders.run import Run
from aligner_data.loaders.step_loader import StepLoader, StepSampler
from aligner_data.loaders.steps import LoaderSteps, Position, TrainingSteps, ValidationSteps, known_state
from aligner_data.order.state import DataState
from aligner_data.order.stored import read_state
from aligner_data.sampling.arguments import whole_number
from aligner_data.topology import Topology

logger = logging.getLogger("aligner_data")


class DataModule:
    """Builds loaders and states. It keeps no position, so every method gives the same result each time.

    Making one tokenizes whatever the cache lacks. It can be pickled: the pickle names the cache and holds no tokens.

    Args:
        topology: This process's data- and context-parallel ranks. By default they are detected.
        collate_fn: Makes a micro-batch of the items of a torch Dataset. It does not apply to other sources.
        **keys: The keys of the `data` node, as `hydra.utils.instantiate` passes them. docs/config.md lists them.

    Attributes:
        config: The checked `DataConfig`, with absolute paths and the values in force. After `restore`, those of the
            saved run.

    Raises:
        ConfigError: A key has a value that cannot work.
        DataError: A file, a row or the cache cannot be read.

    Example:
        >>> data = DataModule.from_config({"train": "builtin:sft", "tokenizer": "builtin"})
        >>> state = data.initial_state()
        >>> for batch in data.train_dataloader(state):
        ...     state = state.advance(batch)
    """

    def __init__(
        self, *, topology: Topology | None = None, collate_fn: Callable[[list[Any]], Any] | None = None, **keys: Any
    ) -> None:
        config = check_config(keys)
        # instantiate turns a dataclass among its keywords into a config node.
        topology = Topology(**topology) if isinstance(topology, DictConfig | dict) else topology or Topology.detect()
        if not isinstance(topology, Topology):
            raise ConfigError(f"topology={topology!r} is not a Topology. Pass Topology(dp_rank=..., dp_size=...).")
        self.__setstate__(Run(config, topology, collate_fn))

    def __getstate__(self) -> Run:
        return self._run

    def __setstate__(self, run: Run) -> None:
        self._run, self.config, self._has_restored = run, run.config, False
        vars(self).pop("tokenizer", None)
        run.layout.import_dependencies()

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, Any] | DataConfig,
        *,
        topology: Topology | None = None,
        tokenizer: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> "DataModule":
        """Open the data that a config describes.

        Args:
            config: The `data` node, as a dict, a `DictConfig` or a `DataConfig`.
            topology: This process's data- and context-parallel ranks. By default they are detected, so create the
                process group first.
            tokenizer: A transformers tokenizer to use in place of the config's. It is never changed.
            collate_fn: Makes a micro-batch of the items of a torch Dataset. It does not apply to other sources.

        Returns:
            The module, with every source tokenized and checked.

        Raises:
            ConfigError: A key has a value that cannot work.
            DataError: A file, a row or the cache cannot be read.
        """
        keys = check_config(config).to_dict()
        if tokenizer is not None:
            keys |= {"tokenizer": tokenizer, "tokenizer_kwargs": None}
        return cls(topology=topology, collate_fn=collate_fn, **keys)

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, with the chat template that the data was rendered with.

        It is loaded on first use. It is None if only torch Datasets are read and the config names no tokenizer.
        """
        tokenizer = self._run.corpus.tokenizer
        return tokenizer and tokenizer.with_template(self.config.chat_template)

    def initial_state(self) -> DataState:
        """Give the state before a new run's first step.

        Returns:
            The state at step 0.
        """
        return self._run.start

    def restore(self, mapping: Mapping[str, Any]) -> DataState:
        """Read a saved state, and check it against this data.

        If the run began under other rules, the data is opened again under those. From then on the module describes the
        saved run, and its older loaders raise.

        Args:
            mapping: What `DataState.to_dict` returned.

        Returns:
            The state to go on from. A change that was accepted, such as another batch size, is recorded in it.

        Raises:
            ResumeError: The mapping is damaged, or the data has changed in a way that `on_change` does not accept,
                or the program has read a number of steps that differs under the saved run's rules.
        """
        saved = read_state(mapping)
        run = self._run.under_rules_of(saved)
        state = run.resume(saved)
        self._follow(run)
        return state

    def state_from_consumed_samples(self, n: int) -> DataState:
        """Work out a state from a count, for a trainer that saves nothing else.

        It assumes that the config has never changed, and cannot check that. Nor can a count say which rules it was
        counted under, so for any `n` above 0 the config must set `rules_version`.

        Args:
            n: The real samples that were trained on, over all ranks.

        Returns:
            The state after those samples.

        Raises:
            ConfigError: No step ends at `n` samples, or `rules_version` is not set.
        """
        if (n := whole_number("consumed_samples", n)) and self._run.corpus.given.rules_version is None:
            raise ConfigError(
                f"A bare count of {n} samples does not say which rules it was counted under. Set data.rules_version=2 "
                "for a run that began with aligner-data 0.2, or data.rules_version=1 for an older one."
            )
        return self._run.timeline(self._run.start).at_consumed(n)

    def skip(self, state: DataState, steps: int = 1) -> DataState:
        """Pass over steps without loading them. It takes the same time for any number.

        Under `global_batch_tokens` it reads the lengths of each epoch that it enters, unless the cache has its index.

        Args:
            state: Where to start.
            steps: How many steps to pass over.

        Returns:
            The state that so many calls of `advance` would give.

        Raises:
            ResumeError: The state belongs to another configuration.
        """
        run = self._run_of(state)
        return run.timeline(run.own(state)).skip(whole_number("steps", steps))

    def exclude(self, state: DataState, sample_ids: Iterable[Sequence[Any] | None]) -> DataState:
        """Take rows out of the run for good, with all their parts. They stay out when the files change later.

        Steps stay full and epochs get shorter. Every rank must pass the same ids, and then build a new loader.

        Args:
            state: The run's current state, after `advance`.
            sample_ids: (source, row) pairs, such as a batch's `global_sample_ids`. Filler, and a row that is not
                trained on anyway, are passed over.

        Returns:
            The state in which those rows are never drawn again. If they were the rest of the epoch, it is in the next.

        Raises:
            DataError: An id names no row of a source to train on.
            ConfigError: Too few rows would be left for a step.
            ResumeError: The state belongs to another configuration.
        """
        return self._run_of(state).exclude(state, sample_ids)

    def check_ranks(self, state: DataState) -> None:
        """Check that all ranks read one stream, and that together they cover each step.

        This is one collective over the default process group, so every process must call it. Without a group it does
        nothing. Call it once at each start, after `restore`. Without it, only other seeds and settings are noticed.

        Args:
            state: The state that this rank is about to train from.

        Raises:
            ConfigError: On every rank, if they disagree on the data, the settings, the batch sizes or the position, or
                if their data-parallel ranks do not cover the step. The message says what differs, and where.
        """
        with suppress(AlignerDataError):  # a rank that raised here, alone, would leave the others waiting
            self._run_of(state)
        check_ranks(self._run, state)
        self._run.own(state)

    @property
    def steps_per_epoch(self) -> int:
        """The steps of epoch 0."""
        return self.total_steps(1)

    def total_steps(self, epochs: int, state: DataState | None = None) -> int:
        """Count the steps of a whole run, as a learning-rate schedule needs.

        Args:
            epochs: The length of the run.
            state: The run's current state, so that the changes it has recorded are followed. The default is a new run.

        Returns:
            The steps from the very start to the end of the last epoch.

        Raises:
            ResumeError: The state belongs to another configuration.
        """
        return self._run_of(state).total_steps(whole_number("epochs", epochs), state)

    def train_dataloader(self, state: Position) -> DataLoader[Batch]:
        """Make a loader of the steps from a state to the end of its epoch.

        Args:
            state: Where to start. It may be a function that returns the trainer's current state: each iteration then
                calls it as it starts, and the loader's `len` is `steps_per_epoch`.

        Returns:
            A `DataLoader` that yields this rank's `Batch` of each step. Iterating over it changes nothing.

        Raises:
            ResumeError: The state belongs to another configuration.
        """
        return self._loader(TrainingSteps(self._run_of(state), state))

    def validation_dataloaders(self, state: Position) -> dict[str, DataLoader[Batch]]:
        """Make the loaders of the next validation run. After the run, call `state.advance_validation()`.

        Args:
            state: Decides the order of the run. It may be a function that returns the trainer's current state.

        Returns:
            A loader for each validation set, by name. The dict is empty if there is no validation.

        Raises:
            ResumeError: The state belongs to another configuration.
        """
        run = self._run_of(state)
        sets = run.split_of(known_state(run, state)).validation
        return {
            name: self._loader(ValidationSteps(run, state, name, len(samples)))
            for name, samples in sets.items()
            if self.config.limit_val_batches
        }

    def report(self) -> dict[str, dict[str, Any]]:
        """Say what became of every row.

        Returns:
            A dict for each source. `rows` is `kept` plus all the counts in `dropped`, whose first places are in
            `locations`. Of the kept rows, `cut` were truncated and `held_out` are for validation. They give `samples`,
            `tokens` and `loss_tokens`. `dropped_parts` counts lost samples of kept rows, `notes` counts rows that you
            should know about, and `unused_columns` lists what the schema did not read.
        """
        return self._run.report()

    def batch_of(
        self,
        sample_ids: Iterable[Sequence[Any]],
        *,
        parts: Iterable[int] | None = None,
        group_ids: Iterable[int] | None = None,
    ) -> Batch:
        """Fetch exactly these samples on this rank, as a replay buffer needs. The result is not a step of the run.

        Args:
            sample_ids: (source, row) pairs, such as a batch's `sample_ids`.
            parts: For each id, which of its row's samples is meant, as in a batch's `sample_parts`. It may be left out
                if every row has one.
            group_ids: For each id, the group that it should have, as in a batch's `group_ids`. By default groups count
                from 0, and adjacent repeats, up to `samples_per_prompt`, share one.

        Returns:
            A batch whose `sample_ids` are these, in this order.

        Raises:
            DataError: An id or a part names no kept sample, or a row has several and `parts` is not given.
        """
        return batch_of(self._run, sample_ids, parts, group_ids)

    @property
    def _images(self) -> Any:
        """For our own adapters: what adds the images to the micro-batches, if any row has one."""
        return self._run.pool.images if self._run.corpus.has_images else None

    def _run_of(self, state: object) -> Run:
        """An unpickled state needs no `restore` if the data is the same, so the first one brings its rules along."""
        if isinstance(state, DataState) and state.rules_version == 1 and not self._has_restored:
            run = self._run.under_rules_of(state)
            if run is not self._run:
                run.own(state)
                self._follow(run)
        return self._run

    def _follow(self, run: Run) -> None:
        if run is not self._run:
            self._run.is_replaced = True
            self.__setstate__(run)
        if run.config.rules_version == 1 and not self._has_restored:
            kept = ", ".join(run.values_unlike(RULES_VERSION))
            logger.warning("This run keeps its rules, in place of a new run's defaults: %s.", kept)
        self._has_restored = True

    def _loader(self, steps: LoaderSteps) -> DataLoader[Batch]:
        return StepLoader(StepSampler(steps), self.config.num_workers or 0, self.config.pin_memory)
