"""Deals a loader's whole batches to the ranks, and turns a count of samples into an epoch and a step."""

from collections.abc import Iterator
from itertools import count, cycle, islice
from typing import Any, NamedTuple

from aligner_data.errors import ConfigError, DataError
from aligner_data.sampling.distribute.epochs import Epochs
from aligner_data.topology import Topology


class EpochStep(NamedTuple):
    """An epoch, and the steps taken within it."""

    epoch: int
    step: int


class EpochSize(NamedTuple):
    """An epoch over all ranks."""

    steps: int
    real_samples: int
    repeated_samples: int


class Steps:
    """A step is one batch for each rank. The epoch's first batches come again to fill up its last step."""

    def __init__(self, epochs: Epochs, topology: Topology) -> None:
        self.epochs, self._rank, self._ranks = epochs, topology.dp_rank, topology.dp_size
        self._measured: dict[int, EpochSize] = {}

    def share(self, start: EpochStep) -> Iterator[list[Any]]:
        """This rank's batches for the rest of an epoch."""
        for batches in self._real_batches(start):
            if self._rank >= len(batches):
                batches += self._repeats(start.epoch, self._ranks - len(batches))
            yield batches[self._rank]

    def size(self, epoch: int) -> EpochSize:
        """Measure an epoch, by arithmetic where the length and the batch size are known, or else by reading it once."""
        samples, batch_size = self.epochs.samples, self.epochs.batch_size
        if samples is not None and batch_size is not None:
            batches = -(-samples // batch_size)
            passes, rest = divmod(-batches % self._ranks, batches)
            return EpochSize(-(-batches // self._ranks), samples, passes * samples + rest * batch_size)
        if epoch not in self._measured:
            for _ in self._step_sizes(epoch):
                pass
        return self._measured[epoch]

    def position(self, consumed_samples: int) -> EpochStep:
        """Turn a count of samples into a step."""
        samples, batch_size = self.epochs.samples, self.epochs.batch_size
        if samples is not None and batch_size is not None:
            epoch, offset = divmod(consumed_samples, samples)
            step, excess = divmod(offset, batch_size * self._ranks)
            position, before = EpochStep(epoch, step), consumed_samples - excess
        else:
            position, before = self._walk(samples=consumed_samples)
        if before != consumed_samples:
            raise ConfigError(
                f"consumed_samples={consumed_samples} falls inside a step of this loader on {self._ranks} ranks; that "
                f"step starts at {before}. Count real samples only, as consumed_samples_after(steps) does, and keep "
                "batch_size x ranks as it was in the saved run."
            )
        return position

    def consumed_samples_after(self, steps: int) -> int:
        """Turn a count of steps into one of samples."""
        samples, batch_size = self.epochs.samples, self.epochs.batch_size
        if samples is None or batch_size is None:
            return self._walk(steps=steps)[1]
        epoch, step = divmod(steps, self.size(0).steps)
        return epoch * samples + step * batch_size * self._ranks

    def _walk(self, *, samples: float = float("inf"), steps: float = float("inf")) -> tuple[EpochStep, int]:
        """The last position within both limits, and the samples before it, for epochs whose size needs reading."""
        consumed = 0
        for epoch in count():
            known = self._measured.get(epoch)
            if known and known.steps <= steps and consumed + known.real_samples <= samples:
                consumed, steps = consumed + known.real_samples, steps - known.steps
                continue
            if consumed == samples or not steps:
                break
            for step, size in enumerate(self._step_sizes(epoch)):
                if consumed + size > samples or not steps:
                    return EpochStep(epoch, step), consumed
                consumed, steps = consumed + size, steps - 1
        return EpochStep(epoch, 0), consumed

    def _step_sizes(self, epoch: int) -> Iterator[int]:
        """The real samples of each step. An epoch that is read to its end is remembered."""
        steps = samples = missing = 0
        for batches in self._real_batches(EpochStep(epoch, 0)):
            size = sum(map(len, batches))
            yield size
            steps, samples, missing = steps + 1, samples + size, self._ranks - len(batches)
        self._measured[epoch] = EpochSize(steps, samples, sum(map(len, self._repeats(epoch, missing))))

    def _real_batches(self, start: EpochStep) -> Iterator[list[list[Any]]]:
        remaining = self.epochs.batches(start.epoch, start.step * self._ranks)
        if not (batches := list(islice(remaining, self._ranks))):
            raise _nothing_left(start.epoch)
        while batches:
            yield batches
            batches = list(islice(remaining, self._ranks))

    def _repeats(self, epoch: int, missing: int) -> list[list[Any]]:
        repeats = list(islice(cycle(self.epochs.batches(epoch)), missing))
        if len(repeats) < missing:
            raise _nothing_left(epoch)
        return repeats


def _nothing_left(epoch: int) -> DataError:
    return DataError(
        f"The loader's sampler or iterable has no batch to give in epoch {epoch}. It must fill at least one batch, "
        "and start again from the beginning at every iter()."
    )
