"""The steps that one loader yields: the rest of an epoch, or one validation run."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any

from aligner_data.errors import ResumeError
from aligner_data.loaders.planner import Plan, Planner
from aligner_data.loaders.ranks import compare_with_first_rank
from aligner_data.loaders.run import Run
from aligner_data.order.budget import TokenBudget
from aligner_data.order.state import DataState
from aligner_data.order.steps import Step, validation_steps
from aligner_data.order.timeline import Timeline
from aligner_data.order.token_steps import TokenValidation

# A state, or a function that gives the trainer's current one.
Position = DataState | Callable[[], DataState]


class LoaderSteps(ABC):
    """A view of a run from a position. Its attributes hold for the state given, or else for a new run's first."""

    count: int
    total_samples: int
    global_batch_size: int | None  # None if steps are counted in tokens
    last_batch: str

    def __init__(self, run: Run, position: Position) -> None:
        self.run, self._position = run, position

    def state(self) -> DataState:
        """The state to start from. If the position is a function, each call asks it."""
        if self.run.is_replaced:
            raise ResumeError(
                "This loader was built before data.restore opened the data again under the saved run's rules. Build "
                "your loaders after restore, or name the rules ahead, as with data.rules_version=1."
            )
        return self.run.own(self._position()) if callable(self._position) else self._position

    @property
    def planner(self) -> Planner:
        """The run's own, also if these steps come from an older pickle."""
        return self.run.planner

    def consumed_samples(self) -> int:
        """The samples before the first of these steps."""
        return 0

    @abstractmethod
    def plans(self, state: DataState) -> Iterator[Plan]:
        """This rank's part of each step."""


class TrainingSteps(LoaderSteps):
    """From the state to the end of its epoch."""

    def __init__(self, run: Run, position: Position) -> None:
        super().__init__(run, position)
        timeline = Timeline(known_state(run, position))
        self.global_batch_size = timeline.batch_size
        self.total_samples, self.last_batch = timeline.schedule.samples_per_epoch, timeline.schedule.last_batch

    @cached_property
    def count(self) -> int:  # type: ignore[override]
        state = known_state(self.run, self._position)
        return self.run.timeline(state).steps_left_in_epoch if state.step else self.run.total_steps(1, state)

    def consumed_samples(self) -> int:
        return self.state().consumed_samples

    def plans(self, state: DataState) -> Iterator[Plan]:
        compare_with_first_rank(self.run)
        return self.planner.plans(self.run.timeline(state).steps(), self.run.split_of(state).training)


class ValidationSteps(LoaderSteps):
    """The state's next run over the validation set `name`, which has `total_samples`."""

    last_batch = "pad"
    _budget: TokenBudget | None = None

    def __init__(self, run: Run, position: Position, name: str, total_samples: int) -> None:
        super().__init__(run, position)
        self._budget = None if run.config.validation_global_batch_size else run.budget
        self.global_batch_size = None if self._budget else run.validation_batch_size
        self._name, self.total_samples = name, total_samples
        self.count, _ = self._steps(known_state(run, position))

    @property
    def planner(self) -> Planner:
        return self.run.validation_planner

    def plans(self, state: DataState) -> Iterator[Plan]:
        chosen = self.run.split_of(state).validation.get(self._name)
        count, steps = self._steps(state) if chosen else (0, iter(()))
        if count != self.count:
            warnings.warn(
                f"This run began on an earlier version of the data, so it validates in {count} steps, and this "
                f"loader's len says {self.count}. For a true len, build the loader from the state, not a function.",
                stacklevel=2,
            )
        return self.planner.plans(steps, chosen) if chosen else iter(())

    def _steps(self, state: DataState) -> tuple[int, Iterator[Step]]:
        """How many steps the state's next run has, and those steps."""
        split, size = self.run.split_of(state), self.run.validation_batch_size
        chosen = split.validation[self._name]
        order: dict[str, Any] = {"name": self._name, "rows": len(chosen), "seed": state.seed}
        order["mode"] = self.run.config.validation_shuffle
        if self._budget:
            cut = TokenValidation(**order, budget=self._budget, lengths=split.lengths_of(chosen))
            count = self._limited(len(cut))
            return count, cut.steps(count, state.validation_runs)
        count = self._limited(-(-len(chosen) // size))
        rows = min(len(chosen), count * size)
        return count, validation_steps(**order, rows_per_run=rows, batch_size=size, run=state.validation_runs)

    def _limited(self, steps: int) -> int:
        limit = self.run.config.limit_val_batches
        return min(steps, limit if isinstance(limit, int) else max(1, int(steps * Fraction(str(limit)))))


def known_state(run: Run, position: Position) -> DataState:
    """The state that a loader's length is taken from. A function is not asked before an iteration starts."""
    return run.start if callable(position) else run.own(position)
