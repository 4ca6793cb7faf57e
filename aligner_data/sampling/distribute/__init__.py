"""`distribute`: shard a user's own DataLoader, or a container of them, and let it resume."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from torch.utils.data import DataLoader

from aligner_data.errors import ConfigError
from aligner_data.order.permutation import stream_key
from aligner_data.sampling.arguments import whole_number
from aligner_data.sampling.distribute.checks import check_settings
from aligner_data.sampling.distribute.loader import DistributedLoader
from aligner_data.topology import Topology


def distribute(loader: Any, *, consumed_samples: Any = 0, seed: int = 0, topology: Topology | None = None) -> Any:
    """Shard your own DataLoader over the ranks and let it resume, with all its settings kept.

    Whole batch j of an epoch goes to rank j mod the number of ranks. If the last step would leave a rank without a
    batch, that rank gets one of the epoch's first batches again.

    Args:
        loader: A torch DataLoader over the whole data, whose `batch_size` is one rank's. It may also be a dict, list
            or tuple of loaders, or Lightning's `CombinedLoader`.
        consumed_samples: The real samples that all ranks together have trained on, over all epochs. If it is a
            function, each iteration calls it as it starts. For a container, pass 0 or counts in the same shape.
        seed: Decides the shuffle and the workers' random numbers. It must be equal on all ranks.
        topology: This process's place among the ranks. By default it is `Topology.detect()`.

    Returns:
        A DataLoader that yields this rank's batches from `consumed_samples` to the end of that epoch, or a container
        of them in the shape of `loader`. Each also has `consumed_samples_after(steps)` and `repeated_samples`.

    Raises:
        ConfigError: The loader is already sharded, it has a setting that cannot be kept, or `consumed_samples` falls
            inside a step.

    Example:
        >>> loader = distribute(DataLoader(dataset, batch_size=4, shuffle=True), consumed_samples=800, seed=1)
    """
    return _distribute(loader, consumed_samples, "", whole_number("seed", seed, None), topology or Topology.detect())


def _distribute(node: Any, counts: Any, path: str, seed: int, topology: Topology) -> Any:
    if isinstance(node, DataLoader):
        check_settings(node, path, seed)
        # The path is in the key, or two loaders of one length would pair the same rows in every epoch.
        return DistributedLoader(node, counts, stream_key("distribute", seed, path), topology)
    if _is_combined_loader(node):
        combined = type(node)(_distribute(node.iterables, counts, path, seed, topology), node._mode)
        combined.limits = node.limits
        if node._mode == "max_size_cycle" and any(each.sampler.counted_from().step for each in combined.flattened):
            raise ConfigError(
                f"distribute: consumed_samples{path}={counts!r} starts a loader in mid-epoch, and the mode "
                "max_size_cycle would cycle only the rest of that epoch. Pass each count as a function, such as "
                "lambda: loader.consumed_samples_after(step)."
            )
        return combined
    if not isinstance(node, Mapping | list | tuple):
        raise ConfigError(
            f"distribute: loader{path} is a {type(node).__name__}, which it cannot shard. Pass a torch DataLoader, "
            "or a dict, list, tuple or CombinedLoader of them."
        )
    children = {
        name: _distribute(node[name], count, f"{path}[{name!r}]", seed, topology)
        for name, count in _counts_by_name(node, counts, path).items()
    }
    if isinstance(node, MutableMapping):
        same_kind = copy.copy(node)
        same_kind.update(children)
        return same_kind
    if isinstance(node, Mapping):
        return children
    return getattr(node, "_make", type(node))(children.values())  # a named tuple is built by _make


def _is_combined_loader(node: object) -> bool:
    """By name, since Lightning is optional and ships the class in two packages."""
    return any(kind.__name__ == "CombinedLoader" and "lightning" in kind.__module__ for kind in type(node).__mro__)


def _counts_by_name(node: Any, counts: Any, path: str) -> dict[Any, Any]:
    names = list(node) if isinstance(node, Mapping) else list(range(len(node)))
    if isinstance(counts, int) and counts == 0:
        return dict.fromkeys(names, 0)
    if isinstance(node, Mapping):
        matches, wanted = isinstance(counts, Mapping) and set(counts) == set(names), f"a dict with the keys {names}"
    else:
        matches, wanted = isinstance(counts, Sequence) and len(counts) == len(names), f"a list of {len(names)}"
    if not matches:
        raise ConfigError(
            f"distribute: consumed_samples{path}={counts!r} does not match loader{path}, and each loader has a count "
            f"of its own. Pass 0, or {wanted}."
        )
    return {name: counts[name] for name in names}
