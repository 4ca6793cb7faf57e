"""Where this process stands among the ranks that share a step."""

import os
import sys
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING

from aligner_data.errors import ConfigError, suggest

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Topology:
    """This process's data- and context-parallel rank. Tensor- and pipeline-parallel peers have equal topologies.

    Args:
        dp_rank: Which share of each step this process gets, from 0. It is not the global rank.
        dp_size: The number of shares that a step is divided into.
        cp_rank: This process's place among the context-parallel peers, which get the same samples.
        cp_size: The number of those peers.

    Raises:
        ConfigError: If a value is not a whole number, or a rank is not below its size.
    """

    dp_rank: int = 0
    dp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, Integral):
                raise ConfigError(f"Topology: {name}={value!r} is not a whole number. Pass an int.")
            # A NumPy integer would overflow in the order's 64-bit hashes.
            object.__setattr__(self, name, int(value))
        for kind, rank, size in (("dp", self.dp_rank, self.dp_size), ("cp", self.cp_rank, self.cp_size)):
            if size < 1:
                raise ConfigError(f"Topology: {kind}_size={size} is below 1. Use 1 for no parallelism of that kind.")
            if not 0 <= rank < size:
                raise ConfigError(
                    f"Topology: {kind}_rank={rank} is not a rank of {kind}_size={size}. Use 0 to {size - 1}: "
                    "the rank within that group, not the global rank."
                )

    @classmethod
    def detect(cls) -> "Topology":
        """Find this process's topology from the process groups that exist.

        Returns:
            megatron-core's ranks if its groups exist, with NeMo-Aligner's data-parallel ranks if that is loaded.
            Otherwise every process of `torch.distributed` is a data-parallel rank, and without a process group this
            process stands alone.

        Raises:
            ConfigError: If `WORLD_SIZE` says that there are several processes, but there is no process group yet.
        """
        # Importing megatron-core takes seconds, and its groups cannot exist unless someone already has.
        megatron = sys.modules.get("megatron.core.parallel_state")
        if megatron is not None and megatron.model_parallel_is_initialized():
            # While NeMo-Aligner is resharded for inference, only it knows that there are more data-parallel ranks.
            # Its context-parallel getters raise.
            data_parallel = sys.modules.get("nemo_aligner.utils.parallel_state", megatron)
            return cls(
                dp_rank=data_parallel.get_data_parallel_rank(),
                dp_size=data_parallel.get_data_parallel_world_size(),
                cp_rank=megatron.get_context_parallel_rank(),
                cp_size=megatron.get_context_parallel_world_size(),
            )
        distributed = sys.modules.get("torch.distributed")
        if distributed is not None and distributed.is_available() and distributed.is_initialized():
            return cls(dp_rank=distributed.get_rank(), dp_size=distributed.get_world_size())
        world_size = os.environ.get("WORLD_SIZE", "").strip()
        if world_size not in ("", "0", "1"):
            raise ConfigError(
                f"WORLD_SIZE={world_size}, but there is no process group yet, so every process would read the data "
                "of rank 0. Call torch.distributed.init_process_group first (and initialize_model_parallel, with "
                "megatron-core), or pass topology=Topology(dp_rank=..., dp_size=...)."
            )
        return cls()

    @classmethod
    def from_mesh(
        cls, mesh: "DeviceMesh", dp: str | tuple[str, ...] = "dp", cp: str | tuple[str, ...] | None = None
    ) -> "Topology":
        """Read this process's topology from a torch `DeviceMesh`.

        Processes that differ only in the dimensions that are not named, such as tensor parallelism, get equal batches.

        Args:
            mesh: A mesh whose dimensions have names.
            dp: The name of the data-parallel dimension, or a tuple of names such as `("replicate", "shard")`.
            cp: The name of the context-parallel dimension or a tuple of names, if there is one.

        Returns:
            This process's ranks. Over several dimensions, the last one counts fastest.

        Raises:
            ConfigError: If the mesh lacks a name, a name is given twice, or this process is not in the mesh.

        Example:
            >>> mesh = init_device_mesh("cuda", (4, 2), mesh_dim_names=("dp", "tp"))
            >>> data = DataModule.from_config(config, topology=Topology.from_mesh(mesh))
        """
        dp_names, cp_names = ((names,) if isinstance(names, str) else tuple(names or ()) for names in (dp, cp))
        if len({*dp_names, *cp_names}) < len(dp_names) + len(cp_names):
            raise ConfigError(f"Topology.from_mesh: dp={dp!r} and cp={cp!r} name a dimension twice. Name each once.")
        if not mesh.mesh_dim_names:
            raise ConfigError(
                "Topology.from_mesh: the mesh's dimensions have no names. Pass mesh_dim_names to init_device_mesh."
            )
        if mesh.get_coordinate() is None:
            raise ConfigError("Topology.from_mesh: this process is not in the mesh. Pass the mesh that it trains in.")
        return cls(*_rank_and_size(mesh, dp_names), *_rank_and_size(mesh, cp_names))


def _rank_and_size(mesh: "DeviceMesh", names: tuple[str, ...]) -> tuple[int, int]:
    rank, size = 0, 1
    for name in names:
        try:
            dimension = mesh[name]  # this also finds a flattened dimension, which mesh_dim_names does not list
        except KeyError:
            hint = suggest(name, mesh.mesh_dim_names or ())
            raise ConfigError(f"Topology.from_mesh: the mesh has no dimension {name!r}. {hint}") from None
        rank, size = rank * dimension.size() + dimension.get_local_rank(), size * dimension.size()
    return rank, size
