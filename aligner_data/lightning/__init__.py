"""The data module under Lightning's `Trainer`."""

from aligner_data.lightning.data import LightningData

__all__ = ["LightningData"]
