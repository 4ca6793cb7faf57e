"""The four Megatron samplers: immutable views of the stream of one source, for a user's own DataLoader."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from aligner_data.errors import ConfigError, suggest
from aligner_data.order.permutation import LARGEST_BLOCK, hash_at, permute, source_key
from aligner_data.order.schedule import StepSchedule
from aligner_data.sampling.arguments import check_divisible, flag, whole_number
from aligner_data.sampling.nemo_order import NemoBatches
from aligner_data.sampling.resumable import ResumableIterator

FILLER = -1
_ORDERS = ("aligner_data", "nemo")


class _MegatronSampler:
    """Yields this rank's lists of indices from `consumed_samples` to the end of that epoch.

    Micro-batch j of a step goes to rank j mod the number of ranks. The arguments are kept as read-only attributes.
    """

    total_samples: int
    micro_batch_size: int
    global_batch_size: int
    data_parallel_rank: int
    data_parallel_size: int
    drop_last: bool
    pad_samples_to_global_batch_size: bool
    seed: int
    order: str
    _position: Any
    _shuffled: ClassVar[bool]
    _whole_steps: ClassVar[bool]

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int | Callable[[], int],
        micro_batch_size: int,
        global_batch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        drop_last: bool = True,
        pad_samples_to_global_batch_size: bool = False,
        seed: int = 0,
        *,
        order: str = "aligner_data",
    ) -> None:
        """Describe one rank's share of a data set, for a DataLoader's `batch_sampler`.

        Args:
            total_samples: The length of the data set.
            consumed_samples: The real samples that all ranks together have trained on, over all epochs. If it is a
                function, each iteration calls it once as it starts, and `len` is that of a whole epoch.
            micro_batch_size: The samples of one forward pass on one rank.
            global_batch_size: The samples of one optimizer step over all ranks.
            data_parallel_rank: This process's rank among the data-parallel ranks, from 0.
            data_parallel_size: The number of data-parallel ranks.
            drop_last: Whether to leave out an epoch's last step if it is short.
            pad_samples_to_global_batch_size: Whether to fill a short last step up with the index -1. It applies
                under `drop_last=False`.
            seed: Decides the shuffle of the two random samplers. It must be equal on all ranks.
            order: "aligner_data", or "nemo" to go on with a run that NeMo's samplers began.

        Raises:
            ConfigError: The sizes do not give each rank whole micro-batches, `drop_last` would drop everything, or
                no run with these sizes can reach `consumed_samples`.
        """
        vars(self).update(
            total_samples=whole_number("total_samples", total_samples, 1),
            _position=consumed_samples,
            micro_batch_size=whole_number("micro_batch_size", micro_batch_size, 1),
            global_batch_size=whole_number("global_batch_size", global_batch_size, 1),
            data_parallel_rank=whole_number("data_parallel_rank", data_parallel_rank),
            data_parallel_size=whole_number("data_parallel_size", data_parallel_size, 1),
            drop_last=flag("drop_last", drop_last),
            pad_samples_to_global_batch_size=flag("pad_samples_to_global_batch_size", pad_samples_to_global_batch_size),
            seed=whole_number("seed", seed, None),
            order=order,
        )
        self._check()
        len(self)  # refuses a count that no run can reach, and what NeMo's samplers refuse

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"A sampler cannot be changed, so {name} cannot be set. Build another, or pass consumed_samples as a "
            "function that reads your trainer's count."
        )

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"A sampler cannot be changed, so {name} cannot be deleted. Build another.")

    @property
    def consumed_samples(self) -> int:
        """The real samples over all ranks before the place where an iteration would start now."""
        return whole_number("consumed_samples", self._position() if callable(self._position) else self._position)

    @property
    def samples_per_epoch(self) -> int:
        """The real samples of a whole epoch over all ranks. Epoch n starts at n times this count."""
        if self.order == "nemo":
            return NemoBatches(self, 0).samples_per_epoch
        return self.total_samples - (self.total_samples % self._step_size if self.drop_last else 0)

    @property
    def _step_size(self) -> int:
        """The global batch size, or all the whole micro-batches of a validation set that is smaller than it.

        NeMo-Aligner's PPO passes the most rows that it wants as the global batch size, and takes what there is.
        """
        if self._shuffled or self._whole_steps or not self.drop_last:
            return self.global_batch_size
        width = self.micro_batch_size * self.data_parallel_size
        return min(self.global_batch_size, max(width, self.total_samples - self.total_samples % width))

    def __len__(self) -> int:
        consumed = 0 if callable(self._position) else self.consumed_samples
        if self.order == "nemo":
            return len(NemoBatches(self, consumed))
        _, steps, rest = self._rest_of_epoch(consumed)
        if self._whole_steps:
            return steps + bool(rest)
        return steps * self._micro_batches(self._step_size) + self._micro_batches(rest)

    def __iter__(self) -> Iterator[list[int]]:
        # Not a generator itself: the position must be read now, not at the first next().
        start = self.consumed_samples
        if not start and not callable(self._position):
            return self._lists_from(0)  # here a StatefulDataLoader's own skipping is right, and its older states hold
        settings = {key: value for key, value in vars(self).items() if key not in ("_position", "data_parallel_rank")}
        return ResumableIterator(self._lists_from, start, settings.copy)

    def _check(self) -> None:
        if self.order not in _ORDERS:
            raise ConfigError(f"order={self.order!r} is unknown. {suggest(self.order, _ORDERS)}")
        rank, ranks, size = self.data_parallel_rank, self.data_parallel_size, self.global_batch_size
        if rank >= ranks:
            raise ConfigError(f"data_parallel_rank={rank} is too large for {ranks} ranks. Use 0 to {ranks - 1}.")
        check_divisible("global_batch_size", size, "micro_batch_size", self.micro_batch_size, ranks)
        if self.order != "nemo" and self.drop_last and self.total_samples < self._step_size:
            batch = f"global_batch_size={size}" if size == self._step_size else "one micro-batch for each rank"
            raise ConfigError(
                f"total_samples={self.total_samples} is less than {batch}, so drop_last=True would drop everything. "
                "Use a smaller batch, or drop_last=False with pad_samples_to_global_batch_size=True."
            )

    def _lists_from(self, consumed: int) -> Iterator[list[int]]:
        if self.order == "nemo":
            return iter(NemoBatches(self, consumed))
        return self._lists(*self._rest_of_epoch(consumed))

    def _rest_of_epoch(self, consumed: int) -> tuple[int, int, int]:
        """The next draw, the full steps left in its epoch, and the samples of a short last one."""
        schedule = StepSchedule(((0, self._step_size),), "drop" if self.drop_last else "pad", self.total_samples)
        at = schedule.at_consumed(consumed)
        steps, rest = divmod(self.total_samples - at.offset, self._step_size)
        return at.epoch * self.total_samples + at.offset, steps, 0 if self.drop_last else rest

    def _micro_batches(self, samples: int) -> int:
        """Those that each rank gets in a step of so many real samples."""
        size = self._step_size if samples and self.pad_samples_to_global_batch_size else samples
        return -(-size // (self.micro_batch_size * self.data_parallel_size))

    def _indices(self, draws: np.ndarray) -> np.ndarray:
        if not self._shuffled or not len(draws):
            return draws % self.total_samples
        epoch = int(draws[0]) // self.total_samples  # an iteration stays within one
        return permute(hash_at(source_key(self.seed, "train"), epoch), self.total_samples, draws % self.total_samples)

    def _lists(self, draw: int, steps: int, rest: int) -> Iterator[list[int]]:
        size, micro_size, block = self._step_size, self.micro_batch_size, 1
        # Only this rank's places in each step are looked up, so more ranks cost no more.
        places = np.arange(size).reshape(-1, self.data_parallel_size, micro_size)[:, self.data_parallel_rank].ravel()
        list_size = len(places) if self._whole_steps else micro_size
        while steps:
            block = min(block, steps)
            draws = np.arange(draw, draw + block * size, size)[:, None] + places
            yield from self._indices(draws.ravel()).reshape(-1, list_size).tolist()
            draw, steps = draw + block * size, steps - block
            block = max(1, min(4 * block, LARGEST_BLOCK // len(places)))
        indices, slots = self._indices(draw + places[places < rest]).tolist(), self._micro_batches(rest) * micro_size
        if self.pad_samples_to_global_batch_size:
            indices += [FILLER] * (slots - len(indices))
        for first in range(0, slots, list_size):
            yield indices[first : first + list_size] or [FILLER]  # an empty list would put the ranks out of step


class MegatronPretrainingSampler(_MegatronSampler):
    """Yields this rank's indices for one micro-batch at a time, in the data's own order."""

    _shuffled, _whole_steps = False, False


class MegatronPretrainingRandomSampler(_MegatronSampler):
    """Yields this rank's indices for one micro-batch at a time, shuffled anew in each epoch."""

    _shuffled, _whole_steps = True, False


class MegatronPretrainingBatchSampler(_MegatronSampler):
    """Yields this rank's indices for one whole step at a time, in the data's own order."""

    _shuffled, _whole_steps = False, True


class MegatronPretrainingRandomBatchSampler(_MegatronSampler):
    """Yields this rank's indices for one whole step at a time, shuffled anew in each epoch."""

    _shuffled, _whole_steps = True, True
