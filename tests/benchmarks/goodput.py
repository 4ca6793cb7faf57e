"""How much of the accelerator's time goes to real tokens, and what steps that are counted in tokens cost to find."""

import json
import tempfile
from functools import cache
from itertools import islice

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.benchmarks import ours
from tests.benchmarks.bench import same_work
from tests.benchmarks.meter import Cost, fastest
from tests.real_data import SMOLLM

RANKS, PACK = 8, 4096
LIMITS = {"max_length": PACK, "overlong": "drop", "micro_batch_size": 4}


def goodput(bench):
    """Real tokens over the slots that the slowest of 8 ranks makes all wait for, in an epoch's whole steps."""
    import datasets
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    datasets.disable_progress_bars()

    @cache
    def tokens():
        data = _module(bench, micro_batch_size=1, global_batch_size=1)
        batches = data.train_dataloader(data.initial_state())
        return {batch.sample_ids[0]: batch.micro_batches[0]["input_ids"][0].tolist() for batch in batches}

    def our(**keys):
        modules = [_module(bench, (rank, RANKS), **keys) for rank in range(RANKS)]
        *steps, _ = zip(*(data.train_dataloader(data.initial_state()) for data in modules), strict=True)
        real = sum(len(tokens()[each]) for step in steps for each in step[0].global_sample_ids)
        slots = [[sum(each["input_ids"].numel() for each in batch.micro_batches) for batch in step] for step in steps]
        return real / (RANKS * np.max(slots, axis=1).sum())

    def trl(rows, micro_batch_size, size):
        """TRL's collator pads each micro-batch of a random order, and the ranks take them in turn."""
        collate, rows = DataCollatorForLanguageModeling(0), rows[: len(rows) // size * size]
        firsts = range(0, len(rows), micro_batch_size)
        slots = [collate(rows[first : first + micro_batch_size])["input_ids"].numel() for first in firsts]
        slowest = np.reshape(slots, (len(rows) // size, -1, RANKS)).sum(axis=1).max(axis=1)
        return sum(len(row["input_ids"]) for row in rows) / (RANKS * slowest.sum())

    rows = [{"input_ids": ids} for ids in tokens().values()]
    for size, least in ((32, 0.6), (128, 0.85)):
        unequal, peer = our(global_batch_size=size), trl(rows, 4, size)
        print(f"  {size} samples: TRL {peer:.3f}; equal {our(global_batch_size=size, equal_micro_batches=True):.3f}")
        bench.result(f"Padded goodput, {size} samples a step", 100 * unequal, at_least=100 * least, unit="%")
        bench.result(f"Padded goodput, {size} samples a step, against TRL", unequal / peer)
    fixed = {"pack_to": PACK, "pack_fixed_shape": True}
    peer = sum(map(len, tokens().values())) / PACK / len(pack_dataset(datasets.Dataset.from_list(rows), PACK))
    print(f"  TRL packed in advance {peer:.3f}; 128 samples in fixed packs {our(global_batch_size=128, **fixed):.3f}")
    for packs, least in ((8, 0.98), (64, 0.99)):
        fill = our(global_batch_tokens=packs * PACK, **fixed)
        bench.result(f"The fill of steps of {packs} packs", 100 * fill, at_least=100 * least, unit="%")
        bench.result(f"The fill of steps of {packs} packs, against TRL's packing", fill / peer)


def token_steps(bench):
    """Steps of 64 packs on ten million short chats: the first total_steps(1), and a resume at either end."""
    path = bench.short_file(bench.scaled(10**7))
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        (cold,) = bench.compare(1, preparing=(_prepare, path, folder))
        (scan,) = bench.compare(1, total_steps=(_count_steps, path, folder))
        early, late = bench.compare(
            **{name: (_resume, path, folder, saved) for name, saved in zip(("early", "late"), scan.output, strict=True)}
        )
    bench.result("The first total_steps(1), of preparing's CPU time", 100 * scan.cpu / cold.cpu, at_most=5, unit="%")
    bench.result("A resume at an epoch's end, time over that at its start", late.cpu / early.cpu, at_most=1.2)


def real_model(bench):
    """SmolLM2-135M's forward and backward passes in one process, on the first 10 steps of 32 real chats."""
    # The whole model takes an hour for them, so a fifteenth stands for it: 2 of its 30 layers, and as much of its head.
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).train()
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:2], 2
    model.resize_token_embeddings(model.config.vocab_size // 15)
    model.gradient_checkpointing_enable()  # without which the whole model would need over 16 GB
    modules = [_module(bench, equal_micro_batches=equal) for equal in (False, True)]
    steps = zip(*(data.train_dataloader(data.initial_state()) for data in modules), strict=True)
    tokens, seconds = 0, np.zeros(2)
    for step in islice(steps, bench.scaled(10)):
        unequal, equal = (_train(model, batch) for batch in step)
        same_work(np.allclose(unequal.output, equal.output, rtol=1e-4), "the losses or the gradients differ")
        tokens += sum(int(each["attention_mask"].sum()) for each in step[0].micro_batches)
        seconds += unequal.cpu, equal.cpu
        print(f"  unequal {unequal.cpu:.1f} s, equal {equal.cpu:.1f} s", flush=True)
    print(f"  {tokens / seconds[0]:.0f} and {tokens / seconds[1]:.0f} real tokens a CPU second")
    bench.result("Real tokens a CPU second, against equal micro-batches", seconds[1] / seconds[0], at_least=1.3)


def _module(bench, rank=(0, 1), **keys):
    return ours.data_module(bench.file(), bench.cache, ours.smollm(), rank, **LIMITS | keys)


def _in_tokens(path, folder):
    keys = {"pack_to": PACK, "global_batch_tokens": 64 * PACK, "prepare_processes": 1}
    return ours.data_module(path, folder, ours.smollm(), (0, RANKS), **keys)


def _prepare(cost, path, folder):
    with cost.counting():
        _in_tokens(path, folder)


def _count_steps(cost, path, folder):
    """The output is the stored states after the first step and before the last two."""
    data = _in_tokens(path, folder)
    with cost.counting():
        steps = data.total_steps(1)
    cost.output = [json.dumps(data.skip(data.initial_state(), step).to_dict()) for step in (1, steps - 2)]


def _resume(_cost, path, folder, saved):
    def first_batch():
        data = _in_tokens(path, folder)
        next(iter(data.train_dataloader(data.restore(json.loads(saved)))))

    return fastest(first_batch, 3)


def _train(model, batch):
    """The cost of one step's gradient. The output is its loss and the gradient's norm."""
    cost, loss = Cost(), 0.0
    model.zero_grad()
    with cost.counting():
        for micro_batch in batch.micro_batches:
            ids = micro_batch["input_ids"] % model.config.vocab_size
            inputs = micro_batch | {"input_ids": ids, "labels": ids.masked_fill(micro_batch["labels"] < 0, -100)}
            (own := model(**inputs, use_cache=False).loss).backward()
            loss += own.item()
    cost.output = [loss, float(torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]))]
    return cost


BENCHMARKS = [goodput, token_steps, real_model]
