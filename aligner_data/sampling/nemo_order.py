"""The order of NeMo's four samplers, so that a run begun there goes on sample for sample.

It keeps NeMo's drawbacks. A shuffled rank draws only from a fixed shard, so the order depends on the number of ranks
and the rows past the last shard are never drawn. Starting an epoch takes time and memory in proportion to the shard.
"""

from collections.abc import Iterator
from typing import Any

from aligner_data.errors import ConfigError


class NemoBatches:
    """The lists of rows that a sampler gives under NeMo's order, from `consumed` to the end of that epoch."""

    def __init__(self, sampler: Any, consumed: int) -> None:
        self._sampler = sampler
        total, ranks, size = sampler.total_samples, sampler.data_parallel_size, sampler.global_batch_size
        width = sampler.micro_batch_size * ranks
        stride = size if sampler._whole_steps else width  # the samples of one list over all ranks
        self._pads = sampler.pad_samples_to_global_batch_size and not sampler.drop_last
        self.samples_per_epoch = total - (total % stride if sampler._shuffled or sampler.drop_last else 0)
        if sampler._shuffled:
            _check_shuffled(sampler, consumed, width, stride)
            self._epoch, offset = divmod(consumed, self.samples_per_epoch)
            self._shard_size = total // width * sampler.micro_batch_size
            first, end, stride = offset // ranks, self._shard_size, stride // ranks
        elif consumed > total + -total % size:
            raise ConfigError(
                f'consumed_samples={consumed} is past the {total} samples of the data, and with order="nemo" an '
                "unshuffled sampler has one epoch only. Use a random sampler, or leave out order."
            )
        else:
            first, end = consumed, total + ((consumed - total) % size if self._pads and consumed < total else 0)
        # Where each list starts: in this rank's shard if shuffled, else in the whole data.
        self._starts = range(first, end - stride + 1 if sampler.drop_last else end, stride)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[list[int]]:
        return self._shuffled_lists() if self._sampler._shuffled else map(self._list_in_order, self._starts)

    def _shuffled_lists(self) -> Iterator[list[int]]:
        import torch  # not at the top: the commands that only look at data import the samplers, and never torch

        generator = torch.Generator().manual_seed(self._sampler.seed + self._epoch)
        shard = torch.randperm(self._shard_size, generator=generator, device="cpu")
        shard += self._sampler.data_parallel_rank * self._shard_size
        for start in self._starts:
            yield shard[start : start + self._starts.step].tolist()

    def _list_in_order(self, start: int) -> list[int]:
        sampler = self._sampler
        rank, size, last = sampler.data_parallel_rank, sampler.micro_batch_size, sampler.total_samples - 1
        if sampler._whole_steps:  # Rows go to the ranks one by one, and all filler is -1.
            rows = range(start + rank, start + sampler.global_batch_size, sampler.data_parallel_size)
            return [row if row <= last else -1 for row in rows if self._pads or row <= last]
        rows = range(start + rank * size, start + (rank + 1) * size)  # They go in runs, and filler counts down from -1.
        return [row if row <= last else last - row for row in rows if self._pads or row <= last]


def _check_shuffled(sampler: Any, consumed: int, width: int, stride: int) -> None:
    if sampler.pad_samples_to_global_batch_size:
        raise ConfigError(
            'pad_samples_to_global_batch_size=True does not work with order="nemo" on a random sampler, as in NeMo. '
            "Set it to False, or leave out order."
        )
    if not sampler.drop_last and width > 1:
        raise ConfigError(
            'drop_last=False works with order="nemo" on a random sampler only when micro_batch_size x '
            f"data_parallel_size is 1, as in NeMo; here it is {width}. Set drop_last=True, or leave out order."
        )
    if sampler.total_samples < stride:
        raise ConfigError(
            f"total_samples={sampler.total_samples} does not fill one batch of {stride} over all ranks, which "
            'order="nemo" needs. Use a smaller batch or more data.'
        )
    if consumed % width:
        raise ConfigError(
            f"consumed_samples={consumed} is not a multiple of micro_batch_size x data_parallel_size ({width}), so no "
            'run with order="nemo" gets there. Resume with the batch sizes and the number of ranks of the saved run.'
        )
