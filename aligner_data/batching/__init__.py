"""A step's samples to ranks, micro-batches and tensors. Only making a tensor loads torch."""

from aligner_data.batching.huggingface import HuggingFaceLayout
from aligner_data.batching.layout import Layout
from aligner_data.batching.megatron import MegatronLayout

LAYOUTS: dict[str, type[Layout]] = {"huggingface": HuggingFaceLayout, "megatron": MegatronLayout}
