"""All that the tests need from two real processes, in one launch: `torchrun --nproc_per_node=2 two_ranks.py FOLDER`."""

import os
import runpy
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from aligner_data import ConfigError, Cursor, DataModule, build_dataloader, distribute
from tests.huggingface.trainers import Reward, StopAfter, data_config, lora_config, trainer

EXAMPLES = Path(__file__).parents[2] / "examples"
# By name, the trainer, and what else trainers.trainer gets.
RUNS = {
    "plain": ("plain", {}),
    "plain-packed": ("plain", {"keys": {"pack_to": 128}}),
    "sft": ("sft", {"fields": {"include_num_input_tokens_seen": "non_padding"}}),
    "sft-packed": ("sft", {"keys": {"pack_to": 128, "pack_fixed_shape": True}}),
    "sft-lora": ("sft", {"peft_config": lora_config(), "fields": {"seed": 0, "activation_checkpointing": True}}),
    "dpo": ("dpo", {}),
    "dpo-lora": ("dpo", {"peft_config": lora_config(), "fields": {"seed": 0}}),
}
GRPO_LOSSES = ("dapo", "grpo")
STOP = 4


def example(name):
    return runpy.run_path(str(EXAMPLES / name))["train"]


def stopped_run(name, folder):
    kind, options = RUNS[name]
    run = trainer(kind, folder / name, callbacks=[StopAfter(STOP)], **options)
    weights = {name: tensor.clone() for name, tensor in run.model.state_dict().items()}
    run.train()
    return {"start": weights, "history": run.state.log_history[:], "metrics": run.evaluate()}


def adam_resumed_at_an_epochs_end(folder):
    # With Adam's usual epsilon, a gradient that is only rounding noise would move its weight by a whole step.
    fields = {"optim": "adamw_torch", "adam_epsilon": 0.1}
    trainer("sft", folder / "adam", fields=fields, callbacks=[StopAfter(3)]).train()
    torch.distributed.barrier()
    run = trainer("sft", folder / "adam", fields=fields)
    run.train(resume_from_checkpoint=True)
    return run.model.state_dict()


def grpo_run(loss_type, folder):
    reward, fields = Reward(), {"loss_type": loss_type, "log_completions": loss_type == "grpo"}
    run = trainer("grpo", folder / loss_type, reward_funcs=reward, fields=fields, callbacks=[StopAfter(STOP)])
    run.train()
    trained, reward.seen = reward.seen, []
    return {"trained": trained, "metrics": run.evaluate(), "validated": reward.seen, "weights": run.model.state_dict()}


def prepared_loaders():
    data = DataModule.from_config(data_config("sft"))
    cfg = {"model": {"seed": 0, "data": {"num_workers": 0}}}
    loaders = {
        "train": data.train_dataloader(data.initial_state()),
        "validation": data.validation_dataloaders(data.initial_state())["validation"],
        "cursor": Cursor(data),
        "build_dataloader": build_dataloader(cfg, range(16), 0, mbs=2, gbs=4),
        "distribute": distribute(DataLoader(range(16), batch_size=2), consumed_samples=4),
    }
    accelerator, rows = Accelerator(cpu=True), {}
    for name, loader in loaders.items():
        batches = list(accelerator.prepare(loader))
        rows[name] = [row for each in batches for row in (each.tolist() if torch.is_tensor(each) else _rows(each))]
    return rows


def _rows(batch):
    return [sample_id.row for sample_id in batch.sample_ids]


def refusal(action):
    try:
        action()
    except ConfigError as error:
        return str(error)
    return "not refused"


def main(folder):
    rank = int(os.environ["RANK"])
    results = {name: stopped_run(name, folder) for name in RUNS}
    results |= {loss_type: grpo_run(loss_type, folder) for loss_type in GRPO_LOSSES}
    results["adam"] = adam_resumed_at_an_epochs_end(folder)
    results["prepared"] = prepared_loaders()
    results["other seeds"] = refusal(trainer("plain", folder / "seeds", keys={"seed": rank}).train)
    example("accelerate_loop.py")(folder / "accelerate", 3)
    example("fsdp_resume.py")(folder / "fsdp", 3)
    results["without use_cpu"] = refusal(lambda: trainer("plain", folder / "alone", fields={"use_cpu": False}))
    torch.save(results, folder / f"rank-{rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
