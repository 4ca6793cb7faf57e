"""All that the tests need from two real processes, in one launch: `torchrun --nproc_per_node=2 two_ranks.py FOLDER`."""

import os
import runpy
import sys
from itertools import product
from pathlib import Path

import torch
import trl
from accelerate import Accelerator
from torch.utils.data import DataLoader
from trl.chat_template_utils import qwen3_chat_template

from aligner_data import ConfigError, Cursor, DataModule, build_dataloader, distribute
from tests.huggingface.sharded import with_fsdp, with_tensor_parallelism
from tests.huggingface.trainers import (
    CHECKPOINTING,
    WITH_LOGITS,
    Reseed,
    Reward,
    StopAfter,
    data_config,
    lora_config,
    ported,
    table,
    trainer,
)
from tests.modules import rows_for

EXAMPLES = Path(__file__).parents[2] / "examples"
# By name, the trainer, and what else trainers.trainer gets.
RUNS = {
    "plain": ("plain", {}),
    "plain-packed": ("plain", {"keys": {"pack_to": 128}}),
    "sft": ("sft", {"fields": {"include_num_input_tokens_seen": "non_padding"}}),
    "sft-packed": ("sft", {"keys": {"pack_to": 128, "pack_fixed_shape": True}}),
    "sft-tokens": ("sft", {"keys": {"pack_to": 96, "global_batch_tokens": 384, "global_batch_size": None}}),
    "sft-lora": ("sft", {"peft_config": lora_config(), "fields": {"seed": 0, CHECKPOINTING: True}}),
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


def fingerprint_of_rows(prediction):
    """A metric that changes with any row's targets, predictions or place."""
    values = ((prediction.predictions + prediction.label_ids) * (prediction.label_ids != -100))[:, 1:]
    return {"rows": len(values), "fingerprint": int(values.sum(1) @ range(1, len(values) + 1))}


def metrics_of_a_port(folder):
    options = {"compute_metrics": fingerprint_of_rows, "preprocess_logits_for_metrics": lambda x, _: x.argmax(-1)}
    held, fields = table(rows_for("sft", 11, "held")), {"per_device_eval_batch_size": 5, **WITH_LOGITS}  # 10 and 1
    return ported("sft", folder / "port", rows_for("sft", 9), fields, eval_dataset=held, **options).evaluate()


def weights_of_ports(folder):
    """For each trainer, the weights of the plain script and of its port, on rows that fill every step."""

    def reward(completion_ids, **others):
        return [float(sum(ids) % 3) for ids in completion_ids]

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    generation = {"num_generations": 8, "max_completion_length": 3, "shuffle_dataset": False}  # one prompt a step
    ports = {
        "sft": (rows_for("sft", 16), {"average_tokens_across_devices": False}, {}),
        "reward": (rows_for("dpo", 16), {}, {}),
        "grpo": (rows_for("ppo", 2), generation, {"reward_funcs": reward, "callbacks": [Reseed()]}),
    }
    weights = {kind: [] for kind in ports}
    for (kind, (rows, fields, options)), adapt in product(ports.items(), (False, True)):
        fields = {**sizes, "train_sampling_strategy": "sequential", **fields}
        run = ported(kind, folder / "port", rows, fields, adapt=adapt, **options)
        run.train()
        weights[kind].append(run.model.state_dict())
    return weights


def run_with_tools(folder, rows):
    """The prompts that were generated from and the calls that were made, where each first reply calls the tool."""
    prompts, calls = [], []

    def double(number: int) -> int:
        """Doubles a number.

        Args:
            number: What to double.
        """
        calls.append(number)
        return 2 * number

    class Calling(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *others, **keywords):
            prompts.extend(texts := self.processing_class.batch_decode(prompt_ids))
            call = '<tool_call>\n{"name": "double", "arguments": {"number": 21}}\n</tool_call><|im_end|>'
            replies = ["42<|im_end|>" if "<tool_response>\n42" in text else call for text in texts]
            generated = super()._generate_single_turn([ids[-2:] for ids in prompt_ids], *others, **keywords)
            return self.processing_class(replies, add_special_tokens=False)["input_ids"], *generated[1:]

    chats = [{"prompt": [{"role": "user", "content": f"q{row}"}], "answer": "1"} for row in range(3)]
    fields = {
        "num_generations": 3,
        "max_steps": 1,
        "max_completion_length": 200,
        "generation_kwargs": {"max_new_tokens": 1},
    }
    fields |= {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}
    options = {"rows": chats[:2]} if rows == "train_dataset" else {"rows": None, "data": {"train": chats[:2]}}
    options |= {"base": Calling, "template": qwen3_chat_template, "tools": [double], "eval_dataset": table(chats[2:])}
    run = ported("grpo", folder / "tools", fields=fields, **options)
    run.train()
    run.evaluate()
    return prompts, calls


def kto_run(folder):
    """The last step has one sample, so one rank has only filler."""
    run = trainer("kto", folder / "kto", keys={"micro_batch_size": 4}, fields={"max_steps": 3})
    run.train()
    return run.model.state_dict()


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
    # transformers 5.15 loads an optimizer to "cpu:0", which torch does not know.
    torch.serialization.register_package(11, lambda _: None, lambda storage, to: storage if to == "cpu:0" else None)
    results = {name: stopped_run(name, folder) for name in RUNS}
    results |= {loss_type: grpo_run(loss_type, folder) for loss_type in GRPO_LOSSES}
    results["adam"] = adam_resumed_at_an_epochs_end(folder)
    results |= {"metrics": metrics_of_a_port(folder), "ports": weights_of_ports(folder), "kto": kto_run(folder)}
    results["tools"] = {rows: run_with_tools(folder, rows) for rows in ("train_dataset", "data")}
    results["prepared"] = prepared_loaders()
    results["other seeds"] = refusal(trainer("plain", folder / "seeds", keys={"seed": rank}).train)
    example("accelerate_loop.py")(folder / "accelerate", 3)
    example("fsdp_resume.py")(folder / "fsdp", 3)
    results["without use_cpu"] = refusal(lambda: trainer("plain", folder / "alone", fields={"use_cpu": False}))
    results["tensor parallel"] = with_tensor_parallelism(folder / "tensor")
    results["fsdp"] = with_fsdp(folder / "sharded")
    torch.save(results, folder / f"rank-{rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
