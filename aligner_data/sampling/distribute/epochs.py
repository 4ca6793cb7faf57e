"""What a user's DataLoader would yield in each epoch on one process: lists of indices, or of an iterable's items."""

import json
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from aligner_data.errors import ConfigError, DataError
from aligner_data.order.permutation import LARGEST_BLOCK, hash_at, permute
from aligner_data.sampling.distribute.seeding import copy_for_epoch, copy_with_parts, with_private_generators

_COMPARED_INDICES = 64


class Epochs:
    """The unsharded batches of a loader, as a pure function of `key` and the epoch.

    `batch_size` is None for a user's own batch sampler, and `samples` is None where only reading an epoch tells.
    """

    def __init__(self, loader: DataLoader, key: int) -> None:
        self._key, self._dataset = key, loader.dataset
        self._source: Any
        self.batch_size: int | None
        self._drop_last = loader.drop_last
        batch_sampler: Any = loader.batch_sampler
        if batch_sampler is None and _sampler_yields_lists(loader):
            batch_sampler = loader.sampler
        self.batched = batch_sampler is not None
        if isinstance(loader.dataset, IterableDataset):
            self._source, self.batch_size = loader.dataset, loader.batch_size or 1
        elif batch_sampler is None:
            self._source, self.batch_size = loader.sampler, 1
        elif type(batch_sampler) is BatchSampler:
            self._source, self.batch_size = batch_sampler.sampler, batch_sampler.batch_size
            self._drop_last = batch_sampler.drop_last
        else:
            self._source, self.batch_size = batch_sampler, None
        self._shared = None if self._source is self._dataset else self._dataset  # what a copy of the source leaves out
        # Some samplers shuffle in order to count their batches.
        (self._length,) = with_private_generators(map(_length_of, [self._source]), key)
        self.sized = self._length is not None
        self.samples: int | None = None
        if self._length is not None and self.batch_size is not None:
            self.samples = self._length - self._length % self.batch_size if self._drop_last else self._length
            if not self.samples:
                raise ConfigError(
                    f"The loader has {self._length} samples, with batch_size={self.batch_size} and "
                    f"drop_last={self._drop_last}, so it would yield nothing. Give it more data or a smaller batch."
                )

    def batches(self, epoch: int, first: int = 0) -> Iterator[list[Any]]:
        """The batches of one epoch, from the number `first` on."""
        key = hash_at(self._key, epoch)
        if self.batch_size is not None and self._is_plain_order():
            return self._cut(self._plain_order(key, first * self.batch_size))
        return islice(with_private_generators(self._read(epoch, key), key), first, None)

    def with_set_epoch(self) -> list[Any]:
        """The user's own objects on which their loop may still call `set_epoch`."""
        return [part for part in (self._source, getattr(self._source, "sampler", None)) if hasattr(part, "set_epoch")]

    def parts(self) -> list[Any]:
        """Every object within a copy of the user's own sampler or iterable."""
        return [] if self._is_plain_order() else copy_with_parts(self._source, sharing=self._shared)[1]

    def first_indices(self) -> str:
        """The first that the user's own sampler draws, as text. An iterable has none, and is not read."""
        if self._source is self._dataset or self._is_plain_order():
            return ""
        indices = list(islice(chain.from_iterable(self.batches(0)), _COMPARED_INDICES))
        return json.dumps(indices, skipkeys=True, default=lambda other: getattr(other, "tolist", lambda: None)())

    def _is_plain_order(self) -> bool:
        source = self._source
        if type(source) is RandomSampler:
            return not source.replacement and source.num_samples == _length_of(source.data_source)
        return type(source) is SequentialSampler

    def _plain_order(self, key: int, first: int) -> Iterator[int]:
        """Every index once, from slot `first` on, in constant time and memory."""
        if (size := len(self._source)) != self._length:
            raise DataError(
                f"The loader had {self._length} rows when it was distributed, and has {size} now. Positions are "
                "reckoned from its length, so rows would be skipped. Call distribute again, with a count of its own."
            )
        for start in range(first, size, LARGEST_BLOCK):
            slots = np.arange(start, min(start + LARGEST_BLOCK, size))
            yield from (permute(key, size, slots) if type(self._source) is RandomSampler else slots).tolist()

    def _read(self, epoch: int, key: int) -> Iterator[list[Any]]:
        source = copy_for_epoch(self._source, epoch, sharing=self._shared, key=hash_at(key, 0))
        if self.batch_size is None:
            yield from map(list, source)
        else:
            yield from self._cut(self._checked_against_length(source))

    def _checked_against_length(self, source: Iterable[Any]) -> Iterator[Any]:
        """Positions are reckoned from the length, so a wrong one would skip or repeat rows on a resume."""
        count = 0
        for item in source:
            count += 1
            if self._length is not None and count > self._length:
                break
            yield item
        if self._length not in (None, count):
            raise DataError(
                f"Your {type(source).__name__} has a len of {self._length}, but yielded "
                f"{'more' if count > len(self._source) else count}. It must yield the same unsharded sequence in "
                "every process and at every iter(). Fix its __len__, or remove it."
            )

    def _cut(self, items: Iterator[Any]) -> Iterator[list[Any]]:
        while batch := list(islice(items, self.batch_size)):
            if len(batch) == self.batch_size or not self._drop_last:
                yield batch


def _sampler_yields_lists(loader: DataLoader) -> bool:
    """Under `batch_size=None`, a sampler of lists hands the dataset whole batches to fetch."""
    sampler = loader.sampler
    if isinstance(sampler, BatchSampler):
        return True
    if isinstance(loader.dataset, IterableDataset) or type(sampler) in (RandomSampler, SequentialSampler):
        return False
    items = chain.from_iterable([copy_for_epoch(sampler, 0, sharing=loader.dataset, key=0)])
    return isinstance(next(with_private_generators(items, 0), None), list)


def _length_of(source: object) -> int | None:
    """Some classes define __len__ only to raise from it."""
    try:
        return len(source) if isinstance(source, Sized) else None
    except (TypeError, NotImplementedError):
        return None
