"""NeMo-Aligner's `build_dataloader`, on samplers that keep no cursor."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from aligner_data.errors import ConfigError
from aligner_data.sampling.megatron import (
    FILLER,
    MegatronPretrainingBatchSampler,
    MegatronPretrainingRandomBatchSampler,
    MegatronPretrainingRandomSampler,
    MegatronPretrainingSampler,
    flag,
    whole_number,
)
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
            rows of the batch's `loss_mask` are set to zero. A batch that has no such key gives a warning.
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
            these sizes can reach `consumed_samples`.
    """
    load_gbs, use_random_sampler = flag("load_gbs", load_gbs), flag("use_random_sampler", use_random_sampler)
    topology = topology or Topology.detect()
    seed = _whole_number_at(cfg, "model.seed", least=None, default=None if use_random_sampler else 0)
    shuffled = MegatronPretrainingRandomBatchSampler if load_gbs else MegatronPretrainingRandomSampler
    in_order = MegatronPretrainingBatchSampler if load_gbs else MegatronPretrainingSampler
    sampler = (shuffled if use_random_sampler else in_order)(
        total_samples=len(dataset),
        consumed_samples=consumed_samples,
        micro_batch_size=mbs,
        global_batch_size=gbs,
        data_parallel_rank=topology.dp_rank,
        data_parallel_size=topology.dp_size,
        drop_last=drop_last,
        pad_samples_to_global_batch_size=pad_samples_to_global_batch_size,
        seed=seed,
        order=order,
    )
    if not drop_last:
        dataset, collate_fn = _FillerMarking(dataset), _FillerMasking(collate_fn or default_collate)
    return _SeededLoader(
        dataset,
        batch_sampler=sampler,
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
    """Seeds its workers from the sampler's position."""

    # accelerate's `prepare` returns a loader with this mark as it is. Any other it shards again, which drops rows.
    _is_accelerate_prepared = True

    def __iter__(self) -> Any:
        sampler: Any = self.batch_sampler
        position = sampler.consumed_samples if self.num_workers else 0
        self.generator = worker_generator(sampler.seed, sampler.data_parallel_rank, position)
        return super().__iter__()


class _Row(NamedTuple):
    sample: Any
    is_filler: bool


class _FillerMarking(Dataset):
    """Tells the collate which rows are filler. The user's dataset gets the negative index, as it does from NeMo."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: list[int]) -> list[_Row]:
        # NeMo's order may leave a rank an empty list, or count filler down past the start of a small dataset.
        indices = [max(index, -len(self.dataset)) for index in indices] or [FILLER]
        read_many = getattr(self.dataset, "__getitems__", None)
        samples = read_many(indices) if read_many else [self.dataset[index] for index in indices]
        return [_Row(sample, index < 0) for sample, index in zip(samples, indices, strict=True)]


class _FillerMasking:
    """The user's collate, with the loss of filler switched off: to most datasets, index -1 is just the last row."""

    def __init__(self, collate_fn: Callable[[list[Any]], Any]) -> None:
        self._collate_fn = collate_fn

    def __call__(self, rows: list[_Row]) -> Any:
        batch = self._collate_fn([row.sample for row in rows])
        filler = [number for number, row in enumerate(rows) if row.is_filler]
        if not filler:
            return batch
        mask = batch.get("loss_mask") if isinstance(batch, Mapping) else None
        if isinstance(mask, torch.Tensor) and mask.shape[:1] == (len(rows),):
            batch["loss_mask"] = mask.index_fill(0, torch.tensor(filler), 0)
        else:
            warnings.warn(
                f"build_dataloader: the last {len(filler)} of this batch's {len(rows)} rows are filler, read with a "
                "negative index, and the batch has no loss_mask with a row for each sample to switch them off. They "
                "count as real rows unless your dataset handles negative indices. Return a loss_mask from collate_fn, "
                "or set drop_last=True.",
                stacklevel=1,
            )
        return batch
