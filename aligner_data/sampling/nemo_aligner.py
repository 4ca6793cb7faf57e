"""NeMo-Aligner's `build_dataloader`, on samplers that keep no cursor."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from aligner_data.batching.filler import switch_off_filler
from aligner_data.errors import ConfigError
from aligner_data.sampling import megatron
from aligner_data.sampling.arguments import flag, whole_number
from aligner_data.sampling.megatron import FILLER
from aligner_data.sampling.worker_seeds import worker_generator
from aligner_data.topology import Topology


def build_dataloader(
    cfg: Any,
    dataset: Any,
    consumed_samples: int | Callable[[], int],
    mbs: int,
    gbs: int,
    drop_last: bool = True,
    pad_samples_to_global_batch_size: bool = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    load_gbs: bool = True,
    use_random_sampler: bool = True,
    *,
    order: str = "aligner_data",
    topology: Topology | None = None,
) -> DataLoader:
    """Build this rank's loader over a data set, from the arguments of NeMo-Aligner's function of the same name.

    Args:
        cfg: The run's config. Only `cfg.model.data.num_workers` and `cfg.model.seed` are read, and only a shuffled
            loader needs the seed.
        dataset: Any data set with a length, whose rows can be looked up by number.
        consumed_samples: The real samples that all ranks together have trained on, over all epochs. A trainer that
            keeps one loader for the whole run must pass a function, which each iteration calls as it starts. For a
            new order in each validation, pass `lambda: trainer.step * loader.batch_sampler.samples_per_epoch`.
        mbs: The samples of one forward pass on one rank.
        gbs: The samples of one optimizer step over all ranks.
        drop_last: Whether to leave out an epoch's last step if it is short. If not, that step may hold filler, whose
            rows of the batch's `loss_mask` become 0, or of its `labels` -100. A batch with neither is an error.
        pad_samples_to_global_batch_size: Whether to fill a short last step up to `gbs` with filler.
        collate_fn: Turns a list of rows into a batch. By default it is torch's.
        load_gbs: Whether a batch is this rank's share of a whole step. If not, it is one micro-batch.
        use_random_sampler: Whether to shuffle the rows anew in each epoch.
        order: "aligner_data", or "nemo" to go on with a run that NeMo-Aligner began.
        topology: This process's place among the ranks. By default it is `Topology.detect()`, which follows
            NeMo-Aligner's resharding for inference.

    Returns:
        A DataLoader that yields this rank's batches from `consumed_samples` to the end of that epoch.

    Raises:
        ConfigError: A key of `cfg` is missing, the sizes do not give each rank whole micro-batches, or no run with
            these sizes can reach `consumed_samples`. The loader raises it if it is iterated over again, after a whole
            iteration from a plain count above 0.
    """
    load_gbs, use_random_sampler = flag("load_gbs", load_gbs), flag("use_random_sampler", use_random_sampler)
    topology = topology or Topology.detect()
    seed = _whole_number_at(cfg, "model.seed", least=None, default=None if use_random_sampler else 0)
    shuffled = megatron.MegatronPretrainingRandomBatchSampler if load_gbs else megatron.MegatronPretrainingRandomSampler
    in_order = megatron.MegatronPretrainingBatchSampler if load_gbs else megatron.MegatronPretrainingSampler
    kind = shuffled if use_random_sampler else in_order

    def sampler(position: int | Callable[[], int], rank: int) -> Any:
        sizes = (mbs, gbs, rank, topology.dp_size)
        return kind(len(dataset), position, *sizes, drop_last, pad_samples_to_global_batch_size, seed, order=order)

    own = sampler(consumed_samples, topology.dp_rank)
    if not drop_last:
        # If any rank gets filler, the last one does, in the epoch's last step.
        last_step = sampler(len(dataset) - (len(dataset) % gbs or gbs), topology.dp_size - 1)
        needs_filler = any(min(rows, default=FILLER) < 0 for rows in last_step)
        dataset, collate_fn = _FillerMarking(dataset), _FillerMasking(collate_fn or default_collate, needs_filler)
    return _SeededLoader(
        dataset,
        batch_sampler=own,
        num_workers=_whole_number_at(cfg, "model.data.num_workers", least=0),
        collate_fn=collate_fn,
        pin_memory=torch.cuda.is_available(),
    )


def _whole_number_at(cfg: Any, path: str, least: int | None, default: int | None = None) -> int:
    node = cfg
    for name in path.split("."):
        node = node.get(name) if isinstance(node, Mapping) else getattr(node, name, None)
    node = default if node is None else node
    if node is None:
        raise ConfigError(f"build_dataloader reads cfg.{path}, which is not set. Add it to the config.")
    return whole_number(f"cfg.{path}", node, least)


class _SeededLoader(DataLoader):
    """Seeds its workers from the sampler's position, and notices a loop that expects a plain count to move."""

    # accelerate's `prepare` returns a loader with this mark as it is. Any other it shards again, which drops rows.
    _is_accelerate_prepared = True
    _most_taken, _has_warned = 0, False

    def __iter__(self) -> Any:
        sampler: Any = self.batch_sampler
        position = sampler.consumed_samples if self.num_workers else 0
        self.generator = worker_generator(sampler.seed, sampler.data_parallel_rank, position)
        if callable(sampler._position) or not (sampler.consumed_samples or sampler._shuffled):
            return super().__iter__()
        self._check_repeat(sampler.consumed_samples)
        return self._counted(super().__iter__())

    def _check_repeat(self, count: int) -> None:
        is_repeat = 0 < self._most_taken == len(self)
        fix = "Pass it as a function, such as lambda: trainer.consumed_samples."
        if count and is_repeat:
            raise ConfigError(
                f"build_dataloader: consumed_samples={count} is a plain count, so this iteration would repeat the "
                f"last one's batches, and never reach the next epoch. {fix}"
            )
        if not count and (is_repeat or self._most_taken > 1) and not self._has_warned:  # one batch is only a look
            self._has_warned = True
            warnings.warn(
                f"build_dataloader: every iteration has the same order, as consumed_samples is a plain 0. {fix}",
                stacklevel=3,
            )

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for taken, batch in enumerate(batches, 1):
            self._most_taken = max(self._most_taken, taken)
            yield batch


class _FillerMarking(Dataset):
    """Tells the collate which rows are filler. The user's dataset gets the negative index, as it does from NeMo."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: list[int]) -> list[tuple[Any, bool]]:
        # NeMo's order may leave a rank an empty list, or count filler down past the start of a small dataset.
        indices = [max(index, -len(self.dataset)) for index in indices] or [FILLER]
        read_many = getattr(self.dataset, "__getitems__", None)
        samples = read_many(indices) if read_many else [self.dataset[index] for index in indices]
        return [(sample, index < 0) for sample, index in zip(samples, indices, strict=True)]


class _FillerMasking:
    """The user's collate, with the loss of filler switched off: to most datasets, index -1 is just the last row."""

    def __init__(self, collate_fn: Callable[[list[Any]], Any], needs_filler: bool) -> None:
        self._collate_fn, self._needs_filler = collate_fn, needs_filler

    def __call__(self, rows: list[tuple[Any, bool]]) -> Any:
        batch, is_filler = self._collate_fn([sample for sample, _ in rows]), [is_filler for _, is_filler in rows]
        if not switch_off_filler(batch, is_filler) and (self._needs_filler or any(is_filler)):
            raise ConfigError(
                "build_dataloader: an epoch's last step needs filler, which would count as real rows, since the batch "
                "has neither a loss_mask nor integer labels with a row for each sample. Set drop_last=True, or return "
                "one of them from collate_fn."
            )
        return batch
