"""Our side of each comparison."""

import os
import subprocess
import sys
import tempfile
from functools import cache

import numpy as np
from huggingface_hub.utils import get_session
from transformers import AutoTokenizer

from aligner_data import DataModule, MegatronPretrainingRandomBatchSampler, Topology
from tests.benchmarks.meter import fastest
from tests.real_data import SMOLLM

MAX_LENGTH = 32768


@cache
def smollm():
    return AutoTokenizer.from_pretrained(SMOLLM)


def data_module(path, cache, tokenizer, rank=(0, 1), **keys):
    config = {"train": str(path), "cache_dir": cache, "max_length": MAX_LENGTH, "micro_batch_size": 32, **keys}
    return DataModule.from_config(config, topology=Topology(*rank), tokenizer=tokenizer)


def prepare(cost, path, keys=None, make_tokenizer=smollm, output=None):
    """A cold preparation, in one process unless `keys` say otherwise. `output` is a function of the DataModule."""
    tokenizer = make_tokenizer()
    with tempfile.TemporaryDirectory() as cache:
        with cost.counting():
            data = data_module(path, cache, tokenizer, **{"prepare_processes": 1, **(keys or {})})
        cost.output = output(data) if output else data.report()["train"].get("tokens")


def ids_and_mask(data, rows=2000):
    """Of the first rows, one after another."""
    ids, mask = [], []
    for row in range(min(rows, data.report()["train"]["kept"])):
        batch = data.batch_of([("train", row)]).micro_batches[0]
        length = int(batch["attention_mask"][0].sum())
        ids.append(batch["input_ids"][0, :length].numpy())
        mask.append(batch["labels"][0, :length].numpy() != -100)
    return np.concatenate(ids), np.concatenate(mask)


def prepare_on_cores(cost, path, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    prepare(cost, path, {"prepare_processes": cores})


def padded_batches(_cost, path, cache):
    data = data_module(path, cache, smollm(), last_batch="pad")
    state = data.initial_state()

    def epoch():
        nonlocal state
        for batch in data.train_dataloader(state):
            state = state.advance(batch)

    cost = fastest(epoch, 20)
    cost.output = sum(int(batch.micro_batches[0]["attention_mask"].sum()) for batch in data.train_dataloader(state))
    return cost


def step_on_ranks(_cost, path, cache, ranks):
    """The first rank's share of a step that has 128 samples for each rank, from a state to tensors."""
    keys = {"global_batch_size": 128 * ranks, "micro_batch_size": 4, "last_batch": "carry"}
    data = data_module(path, cache, smollm(), (0, ranks), layout="megatron", **keys)
    batches = iter(data.train_dataloader(data.initial_state()))
    first = next(batches)
    states = iter([data.skip(data.initial_state(), 3 * run + 1) for run in range(7)])
    cost = fastest(lambda: next(iter(data.train_dataloader(next(states)))), 7)
    cost.output = len(first.sample_ids)
    return cost


def first_indices(_cost, total, consumed):
    return fastest(lambda: next(iter(MegatronPretrainingRandomBatchSampler(total, consumed, 4, 512, 3, 8))), 501)


def steady_indices(cost, total):
    with cost.counting():
        cost.output = sum(map(len, MegatronPretrainingRandomBatchSampler(total, 0, 4, 512, 3, 8)))


def warm_start(cost, path, cache, keys):
    """From a config that names a hub tokenizer to the first batch at 90% of an epoch. The output counts requests."""
    requests = []
    get_session().event_hooks["request"].append(requests.append)
    with cost.counting():
        data = data_module(path, cache, SMOLLM, **keys)
        state = data.skip(data.initial_state(), data.steps_per_epoch * 9 // 10)
        next(iter(data.train_dataloader(data.restore(state.to_dict()))))
    cost.output = len(requests)


def python(cost, arguments, variables=None):
    """A new interpreter, imports included. The output is what it printed, or None if it failed."""
    environment = os.environ | (variables or {})
    with tempfile.TemporaryDirectory() as folder, cost.counting():
        run = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    cost.output = None if run.returncode else run.stdout


def blended_step(_cost, position):
    rows = [{"input_ids": [1, 2 + row % 200, 3 + row // 200]} for row in range(1100)]
    sources = {f"source{number}": {"records": rows, "weight": number + 1} for number in range(100)}
    with tempfile.TemporaryDirectory() as cache:
        data = data_module("unused", cache, "builtin", blend=sources, global_batch_size=512, last_batch="carry")
        states = iter([data.skip(data.initial_state(), position // 512 + 1000 * run) for run in range(21)])
        return fastest(lambda: len(next(iter(data.train_dataloader(next(states)).batch_sampler))), 21)
