"""The KTO loss as the manual has it. Under torchrun, this prints its value for a step of seven samples and filler."""

import re
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from tests.modules import module


def manual_loss():
    page, names = (Path(__file__).parents[2] / "docs" / "data-formats.md").read_text(), {}
    exec(next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def kto_losses" in code), names)
    return names["kto_losses"]


def tiny_model(seed):
    """A later seed has larger weights and finds all text less likely, which makes the reference point positive."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(module().tokenizer), initializer_range=0.02 + 0.4 * seed, **sizes)
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    sizes = {"global_batch_size": 8, "micro_batch_size": 2, "rank": dist.get_rank(), "ranks": dist.get_world_size()}
    data = module(7, task="kto", shuffle=False, last_batch="pad", **sizes)
    (batch,) = data.train_dataloader(data.initial_state())
    loss = sum(manual_loss()(tiny_model(0), tiny_model(1), batch)).detach()
    dist.all_reduce(loss)
    if dist.get_rank() == 0:
        print(loss.item())
    dist.destroy_process_group()
