"""Tiny trainers, and the plain loop that they are compared with."""

import copy
from itertools import islice

import peft
import torch
import transformers
import trl
from torch.nn import functional

from aligner_data import DataModule, Topology
from aligner_data.huggingface import with_data_module
from tests.modules import rows_for, walk

TRAINERS = {
    "plain": (transformers.Trainer, transformers.TrainingArguments, "sft"),
    "sft": (trl.SFTTrainer, trl.SFTConfig, "sft"),
    "dpo": (trl.DPOTrainer, trl.DPOConfig, "dpo"),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig, "ppo"),
}
LEARNING_RATE = 0.1


def tiny_model(lora=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=259, initializer_range=0.2, **sizes))
    return peft.get_peft_model(model, lora_config()) if lora else model


def lora_config():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def data_config(kind, **keys):
    """An epoch is steps of 8, 8 and 1 samples, so one of two ranks ends it with filler alone."""
    task = TRAINERS[kind][2]
    config = {
        "task": task,
        "train": {"records": rows_for(task, 17)},
        "validation": {"records": rows_for(task, 11, "held")},
        "tokenizer": "builtin",
        "global_batch_size": 8,
        "micro_batch_size": 2,
        "last_batch": "pad",
    }
    generation = {"samples_per_prompt": 2, "max_new_tokens": 3, "string_prompts": "chat"} if task == "ppo" else {}
    return {**config, **generation, **keys}


def arguments(kind, folder, **fields):
    # Adam and clipping would hide a gradient that is wrong by a factor.
    defaults = {"optim": "sgd", "learning_rate": LEARNING_RATE, "max_grad_norm": 0, "max_steps": 7, "logging_steps": 1}
    quiet = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "disable_tqdm": True}
    return TRAINERS[kind][1](**{"output_dir": str(folder), "save_strategy": "no", **defaults, **quiet, **fields})


def trainer(kind, folder, *, keys=(), fields=(), base=None, **keywords):
    """`keys` go to the data config, `fields` to the trainer's arguments, and `keywords` to its constructor."""
    defaults = {"model": tiny_model(), "args": arguments(kind, folder, **dict(fields))}
    if kind == "dpo" and "peft_config" not in keywords:
        defaults["ref_model"] = tiny_model()
    if kind == "grpo":
        defaults["reward_funcs"] = Reward()
    adapted = with_data_module(base or TRAINERS[kind][0])
    return adapted(**{**defaults, "data": data_config(kind, **dict(keys)), **keywords})


class Reward:
    """Remembers what it was asked. A completion's reward is its place among those of its prompt, plus the answer."""

    __name__ = "reward"

    def __init__(self):
        self.seen = []

    def __call__(self, prompts, completion_ids, answer, trainer_state, log_extra, **others):
        log_extra("answer", answer)
        self.seen += [(trainer_state.global_step, *row) for row in zip(prompts, answer, completion_ids, strict=True)]
        return [place % 2 + float(number) for place, number in enumerate(answer)]


class StopAfter(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def alone(config):
    """The same samples on one rank, one to a micro-batch and not packed."""
    return DataModule.from_config({**config, "micro_batch_size": 1, "pack_to": None}, topology=Topology())


def real_micro_batches(batches):
    pairs = (pair for batch in batches for pair in zip(batch.micro_batches, batch.micro_batch_ids, strict=True))
    return [tensors for tensors, ids in pairs if ids != [None]]


def log_probabilities(model, tensors):
    """For each row, the sum over its targets."""
    logits = model(input_ids=tensors["input_ids"], attention_mask=tensors["attention_mask"]).logits[:, :-1]
    return -functional.cross_entropy(logits.transpose(1, 2), tensors["labels"][:, 1:], reduction="none").sum(1)


def mean_loss(kind, model, samples, reference):
    if kind == "dpo":
        ratios = torch.stack([log_probabilities(model, each) - log_probabilities(reference, each) for each in samples])
        return -functional.logsigmoid(0.1 * (ratios[:, 0] - ratios[:, 1])).mean()
    targets = sum((each["labels"][:, 1:] != -100).sum() for each in samples)
    return -sum(log_probabilities(model, each).sum() for each in samples) / targets


def plain_loop(kind, config, model, steps=7, optimizer=None):
    """Trains `model` with the trainer's default schedule, and returns each step's loss."""
    data, reference, losses = alone(config), copy.deepcopy(model).requires_grad_(False), []
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for batch, _ in islice(walk(data, data.initial_state()), steps):
        loss = mean_loss(kind, model, real_micro_batches([batch]), reference)
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def distance(model, other):
    """The largest difference between two models' weights."""
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return max((first - second).abs().max().item() for first, second in pairs)


def logged(history, name):
    return [entry[name] for entry in history if name in entry]
