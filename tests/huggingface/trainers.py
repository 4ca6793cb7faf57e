"""Tiny trainers, and the plain loop that they are compared with."""

import copy
import functools
from itertools import islice

import datasets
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
    "reward": (trl.RewardTrainer, trl.RewardConfig, "dpo"),
    "kto": (trl.KTOTrainer, trl.KTOConfig, "kto"),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig, "ppo"),
    "classifier": (transformers.Trainer, transformers.TrainingArguments, "sft"),
}
LEARNING_RATE = 0.1
# transformers 5.23 renamed it.
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(transformers.TrainingArguments, name)
)
WITH_LOGITS = {"loss_type": "nll"}  # SFTTrainer's default in TRL 1.10 gives none
datasets.disable_progress_bars()


def tiny_model(lora=False, classes=None, vocabulary=259):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=vocabulary, initializer_range=0.2, **sizes)
    if classes:
        config.num_labels, config.pad_token_id = classes, tokenizer().pad_token_id
    model = (transformers.LlamaForSequenceClassification if classes else transformers.LlamaForCausalLM)(config)
    return peft.get_peft_model(model, lora_config()) if lora else model


@functools.cache
def _builtin():
    return DataModule.from_config({"train": {"dataset": [0]}, "tokenizer": "builtin"}, topology=Topology()).tokenizer


def tokenizer():
    return copy.deepcopy(_builtin())


def table(rows):
    return datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows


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
        "seed": 42,
    }
    generation = {"samples_per_prompt": 3, "max_new_tokens": 3, "string_prompts": "chat"} if task == "ppo" else {}
    return {key: value for key, value in {**config, **generation, **keys}.items() if value is not None}


def arguments(kind, folder, **fields):
    # Adam and clipping would hide a gradient that is wrong by a factor.
    defaults = {"optim": "sgd", "learning_rate": LEARNING_RATE, "max_grad_norm": 0, "max_steps": 7, "logging_steps": 1}
    quiet = {"use_cpu": True, "bf16": False, CHECKPOINTING: False, "disable_tqdm": True}
    return TRAINERS[kind][1](**{"output_dir": str(folder), "save_strategy": "no", **defaults, **quiet, **fields})


def trainer(kind, folder, *, keys=(), fields=(), base=None, **keywords):
    """`keys` go to the data config, `fields` to the trainer's arguments, and `keywords` to its constructor."""
    defaults = {"args": arguments(kind, folder, **dict(fields)), "data": data_config(kind, **dict(keys))}
    return with_data_module(base or TRAINERS[kind][0])(**{**_models(kind, keywords), **defaults, **keywords})


def ported(kind, folder, rows, fields=(), *, adapt=True, base=None, template=None, **keywords):
    """A trainer as a TRL script builds it, for two epochs. With `adapt`, it has the one line more."""
    base, processing_class = base or TRAINERS[kind][0], tokenizer()
    processing_class.chat_template = template or processing_class.chat_template
    args = arguments(kind, folder, **{"max_steps": -1, "num_train_epochs": 2, **dict(fields)})
    defaults = {"args": args, "train_dataset": table(rows), "processing_class": processing_class}
    return (with_data_module(base) if adapt else base)(**{**_models(kind, keywords), **defaults, **keywords})


def _models(kind, keywords):
    models = {"model": tiny_model(classes={"reward": 1, "classifier": 2}.get(kind))}
    if kind in ("dpo", "kto") and "peft_config" not in keywords:
        models["ref_model"] = tiny_model()
    return models | ({"reward_funcs": Reward()} if kind == "grpo" else {})


class Reward:
    """Remembers what it was asked. A completion's reward follows from its tokens and the answer."""

    __name__ = "reward"

    def __init__(self):
        self.seen = []

    def __call__(self, prompts, completion_ids, answer, trainer_state, log_extra, log_metric, **others):
        log_metric("five", 5)
        log_extra("answer", answer)
        self.seen += [(trainer_state.global_step, *row) for row in zip(prompts, answer, completion_ids, strict=True)]
        return [sum(ids) % 5 + float(number) for ids, number in zip(completion_ids, answer, strict=True)]


class StopAfter(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


class Reseed(transformers.TrainerCallback):
    """torch's own loader draws a random number as it starts, and ours does not."""

    def on_step_begin(self, args, state, control, **others):
        torch.manual_seed(2 * state.global_step + args.process_index)


def alone(config):
    """The same steps on one rank, one sample to a micro-batch unless tokens make the steps."""
    padded = {} if "global_batch_tokens" in config else {"pack_to": None, "pack_fixed_shape": False}
    return DataModule.from_config({**config, **padded, "micro_batch_size": 1}, topology=Topology())


def samples_of(data, batch):
    """Each of a step's samples as a micro-batch of its own."""
    return [data.batch_of([each]).micro_batches[0] for each in batch.global_sample_ids]


def real_micro_batches(batches):
    pairs = (pair for batch in batches for pair in zip(batch.micro_batches, batch.micro_batch_ids, strict=True))
    return [tensors for tensors, ids in pairs if ids != [None]]


def log_probabilities(model, tensors):
    """For each row, the sum over its targets."""
    logits = model(input_ids=tensors["input_ids"], attention_mask=tensors.get("attention_mask")).logits[:, :-1]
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
        loss = mean_loss(kind, model, samples_of(data, batch), reference)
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
