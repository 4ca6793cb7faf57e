"""A plain torch loop that stops after any step and goes on with exactly the samples of an unbroken run."""

import tempfile
from pathlib import Path

import torch

from aligner_data import DataModule, SampleId

CONFIG = {"train": "builtin:sft", "tokenizer": "builtin", "global_batch_size": 128, "micro_batch_size": 32}


def train(checkpoint: Path, max_steps: int) -> tuple[list[list[SampleId]], torch.Tensor]:
    """Go on from `checkpoint`, if it exists, to `max_steps`. Returns each step's samples, and the weights."""
    data = DataModule.from_config(CONFIG)
    torch.manual_seed(0)
    model = torch.nn.Embedding(len(data.tokenizer), len(data.tokenizer))  # a token's logits for the next one
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    state = data.initial_state()
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        state = data.restore(saved["data"])

    steps = []
    while state.step < max_steps:
        for batch in data.train_dataloader(state):  # from `state` to the end of its epoch
            for micro_batch in batch.micro_batches:
                logits, targets = model(micro_batch["input_ids"][:, :-1]), micro_batch["labels"][:, 1:]
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
                # Dividing by the whole step's count gives each token the same weight, whatever its micro-batch.
                (loss / batch.global_loss_tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
            state = state.advance(batch)
            steps.append(list(batch.global_sample_ids))
            if state.step == max_steps:
                break
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "data": state.to_dict()}, checkpoint)
    return steps, model.weight


def main() -> None:
    """Compare 8 steps in one go with 3 steps and then 5, which cross the end of an epoch."""
    with tempfile.TemporaryDirectory() as folder:
        unbroken_steps, unbroken_weights = train(Path(folder, "unbroken.pt"), max_steps=8)
        first_steps, _ = train(Path(folder, "resumed.pt"), max_steps=3)
        later_steps, resumed_weights = train(Path(folder, "resumed.pt"), max_steps=8)
    if first_steps + later_steps != unbroken_steps or not torch.equal(resumed_weights, unbroken_weights):
        raise SystemExit("The resumed run differs from the unbroken one.")
    print("Stopped after step 3 of 8 and resumed: the same samples, and bitwise the same weights.")


if __name__ == "__main__":
    main()
