"""Stateless, exactly resumable data loading for LLM post-training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import aligner_data.compat.pickles
import aligner_data.config.training  # noqa: F401 (this and the next register the schemas that conf/ builds on)
from aligner_data.config import DataConfig
from aligner_data.errors import AlignerDataError, ConfigError, DataError, ResumeError

if TYPE_CHECKING:
    from aligner_data.batching.batch import Batch, SampleId
    from aligner_data.batching.pack import pack
    from aligner_data.cursor import Cursor
    from aligner_data.module import DataModule
    from aligner_data.order.state import DataState
    from aligner_data.sampling.distribute import distribute
    from aligner_data.sampling.megatron import (
        MegatronPretrainingBatchSampler,
        MegatronPretrainingRandomBatchSampler,
        MegatronPretrainingRandomSampler,
        MegatronPretrainingSampler,
    )
    from aligner_data.sampling.nemo_aligner import build_dataloader
    from aligner_data.topology import Topology

__all__ = [
    "AlignerDataError",
    "Batch",
    "ConfigError",
    "Cursor",
    "DataConfig",
    "DataError",
    "DataModule",
    "DataState",
    "MegatronPretrainingBatchSampler",
    "MegatronPretrainingRandomBatchSampler",
    "MegatronPretrainingRandomSampler",
    "MegatronPretrainingSampler",
    "ResumeError",
    "SampleId",
    "Topology",
    "build_dataloader",
    "distribute",
    "pack",
]

# These load on first use, so that `aligner-data --help` does not wait for torch.
_MODULES = {
    "Batch": "batching.batch",
    "SampleId": "batching.batch",
    "pack": "batching.pack",
    "Cursor": "cursor",
    "DataModule": "module",
    "DataState": "order.state",
    "Topology": "topology",
    "build_dataloader": "sampling.nemo_aligner",
    "distribute": "sampling.distribute",
    **{name: "sampling.megatron" for name in __all__ if name.endswith("Sampler")},
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
