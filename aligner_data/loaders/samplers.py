"""The samplers under the name that stored pickles and older programs import them by."""

from aligner_data.samplers.megatron import (
    MegatronPretrainingBatchSampler,
    MegatronPretrainingRandomBatchSampler,
    MegatronPretrainingRandomSampler,
    MegatronPretrainingSampler,
)

__all__ = [
    "MegatronPretrainingBatchSampler",
    "MegatronPretrainingRandomBatchSampler",
    "MegatronPretrainingRandomSampler",
    "MegatronPretrainingSampler",
]
