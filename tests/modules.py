"""Small data modules, and the one check of resume that every feature goes through."""

import dataclasses
import json
from itertools import islice

import torch

from aligner_data import DataModule, Topology


def chat(number, length=0):
    return {
        "messages": [{"role": "user", "content": f"q{number}"}, {"role": "assistant", "content": "a" * (length + 1)}]
    }


def rows_for(task, count, tag=""):
    """Distinct rows of uneven lengths."""
    if task == "sft":
        return [chat(f"{tag}{row}", row * 7 % 23) for row in range(count)]
    prompts = [{"prompt": f"{tag}{row}" + "?" * (row * 5 % 11)} for row in range(count)]
    if task == "ppo":
        return [{**prompt, "answer": str(row)} for row, prompt in enumerate(prompts)]
    if task in ("kto", "regression"):
        labels = [row % 3 == 0 if task == "kto" else [row, None] for row in range(count)]
        return [{**prompts[row], "completion": "c" * (1 + row % 9), "label": labels[row]} for row in range(count)]
    return [
        {**prompt, "chosen": "y" * (1 + row % 9), "rejected": "n" * (1 + row % 4)} for row, prompt in enumerate(prompts)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def module(rows=12, *, rank=0, ranks=1, cp_rank=0, cp_size=1, **keys):
    """`rows` is a count or a list of records. `train` or `blend` among the keys replaces them."""
    records = rows_for(keys.get("task", "sft"), rows) if isinstance(rows, int) else rows
    defaults = {"train": {"records": records}, "tokenizer": "builtin", "global_batch_size": 4, "micro_batch_size": 1}
    return DataModule.from_config({**defaults, **keys}, topology=Topology(rank, ranks, cp_rank, cp_size))


def blend(task="sft", **sources):
    """Each source is a row count, or (row count, weight)."""
    sizes = {name: each if isinstance(each, tuple) else (each, None) for name, each in sources.items()}
    return {name: {"records": rows_for(task, size, name), "weight": weight} for name, (size, weight) in sizes.items()}


def saved(state):
    return json.loads(json.dumps(state.to_dict()))


def walk(data, state):
    """Yields each batch with the state after it, epoch after epoch."""
    while True:
        for batch in data.train_dataloader(state):
            state = state.advance(batch)
            yield batch, state


def train(data, steps, state=None):
    """The `global_sample_ids` of each step, and the last state."""
    state = state or data.initial_state()
    taken = list(islice(walk(data, state), steps))
    return [batch.global_sample_ids for batch, _ in taken], taken[-1][1] if taken else state


def plain(value):
    """A batch, or any part of one, in a form that == compares."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if hasattr(value, "micro_batches"):
        return plain({**vars(value), "global_sample_ids": value.global_sample_ids})
    return plain(vars(value)) if dataclasses.is_dataclass(value) else value


def check_resume_at_every_step(build, steps):
    """A module from `build()`, given any step's saved state, goes on exactly as the unbroken run did."""
    data = build()
    unbroken = list(islice(walk(data, data.initial_state()), steps))
    states = [data.initial_state(), *(state for _, state in unbroken)]
    resumed = build()
    for step, state in enumerate(states[:-1]):
        restored = resumed.restore(saved(state))
        assert restored == state == data.skip(states[0], step)
        assert restored == data._run.timeline(states[0]).at_consumed(state.consumed_samples)
        rest = list(islice(walk(resumed, restored), steps - step))
        assert [plain(batch) for batch, _ in rest] == [plain(batch) for batch, _ in unbroken[step:]]
        assert rest[-1][1] == states[-1]
        for name, loader in data.validation_dataloaders(state).items():
            assert plain(list(resumed.validation_dataloaders(restored)[name])) == plain(list(loader))


def sides_of(data):
    """The ids of the rows that are trained on, and of those that are validated on."""
    state, samples = data.initial_state(), sum(each["samples"] for each in data.report().values())
    steps, _ = train(data, 3 * -(-samples // data.config.global_batch_size))
    batches = [batch for loader in data.validation_dataloaders(state).values() for batch in loader]
    return {each for ids in steps for each in ids}, {each for batch in batches for each in batch.global_sample_ids}
