"""The order of NeMo's four samplers, so that a run begun there goes on sample for sample.

It keeps NeMo's drawbacks. A shuffled rank draws only from a fixed shard, so the order depends on the number of ranks
and the rows past the last shard are never drawn. Starting an epoch takes time and memory in proportion to the shard.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from aligner_data.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class NemoBatches:
    """One rank's lists of rows, from `consumed_samples` to the end of its epoch."""

    consumed_samples: int
    shuffled: bool
    whole_steps: bool
    total_samples: int
    micro_batch_size: int
    global_batch_size: int
    data_parallel_rank: int
    data_parallel_size: int
    drop_last: bool
    pad_samples_to_global_batch_size: bool
    seed: int

    def __post_init__(self) -> None:
        if self.shuffled:
            self._check_shuffled()
        elif self.consumed_samples > self.total_samples + -self.total_samples % self.global_batch_size:
            raise ConfigError(
                f"consumed_samples={self.consumed_samples} is past the {self.total_samples} samples of the data, and "
                'with order="nemo" an unshuffled sampler has one epoch only. Use a random sampler, or leave out order.'
            )

    def _check_shuffled(self) -> None:
        if self.pad_samples_to_global_batch_size:
            raise ConfigError(
                'pad_samples_to_global_batch_size=True does not work with order="nemo" on a random sampler, as in '
                "NeMo. Set it to False, or leave out order."
            )
        if not self.drop_last and self._micro_batch_on_all_ranks > 1:
            raise ConfigError(
                'drop_last=False works with order="nemo" on a random sampler only when micro_batch_size x '
                f"data_parallel_size is 1, as in NeMo; here it is {self._micro_batch_on_all_ranks}. "
                "Set drop_last=True, or leave out order."
            )
        if self.total_samples < self._list_on_all_ranks:
            raise ConfigError(
                f"total_samples={self.total_samples} does not fill one batch of {self._list_on_all_ranks} over all "
                'ranks, which order="nemo" needs. Use a smaller batch or more data.'
            )
        if self.consumed_samples % self._micro_batch_on_all_ranks:
            raise ConfigError(
                f"consumed_samples={self.consumed_samples} is not a multiple of micro_batch_size x data_parallel_size "
                f'({self._micro_batch_on_all_ranks}), so no run with order="nemo" gets there. Resume with the batch '
                "sizes and the number of ranks of the saved run."
            )

    @property
    def samples_per_epoch(self) -> int:
        """What an epoch adds to `consumed_samples`."""
        drops = self.shuffled or self.drop_last
        return self.total_samples - (self.total_samples % self._list_on_all_ranks if drops else 0)

    @property
    def _micro_batch_on_all_ranks(self) -> int:
        return self.micro_batch_size * self.data_parallel_size

    @property
    def _list_on_all_ranks(self) -> int:
        return self.global_batch_size if self.whole_steps else self._micro_batch_on_all_ranks

    @property
    def _epoch_and_offset(self) -> tuple[int, int]:
        return divmod(self.consumed_samples, self.samples_per_epoch)

    @property
    def _shard_size(self) -> int:
        return self.total_samples // self._micro_batch_on_all_ranks * self.micro_batch_size

    @property
    def _starts(self) -> range:
        """Where each list starts: in this rank's shard if shuffled, else in the whole data."""
        stride = self._list_on_all_ranks
        if self.shuffled:
            first, end = self._epoch_and_offset[1] // self.data_parallel_size, self._shard_size
            stride //= self.data_parallel_size
        else:
            first, end = self.consumed_samples, self.total_samples
            if self._pads and first < end:
                end += (first - end) % self.global_batch_size
        return range(first, end - stride + 1 if self.drop_last else end, stride)

    @property
    def _pads(self) -> bool:
        return self.pad_samples_to_global_batch_size and not self.drop_last

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[list[int]]:
        if self.shuffled:
            return self._shuffled_lists()
        return map(self._share_of_step if self.whole_steps else self._micro_batch, self._starts)

    def _shuffled_lists(self) -> Iterator[list[int]]:
        import torch  # not at the top: the commands that only look at data import the samplers, and never torch

        generator = torch.Generator().manual_seed(self.seed + self._epoch_and_offset[0])
        shard = torch.randperm(self._shard_size, generator=generator, device="cpu")
        shard += self.data_parallel_rank * self._shard_size
        starts = self._starts
        for start in starts:
            yield shard[start : start + starts.step].tolist()

    def _share_of_step(self, start: int) -> list[int]:
        """Rows go to the ranks one by one, and all filler is -1."""
        positions = range(start + self.data_parallel_rank, start + self.global_batch_size, self.data_parallel_size)
        return [row if row < self.total_samples else -1 for row in positions if self._pads or row < self.total_samples]

    def _micro_batch(self, start: int) -> list[int]:
        """Rows go to the ranks in runs, and filler counts down from -1."""
        first = start + self.data_parallel_rank * self.micro_batch_size
        last_row = self.total_samples - 1
        positions = range(first, first + self.micro_batch_size)
        return [row if row <= last_row else last_row - row for row in positions if self._pads or row <= last_row]
