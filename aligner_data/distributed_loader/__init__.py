"""`distribute`: shard a user's own DataLoader, or a container of them, and let it resume."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from torch.utils.data import DataLoader

from aligner_data.distributed_loader.checks import check_settings
from aligner_data.distributed_loader.loader import DistributedLoader
from aligner_data.errors import ConfigError
from aligner_data.order.permutation import stream_key
from aligner_data.samplers.megatron import whole_number
from aligner_data.topology import Topology


def distribute(loader: Any, *, consumed_samples: Any = 0, seed: int = 0, topology: Topology | None = None) -> Any:
    """This rank's share of `loader`, from `consumed_samples` to the end of that epoch, with every setting kept.

    `batch_size` is a rank's, and whole batch j goes to rank j mod the number of ranks. `consumed_samples` counts real
    samples over all ranks, as a value or a function. Dicts, lists, tuples and Lightning's `CombinedLoader` come back
    in the same shape, and take 0 or a container of counts in that shape.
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
