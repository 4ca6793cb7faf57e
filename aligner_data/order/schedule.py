"""How the stream is cut into steps and epochs. Every jump takes one round for each batch size, however long."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from aligner_data.errors import ConfigError
from aligner_data.order.budget import TokenBudget


class Progress(NamedTuple):
    """A place between two steps."""

    step: int = 0
    consumed_samples: int = 0
    epoch: int = 0
    offset: int = 0  # draws into the epoch


@dataclass(frozen=True, slots=True)
class StepSchedule:
    """`batch_sizes` holds (consumed samples, global batch size), ascending from 0. Under `drop` each size must fit.

    With a `budget` the one size is 1, so that the methods count single draws, and `TokenTimeline` counts the steps.
    """

    batch_sizes: tuple[tuple[int, int], ...]
    last_batch: str
    samples_per_epoch: int
    budget: TokenBudget | None = None

    def batch_size(self, at: Progress) -> int:
        """The global batch size of the step that starts at `at`, filler included."""
        last_start, last_size = self.batch_sizes[-1]
        return last_size if at.consumed_samples >= last_start else self.batch_sizes[self._stage(at)][1]

    def real_samples(self, at: Progress) -> int:
        """The draws of the step that starts at `at`."""
        size = self.batch_size(at)
        return min(size, self.samples_per_epoch - at.offset) if self.last_batch == "pad" else size

    def equal_steps(self, at: Progress) -> int:
        """How many steps from `at` on are in its epoch and have the size and the real samples of the first."""
        stage, size, left = self._stage(at), self.batch_size(at), self.samples_per_epoch - at.offset
        steps = -(-left // size) if self.last_batch == "carry" else max(1, left // size)
        if stage + 1 < len(self.batch_sizes):
            return min(steps, self._steps_to_consume(at, size, self.batch_sizes[stage + 1][0]))
        return steps

    def settle(self, at: Progress) -> Progress:
        """Roll over to the next epoch if this one has no step left."""
        if self.last_batch == "carry":
            epochs, offset = divmod(at.offset, self.samples_per_epoch)
            return Progress(at.step, at.consumed_samples, at.epoch + epochs, offset)
        if self._steps_in(self.samples_per_epoch - at.offset, self.batch_size(at)) < 1:
            return Progress(at.step, at.consumed_samples, at.epoch + 1, 0)
        return at

    def after_one(self, at: Progress) -> Progress:
        """The place one step later."""
        samples = self.real_samples(at)
        return self.settle(Progress(at.step + 1, at.consumed_samples + samples, at.epoch, at.offset + samples))

    def after(self, at: Progress, steps: int) -> Progress:
        """The place `steps` steps later."""
        goal = at.step + steps
        return self._walk(at, lambda here, _size: goal - here.step)

    def start_of_epoch(self, at: Progress, epoch: int) -> Progress:
        """The first place from `at` on that is in `epoch` or a later one."""
        return self._walk(at, lambda here, size: self._steps_to_epoch(here, size, epoch))

    def steps_left_in_epoch(self, at: Progress) -> int:
        """Always at least one."""
        return self.start_of_epoch(at, at.epoch + 1).step - at.step

    def draws_between(self, start: Progress, stop: Progress) -> int:
        """The draws from one place to another, with those that `drop` passes over."""
        return (stop.epoch - start.epoch) * self.samples_per_epoch + stop.offset - start.offset

    def reaching(self, at: Progress, consumed_samples: int) -> Progress:
        """The first place from `at` on with at least this many consumed samples."""
        return self._walk(at, lambda here, size: self._steps_to_consume(here, size, consumed_samples))

    def at_consumed(self, consumed_samples: int) -> Progress:
        """The place where a run from the start has consumed exactly this many samples."""
        found = self.reaching(Progress(), consumed_samples)
        if found.consumed_samples != consumed_samples:
            before = self.after(Progress(), found.step - 1)
            raise ConfigError(
                f"consumed_samples={consumed_samples} is not the end of a step, so no run gets there with a global "
                f"batch size of {self.batch_size(before)} and {self.samples_per_epoch} samples an epoch. Use "
                f"{before.consumed_samples} or {found.consumed_samples}. Count real samples over all ranks; only a "
                "DataState survives a change of batch size."
            )
        return found

    def _stage(self, at: Progress) -> int:
        return bisect_right(self.batch_sizes, at.consumed_samples, key=lambda stage: stage[0]) - 1

    def _walk(self, at: Progress, steps_needed: Callable[[Progress, int], int]) -> Progress:
        """Jump from one batch size to the next until no step is needed."""
        while True:
            stage = self._stage(at)
            size = self.batch_sizes[stage][1]
            steps = steps_needed(at, size)
            if steps <= 0:
                return at
            if stage + 1 < len(self.batch_sizes):
                steps = min(steps, self._steps_to_consume(at, size, self.batch_sizes[stage + 1][0]))
            # Settling comes after the jump, because it is the next step's size that must fit.
            at = self.settle(self._jump(at, size, steps))

    def _steps_in(self, draws: int, size: int) -> int:
        return draws // size if self.last_batch == "drop" else -(-draws // size)

    def _jump(self, at: Progress, size: int, steps: int) -> Progress:
        """Take steps of one size, and stay in the epoch of the last."""
        total = self.samples_per_epoch
        epochs, offset = 0, at.offset + steps * size
        beyond = steps - self._steps_in(total - at.offset, size)
        if self.last_batch != "carry" and beyond > 0:
            whole_epochs, earlier_steps = divmod(beyond - 1, self._steps_in(total, size))
            epochs, offset = whole_epochs + 1, (earlier_steps + 1) * size
        consumed = steps * size
        if self.last_batch == "pad":
            offset = min(offset, total)
            consumed = epochs * total + offset - at.offset
        return Progress(at.step + steps, at.consumed_samples + consumed, at.epoch + epochs, offset)

    def _steps_to_consume(self, at: Progress, size: int, consumed_samples: int) -> int:
        wanted, left = consumed_samples - at.consumed_samples, self.samples_per_epoch - at.offset
        if self.last_batch != "pad" or wanted <= left:
            return -(-wanted // size)
        epochs, rest = divmod(wanted - left, self.samples_per_epoch)
        return self._steps_to_epoch(at, size, at.epoch + 1 + epochs) + self._steps_in(rest, size)

    def _steps_to_epoch(self, at: Progress, size: int, epoch: int) -> int:
        total, epochs = self.samples_per_epoch, epoch - at.epoch
        if epochs <= 0:
            return 0
        if self.last_batch == "carry":
            return self._steps_in(epochs * total - at.offset, size)
        return self._steps_in(total - at.offset, size) + (epochs - 1) * self._steps_in(total, size)
