"""The DataLoader that `distribute` returns: the user's settings, on one rank's share of the batches."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from torch.utils.data._utils import worker

from aligner_data.errors import ConfigError
from aligner_data.order.permutation import hash_at
from aligner_data.sampling.arguments import whole_number
from aligner_data.sampling.distribute.checks import check_order
from aligner_data.sampling.distribute.epochs import Epochs
from aligner_data.sampling.distribute.steps import EpochStep, Steps
from aligner_data.sampling.resumable import ResumableIterator
from aligner_data.sampling.worker_seeds import worker_generator
from aligner_data.topology import Topology

_KEPT_SETTINGS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class _RankSampler(DistributedSampler):
    """This rank's batches. Lightning shards a loader a second time unless its sampler is a DistributedSampler."""

    def __init__(self, steps: Steps, consumed_samples: int | Callable[[], int], topology: Topology) -> None:
        # The parent's constructor wants a dataset with a length, and sets up an order that is not used here.
        self.num_replicas, self.rank, self.epoch = topology.dp_size, topology.dp_rank, 0
        self._steps = steps
        self._last_read: EpochStep | None = None
        self._has_started = self._was_told = False
        self._start = consumed_samples if callable(consumed_samples) else self._position_of(consumed_samples)

    def start(self) -> EpochStep:
        """Where an iteration would start now. `set_epoch` moves a plain count on, and has no say over a function."""
        if callable(self._start):
            return self._position_of(self._start())
        return max(self._start, EpochStep(self._told_epoch(), 0))

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._was_told = epoch, True

    def checked(self, start: EpochStep, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Start an iteration, unless the loop's `set_epoch` and a plain count disagree on the epoch."""
        if callable(self._start):
            return iterate()
        told, counted = self._told_epoch(), self._start.epoch
        fix = "Pass consumed_samples as a function, or start a resumed loop at that epoch. They count from 0."
        if not self._has_started and self._start.step and told > counted:
            raise ConfigError(
                f"distribute: set_epoch({told}) passes over the rest of epoch {counted}, where consumed_samples "
                f"falls. {fix}"
            )
        if self._was_told and told < counted:
            raise ConfigError(
                f"distribute: set_epoch({told}) has no effect, as consumed_samples falls in epoch {counted}. {fix}"
            )
        self._has_started = True
        unseen = [part for part in self._steps.epochs.with_set_epoch() if _epoch_of(part) is None]
        if unseen and start == self._last_read:
            raise ConfigError(
                f"distribute: this iteration repeats the last one's order. Your {type(unseen[0]).__name__} has no "
                "`epoch` attribute, so a call of its set_epoch is not seen. Call loader.sampler.set_epoch on the "
                "loader that distribute returned, or pass consumed_samples as a function."
            )
        return self._noting(start, iterate()) if unseen else iterate()

    def _noting(self, start: EpochStep, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            yield batch
            self._last_read = start  # only now, since a look at the first batch is no epoch

    def _told_epoch(self) -> int:
        return max(_epoch_of(part) or 0 for part in (self, *self._steps.epochs.with_set_epoch()))

    def counted_from(self) -> EpochStep:
        """Where `len` counts from. It never calls a function, whose trainer may not exist yet."""
        return EpochStep(0, 0) if callable(self._start) else self.start()

    def __len__(self) -> int:
        if not self._steps.epochs.sized:
            raise TypeError("This loader has no len, since the sampler or the iterable that it was given has none.")
        epoch, step = self.counted_from()
        return self._steps.size(epoch).steps - step

    def __iter__(self) -> Iterator[Any]:
        start = self.start()
        if self._start == EpochStep(0, 0):
            return self._batches_from(start)  # here a StatefulDataLoader's own skipping is right
        epochs = self._steps.epochs
        settings = {"ranks": self.num_replicas, "batch_size": epochs.batch_size, "samples": epochs.samples}
        return ResumableIterator(self._batches_from, list(start), settings.copy)

    def _batches_from(self, start: Sequence[int]) -> Iterator[Any]:
        batches = self._steps.share(EpochStep(*start))
        return batches if self._steps.epochs.batched else (batch[0] for batch in batches)

    def _position_of(self, consumed_samples: object) -> EpochStep:
        return self._steps.position(whole_number("consumed_samples", consumed_samples))


def _epoch_of(part: object) -> int | None:
    try:
        return operator.index(getattr(part, "epoch", None))  # type: ignore[arg-type]
    except TypeError:
        return None


class _WholeBatches(IterableDataset):
    """An iterable's batches for one rank. Each worker reads the whole iterable, and they take batches in turn."""

    def __init__(self, steps: Steps, loader: DataLoader, key: int) -> None:
        self._steps, self._batched, self._key = steps, loader.batch_size is not None, key
        self._dataset, self._user_init = loader.dataset, loader.worker_init_fn
        self._worker, self._workers = 0, 1
        self.start = torch.zeros(2, dtype=torch.int64, device="cpu")
        if loader.persistent_workers:
            self.start.share_memory_()  # they keep their copy of this object, and must still see each new start

    def start_worker(self, number: int) -> None:
        """Tell the user's code that this worker is the only one.

        A well-made iterable shards itself by `get_worker_info()`. Taking turns on top of that would lose most rows.
        """
        self._worker, self._workers = number, getattr(get_worker_info(), "num_workers", 1)
        worker._worker_info = worker.WorkerInfo(id=0, num_workers=1, seed=self._key % 2**32, dataset=self._dataset)
        if self._user_init is not None:
            self._user_init(0)

    def __iter__(self) -> Iterator[Any]:
        batches = islice(self._steps.share(EpochStep(*self.start.tolist())), self._worker, None, self._workers)
        return batches if self._batched else (batch[0] for batch in batches)


class DistributedLoader(DataLoader):
    """One rank's share of a user's loader, from `consumed_samples` to the end of that epoch."""

    # accelerate's `prepare` returns a loader with this mark as it is. Any other it shards again, which drops rows.
    _is_accelerate_prepared = True

    def __init__(
        self, loader: DataLoader, consumed_samples: int | Callable[[], int], key: int, topology: Topology
    ) -> None:
        self._steps = Steps(Epochs(loader, key), topology)
        self._order_is_checked = False
        self._key = key
        self._share = _RankSampler(self._steps, consumed_samples, topology)
        settings = {name: getattr(loader, name) for name in _KEPT_SETTINGS}
        self._of_batches: DataLoader | None = None
        if isinstance(loader.dataset, IterableDataset):
            batches = self._batches = _WholeBatches(self._steps, loader, key)
            super().__init__(loader.dataset, loader.batch_size, **settings)
            settings["worker_init_fn"] = batches.start_worker
            self._of_batches = DataLoader(batches, None, **settings)
        elif loader.batch_sampler is not None:
            super().__init__(loader.dataset, batch_sampler=self._share, **settings)
        else:
            super().__init__(loader.dataset, None, sampler=self._share, **settings)
        # Trainers read these. DataLoader refuses plain assignment, and makes no use of them from here on.
        vars(self).update(sampler=self._share, batch_size=loader.batch_size, drop_last=loader.drop_last)

    @property
    def repeated_samples(self) -> int:
        """The rows that the epoch's last step repeats, over all ranks, to give every rank a batch."""
        return self._steps.size(self._share.counted_from().epoch).repeated_samples

    def consumed_samples_after(self, steps: int) -> int:
        """Turn a count of steps into a position.

        Args:
            steps: The batches that each rank has taken since the run began, over all epochs.

        Returns:
            The real samples in those steps over all ranks, to pass as `consumed_samples`.

        Raises:
            ConfigError: `steps` is negative or not a whole number.
        """
        return self._steps.consumed_samples_after(whole_number("steps", steps))

    def __len__(self) -> int:
        return len(self._share)

    def __iter__(self) -> Any:
        if not self._order_is_checked:  # not sooner: a sampler may get its weights after distribute
            check_order(self._steps.epochs)
            self._order_is_checked = True
        start = self._share.start()
        self.generator = worker_generator(hash_at(self._key, start.epoch), self._share.rank, start.step)
        if self._of_batches is None:
            return self._share.checked(start, super().__iter__)
        self._batches.start.copy_(torch.tensor(start))
        self._of_batches.generator = self.generator
        return self._share.checked(start, self._of_batches.__iter__)
