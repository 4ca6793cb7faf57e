"""Fine-tune under Lightning, and resume in the middle of an epoch."""

import tempfile
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import LlamaConfig, LlamaForCausalLM

from aligner_data import Batch
from aligner_data.lightning import LightningData

DATA = {
    "train": "builtin:sft",
    "tokenizer": "builtin",
    "validation": 16,
    "global_batch_size": 8,
    "micro_batch_size": 4,
}


class FineTuning(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        # A Batch is a whole step. A backward pass for each micro-batch keeps only one in memory at a time.
        self.automatic_optimization = False

    def setup(self, stage: str) -> None:
        vocabulary_size = len(self.trainer.datamodule.data.tokenizer)
        torch.manual_seed(0)
        self.model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=vocabulary_size,
                hidden_size=32,
                intermediate_size=64,
                num_hidden_layers=1,
                num_attention_heads=2,
            )
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)

    def training_step(self, batch: Batch) -> None:
        optimizer = self.optimizers()
        optimizer.zero_grad()
        for micro_batch in batch.micro_batches:
            # The loss is already divided by the whole step's tokens, so undo DDP's mean over the ranks.
            self.manual_backward(self.model(**micro_batch).loss * self.trainer.world_size)
        optimizer.step()

    def validation_step(self, batch: Batch) -> None:
        loss = sum(self.model(**micro_batch).loss for micro_batch in batch.micro_batches) * self.trainer.world_size
        # Weighted by each step's tokens, Lightning's mean is the exact mean over the set's tokens.
        self.log("validation_loss", loss, batch_size=batch.global_loss_tokens, sync_dist=True)


def fit(folder: str, resume_from: Path | None = None) -> float:
    """Train to step 12, and return the last validation loss."""
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=12,
        val_check_interval=4,
        callbacks=ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(FineTuning(), datamodule=LightningData(DATA), ckpt_path=resume_from)
    return trainer.callback_metrics["validation_loss"].item()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        unbroken = fit(folder)
        resumed = fit(folder, resume_from=Path(folder) / "step=5.ckpt")
    print(f"validation loss: {unbroken:.6f} unbroken, {resumed:.6f} resumed from step 5")
    if resumed != unbroken:
        raise SystemExit("The resumed run differs.")


if __name__ == "__main__":
    main()
