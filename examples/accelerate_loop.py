"""A plain accelerate loop that resumes on any number of processes.

torchrun --nproc_per_node=2 accelerate_loop.py run 3
python accelerate_loop.py run 8
"""

import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

from aligner_data import Cursor, DataModule

CONFIG = {
    "train": "builtin:sft",
    "tokenizer": "builtin",
    "samples_per_epoch": 33,
    "last_batch": "pad",
    "global_batch_size": 8,
    "micro_batch_size": 2,
}


def train(checkpoint: Path, max_steps: int) -> torch.nn.Module:
    """Go on from `checkpoint`, if it exists, to `max_steps`, and save there."""
    accelerator = Accelerator(cpu=not torch.accelerator.is_available())  # first, since it starts the process group
    data = DataModule.from_config(CONFIG)
    cursor = Cursor(data)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(data.tokenizer), **sizes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model, optimizer = accelerator.prepare(model, optimizer)
    # The scheduler is not prepared, or it would take one step for each process.
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)
    accelerator.register_for_checkpointing(cursor, scheduler)
    if checkpoint.exists():
        accelerator.load_state(str(checkpoint))
    data.check_ranks(cursor.state)

    while cursor.state.step < max_steps:
        for batch in cursor:  # the rest of the epoch
            *earlier, last = batch.to(accelerator.device).micro_batches
            for micro_batch in (*earlier, last):
                with nullcontext() if micro_batch is last else accelerator.no_sync(model):
                    # The loss is this micro-batch's part of the step's mean, and DDP divides by the processes.
                    accelerator.backward(model(**micro_batch).loss * accelerator.num_processes)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if cursor.state.step == max_steps:
                break
    accelerator.save_state(str(checkpoint))
    accelerator.print(f"Saved after step {cursor.state.step}, in epoch {cursor.state.epoch}.")
    return accelerator.unwrap_model(model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder, steps = sys.argv[1:] or (f"{temporary}/run", 3)
        train(Path(folder), int(steps))
    Accelerator().end_training()
