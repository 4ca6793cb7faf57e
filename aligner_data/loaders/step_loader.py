"""The DataLoader of a `DataModule`, and its Megatron-style batch sampler."""

from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import DataLoader

from aligner_data.batching.batch import Batch
from aligner_data.errors import ResumeError
from aligner_data.loaders.steps import LoaderSteps
from aligner_data.loaders.transport import reduce_batch
from aligner_data.order.state import DataState
from aligner_data.order.stored import read_state
from aligner_data.sampling.megatron import MegatronPretrainingRandomBatchSampler
from aligner_data.sampling.resumable import ResumableIterator
from aligner_data.sampling.worker_seeds import worker_generator

ForkingPickler.register(Batch, reduce_batch)


class StepSampler(MegatronPretrainingRandomBatchSampler):
    """The same kind of view, of a state that may hold a blend and changes. NeMo-Aligner's trainers check the class."""

    steps: LoaderSteps

    def __init__(self, steps: LoaderSteps) -> None:
        vars(self).update(
            steps=steps,
            total_samples=steps.total_samples,
            micro_batch_size=steps.planner.micro_batch_size,
            global_batch_size=steps.global_batch_size,
            data_parallel_rank=steps.planner.rank,
            data_parallel_size=steps.planner.ranks,
            drop_last=steps.last_batch == "drop",
            pad_samples_to_global_batch_size=steps.last_batch == "pad",
            seed=steps.run.config.seed,
            order="aligner_data",
        )

    @property
    def consumed_samples(self) -> int:
        return self.steps.consumed_samples()

    def __len__(self) -> int:
        return self.steps.count

    def __iter__(self) -> Iterator[list[int]]:
        # torchdata's StatefulDataLoader would otherwise skip, on a resume, the steps that the state has counted too.
        steps = self.steps
        return ResumableIterator(steps.plans, steps.state(), dict, write=DataState.to_dict, read=self._read)

    def _read(self, saved: dict[str, Any]) -> DataState:
        state = read_state(saved)
        try:
            return self.steps.run.own(state)
        except ResumeError as error:
            raise ResumeError(
                f"The StatefulDataLoader's state counts other steps than this loader's. {error} Or set "
                f"data.rules_version={state.rules_version}, if the rules are all that differs. For a state_dict that "
                "survives changes, use aligner_data.Cursor."
            ) from error


class StepLoader(DataLoader[Batch]):
    """Yields a `Batch` for each step, and leaves torch's global random generator alone."""

    # accelerate's `prepare` returns a loader with this mark as it is. Any other it shards again, which drops rows.
    _is_accelerate_prepared = True

    def __init__(self, sampler: StepSampler, num_workers: int, pin_memory: bool) -> None:
        pool: Any = sampler.steps.run.pool
        options: dict[str, Any] = {"num_workers": num_workers, "pin_memory": pin_memory}
        if num_workers and sampler.steps.run.corpus.has_images:
            options["prefetch_factor"] = 1  # A step's pixels may take gigabytes.
        super().__init__(pool, batch_sampler=sampler, collate_fn=_already_collated, **options)

    def __reduce__(self) -> tuple[Callable[..., "StepLoader"], tuple[Any, ...]]:
        # The pool travels inside the sampler's run, which can carry a lambda of the config.
        return StepLoader, (self.batch_sampler, self.num_workers, self.pin_memory)

    def __iter__(self) -> Any:
        sampler: Any = self.batch_sampler
        state = sampler.steps.state()
        if not self.num_workers and not self.pin_memory:
            # All that torch's iterator would do here, without its bookkeeping, which costs a quarter of a batch.
            return map(self.collate_fn, sampler.steps.run.pool.batches(sampler.steps.plans(state)))
        self.generator = worker_generator(state.seed, sampler.data_parallel_rank, state.step)
        return super().__iter__()


def _already_collated(batch: Any) -> Any:
    return batch
