"""Our side of each comparison."""

import os
import tempfile
from itertools import islice

import numpy as np
from transformers import AutoTokenizer

from aligner_data import DataModule, MegatronPretrainingRandomBatchSampler, Topology
from tests.benchmarks.meter import fastest
from tests.real_data import SMOLLM

MAX_LENGTH = 32768


def data_module(path, cache, tokenizer=SMOLLM, **keys):
    config = {"train": str(path), "cache_dir": cache, "max_length": MAX_LENGTH, "micro_batch_size": 32, **keys}
    return DataModule.from_config(config, tokenizer=tokenizer)


def prepare(cost, path, cores=None, keep_tokens=True):
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    with tempfile.TemporaryDirectory() as cache:
        with cost.counting():
            data = data_module(path, cache, tokenizer)
        rows = data._corpus.rows["train"]
        arrays = [rows.tokens, rows.mask]
        cost.output = [np.array(array) for array in arrays] if keep_tokens else [int(array.sum()) for array in arrays]


def padded_batches(_cost, path, cache):
    data = data_module(path, cache, last_batch="pad")
    state = data.initial_state()

    def epoch():
        nonlocal state
        for batch in data.train_dataloader(state):
            state = state.advance(batch)

    cost = fastest(epoch, 20)
    cost.output = sum(int(batch.micro_batches[0]["attention_mask"].sum()) for batch in data.train_dataloader(state))
    return cost


def bare_copy(_cost, path, cache):
    """The floor: each row's ids copied from the memory map into one padded array, with no labels or mask."""
    stored = data_module(path, cache)._corpus.rows["train"]
    tokens, offsets = stored.tokens, [0, *stored.lengths().cumsum().tolist()]
    order = np.random.default_rng(0).permutation(len(stored)).tolist()

    def epoch():
        for first in range(0, len(order), 32):
            rows = [tokens[offsets[row] : offsets[row + 1]] for row in order[first : first + 32]]
            padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
            for number, row in enumerate(rows):
                padded[number, : len(row)] = row
        return len(tokens)

    return fastest(epoch, 20)


def first_indices(_cost, total, consumed):
    return fastest(lambda: next(iter(MegatronPretrainingRandomBatchSampler(total, consumed, 4, 512, 3, 8))), 501)


def steady_indices(cost, total):
    with cost.counting():
        cost.output = sum(map(len, MegatronPretrainingRandomBatchSampler(total, 0, 4, 512, 3, 8)))


def warm_start(cost, path, cache):
    with cost.counting():
        data = data_module(path, cache, "builtin", validation=0.01)
        state = data.skip(data.initial_state(), data.steps_per_epoch * 9 // 10)
        cost.output = len(next(iter(data.train_dataloader(data.restore(state.to_dict())))).sample_ids)


def blended_step(_cost, position):
    rows = [{"input_ids": [1, 2 + row % 200, 3 + row // 200]} for row in range(1100)]
    sources = {f"source{number}": {"records": rows, "weight": number + 1} for number in range(100)}
    with tempfile.TemporaryDirectory() as cache:
        data = data_module("unused", cache, "builtin", blend=sources, global_batch_size=512, last_batch="carry")
        states = iter([data.skip(data.initial_state(), position // 512 + 1000 * run) for run in range(21)])
        return fastest(lambda: len(next(iter(data.train_dataloader(next(states)).batch_sampler))), 21)


def dealt(path, cache, steps, **keys):
    """Over `steps` steps of 128 chats on 8 ranks: the share of padding, and the busiest rank's load over the mean."""
    config = {"train": str(path), "cache_dir": cache, "max_length": 4096, "global_batch_size": 128, **keys}
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    modules = [DataModule.from_config(config, topology=Topology(rank, 8), tokenizer=tokenizer) for rank in range(8)]
    rows, real, cells = modules[0]._corpus.rows["train"], [], []
    lengths = rows.lengths().ravel()
    for step in islice(zip(*(data.train_dataloader(data.initial_state()) for data in modules), strict=True), steps):
        real.append([sum(lengths[rows.index_of(row)] for _, row in batch.sample_ids) for batch in step])
        cells.append([sum(each["input_ids"].numel() for each in batch.micro_batches) for batch in step])
    real, cells = np.array(real), np.array(cells)
    return {
        "padding": 1 - real.sum() / cells.sum(),
        "busiest, real tokens": (real.max(1) / real.mean(1)).mean(),
        "worst step": (real.max(1) / real.mean(1)).max(),
        "busiest with padding, over the mean of real tokens": (cells.max(1) / real.mean(1)).mean(),
    }
