"""Refuses a loader whose settings cannot be kept, or whose order would not be the same on every rank."""

import warnings

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from aligner_data.errors import ConfigError
from aligner_data.sampling.distribute.epochs import Epochs
from aligner_data.sampling.distribute.streams import is_cut_from_a_shuffle, is_stream, lacks_a_seed

_RANK_COUNTS = ("num_replicas", "world_size", "data_parallel_size", "num_processes")
_IN_PLACE_OF_A_STATE = (
    ": consumed_samples alone resumes it. If your trainer needs a state_dict, use a DataModule with "
    "aligner_data.Cursor."
)


def check_settings(loader: DataLoader, path: str, seed: int) -> None:
    """Refuse a loader whose settings cannot be kept."""
    outer = (loader.sampler, loader.batch_sampler)
    samplers = (*outer, *(getattr(sampler, "sampler", None) for sampler in outer))
    iterable = loader.dataset if isinstance(loader.dataset, IterableDataset) else None
    for part in (*samplers, iterable):
        _refuse_if_sharded(part, path)
    for method in ("__iter__", "__len__", "_get_iterator"):
        if getattr(type(loader), method) is not getattr(DataLoader, method):
            fix = _IN_PLACE_OF_A_STATE if hasattr(loader, "load_state_dict") else ", and wrap the result."
            raise ConfigError(
                f"distribute: loader{path} is a {type(loader).__name__} with its own {method}, which would be lost. "
                f"Pass a plain torch DataLoader{fix}"
            )
    if loader.num_workers and not loader.in_order:
        raise ConfigError(
            f"distribute: loader{path} has in_order=False, so a count of samples would not say which were seen. "
            "Set in_order=True."
        )
    generators = (getattr(owner, "generator", None) for owner in (loader, *samplers))
    if any(isinstance(generator, torch.Generator) and generator.initial_seed() != seed for generator in generators):
        warnings.warn(
            f"distribute: loader{path} has a generator, but the order follows seed={seed}, so that all ranks agree. "
            "Pass your seed to distribute, and remove the generator.",
            stacklevel=4,
        )


def check_order(epochs: Epochs) -> None:
    """Look inside a user's own sampler or iterable for what would make the ranks' orders differ."""
    for part in epochs.parts():
        # This deep, a name such as world_size may be anything: a config that the sampler keeps has one too.
        if isinstance(part, DistributedSampler) or is_stream(part):
            _refuse_if_sharded(part, "")
        if is_stream(part) and lacks_a_seed(part):
            raise ConfigError(
                "distribute: the loader reads a Hugging Face stream that is shuffled or interleaved with no seed, "
                "so each process would get another order, and rows would be lost. Pass a seed below 2**64."
            )
        if is_stream(part) and is_cut_from_a_shuffle(part):
            warnings.warn(
                "distribute: a shuffle chooses this Hugging Face stream's rows, as in shuffle(seed).skip(n), so every "
                "epoch repeats the first one's order. Its skip and its take overlap unless both are read with workers, "
                "or both without. To avoid both, cut first: skip(n).shuffle(seed).",
                stacklevel=3,
            )
    if epochs.first_indices() != epochs.first_indices():
        raise ConfigError(
            "distribute: the loader's sampler gave two orders for one epoch, so ranks would repeat and lose "
            "rows. Seed each generator that its __iter__ makes, as in default_rng(self.epoch), or keep the generator "
            "in an attribute."
        )


def _refuse_if_sharded(part: object, path: str) -> None:
    """By the usual names for a number of ranks. A Hugging Face stream keeps its own in `_distributed`."""
    owners = (part, getattr(part, "_distributed", None))
    counts = (getattr(owner, name, None) for owner in owners for name in _RANK_COUNTS)
    if isinstance(part, DistributedSampler) or any(isinstance(count, int) and count > 1 for count in counts):
        raise ConfigError(
            f"distribute: loader{path} is already sharded by its {type(part).__name__}, and sharding it again "
            "would lose rows. Pass a loader over the whole data: use shuffle=True in place of a distributed "
            "sampler, and leave out split_dataset_by_node."
        )
