"""The DataLoader of a `DataModule`, and its Megatron-style batch sampler."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from aligner_data.batching.batch import Batch
from aligner_data.loaders.planner import Planner
from aligner_data.loaders.pool import Plan, Pool
from aligner_data.order.state import DataState
from aligner_data.samplers.megatron import MegatronPretrainingRandomBatchSampler
from aligner_data.samplers.worker_seeds import worker_generator


class StepSampler(MegatronPretrainingRandomBatchSampler):
    """The same kind of view, of a state that may hold a blend and changes. NeMo-Aligner's trainers check the class."""

    pool: Pool
    state: Callable[[], DataState]
    _plans: Callable[[DataState], Iterator[Plan]]
    _steps: int
    _training: bool

    def __init__(
        self,
        *,
        state: Callable[[], DataState],
        plans: Callable[[DataState], Iterator[Plan]],
        steps: int,
        training: bool,
        planner: Planner,
        total_samples: int,
        global_batch_size: int,
        last_batch: str,
        seed: int,
    ) -> None:
        vars(self).update(
            pool=planner.pool,
            state=state,
            _plans=plans,
            _steps=steps,
            _training=training,
            total_samples=total_samples,
            micro_batch_size=planner.micro_batch_size,
            global_batch_size=global_batch_size,
            data_parallel_rank=planner.rank,
            data_parallel_size=planner.ranks,
            drop_last=last_batch == "drop",
            pad_samples_to_global_batch_size=last_batch == "pad",
            seed=seed,
            order="aligner_data",
        )

    @property
    def consumed_samples(self) -> int:
        return self.state().consumed_samples if self._training else 0

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        return self._plans(self.state())


class StepLoader(DataLoader[Batch]):
    """Yields a `Batch` for each step, and leaves torch's global random generator alone."""

    def __init__(self, sampler: StepSampler, *, num_workers: int, pin_memory: bool) -> None:
        super().__init__(
            sampler.pool,
            batch_sampler=sampler,
            collate_fn=_already_collated,
            num_workers=num_workers,
            pin_memory=pin_memory,
        )

    def __iter__(self) -> Any:
        sampler: Any = self.batch_sampler
        if not self.num_workers and not self.pin_memory:
            # All that torch's iterator would do here, without its bookkeeping, which costs a quarter of a batch.
            return map(self.collate_fn, map(sampler.pool.__getitems__, sampler))
        state = sampler.state()
        self.generator = worker_generator(state.seed, sampler.data_parallel_rank, state.step)
        return super().__iter__()


def _already_collated(batch: Any) -> Any:
    return batch
