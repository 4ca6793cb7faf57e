"""FSDP2 with torch.distributed.checkpoint, resumed on another number of ranks.

torchrun --nproc_per_node=2 fsdp_resume.py run 3
torchrun --nproc_per_node=4 fsdp_resume.py run 8
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from aligner_data import Cursor, DataModule, Topology

CONFIG = {
    "train": "builtin:sft",
    "tokenizer": "builtin",
    "samples_per_epoch": 33,
    "last_batch": "pad",
    "global_batch_size": 8,
    "micro_batch_size": 2,
}
DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")


def train(folder: Path, max_steps: int) -> dict[str, torch.Tensor]:
    """Go on from the newest checkpoint in `folder` to `max_steps`, and save there. Returns the whole weights."""
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),), mesh_dim_names=("dp",))
    topology = Topology.from_mesh(mesh)
    data = DataModule.from_config(CONFIG, topology=topology)
    cursor = Cursor(data)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(data.tokenizer), **sizes))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    if finished := sorted(folder.glob("step-*/.metadata")):  # the file that a save writes last
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments, "data": cursor}, checkpoint_id=finished[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    data.check_ranks(cursor.state)

    while cursor.state.step < max_steps:
        for batch in cursor:  # the rest of the epoch
            for micro_batch in batch.to(DEVICE).micro_batches:
                # The loss is this micro-batch's part of the step's mean, and FSDP divides by the ranks.
                (model(**micro_batch).loss * topology.dp_size).backward()
            optimizer.step()
            optimizer.zero_grad()
            if cursor.state.step == max_steps:
                break
    weights, moments = get_state_dict(model, optimizer)
    checkpoint = folder / f"step-{cursor.state.step:08}"
    dcp.save({"model": weights, "optimizer": moments, "data": cursor}, checkpoint_id=checkpoint)
    if dist.get_rank() == 0:
        print(f"Saved after step {cursor.state.step}, in epoch {cursor.state.epoch}.")
    return {name: tensor.full_tensor() for name, tensor in weights.items()}


if __name__ == "__main__":
    if DEVICE.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(**alone)
    with tempfile.TemporaryDirectory() as temporary:
        folder, steps = sys.argv[1:] or (f"{temporary}/run", 3)
        train(Path(folder), int(steps))
    dist.destroy_process_group()
