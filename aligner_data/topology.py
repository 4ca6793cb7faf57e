"""Where this process stands among the ranks that share a step."""

import os
import sys
from dataclasses import dataclass
from numbers import Integral

from aligner_data.errors import ConfigError


@dataclass(frozen=True)
class Topology:
    """This process's data- and context-parallel rank. Tensor- and pipeline-parallel peers have equal topologies."""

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
        """Ask megatron-core if its groups exist, else `torch.distributed`, else stand alone."""
        # Importing megatron-core takes seconds, and its groups cannot exist unless someone already has.
        megatron = sys.modules.get("megatron.core.parallel_state")
        if megatron is not None and megatron.model_parallel_is_initialized():
            return cls(
                dp_rank=megatron.get_data_parallel_rank(),
                dp_size=megatron.get_data_parallel_world_size(),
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
