"""A Lightning run that notes its samples."""

import lightning
import torch

from aligner_data.lightning import LightningData
from tests.stored.following import samples_of


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = {"steps": {}, "validation": {}}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        self.seen["steps"][str(self.global_step + 1)] = samples_of(self.trainer.datamodule.data, batch)
        return self.weight**2

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            samples = samples_of(self.trainer.datamodule.data, batch)
            self.seen["validation"].setdefault(str(self.global_step), []).append(samples)


def fit(config, checkpoint=None, **arguments):
    """The trainer after its run, and the samples by step."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer, model = lightning.Trainer(accelerator="cpu", enable_checkpointing=False, **quiet, **arguments), Recorder()
    trainer.fit(model, datamodule=LightningData(config), ckpt_path=checkpoint)
    return trainer, model.seen
