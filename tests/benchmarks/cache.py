"""The cache: what a change to the data costs, how preparation spreads over processes, its memory, and kills."""

import gzip
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np

from tests.benchmarks import cache_rank, ours
from tests.benchmarks.bench import same_work
from tests.cache.sources import killed_after, samples
from tests.real_data import SMOLLM

MB = 10**6
# A process inherits the peak of the one that starts it, so a small one stands in between.
PRINT_PEAK_KIB = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def edit(bench):
    """One of 100 files of 3 MB is edited, against a cold build."""
    with scratch(bench) as folder:
        lines = chat_lines(bench)
        paths = [add_lines(folder / f"{number:03}.jsonl", lines, bench.scaled(3 * MB)) for number in range(100)]

        def change():
            paths[37].write_text(next(lines) + paths[37].read_text())

        _change_against_cold(bench, folder, folder / "*.jsonl", change, "Editing one of 100 files")


def append(bench):
    """1% is appended to a file of 500 MB, against a cold build."""
    with scratch(bench) as folder:
        lines = chat_lines(bench)
        path = add_lines(folder / "chats.jsonl", lines, bench.scaled(500 * MB))
        change = partial(add_lines, path, lines, bench.scaled(5 * MB))
        _change_against_cold(bench, folder, path, change, "Appending 1% to 500 MB")


def _change_against_cold(bench, folder, path, change, label):
    bench.compare(1, before=(_build, path, folder / "kept"))
    size_before = size_of(folder / "kept")
    change()
    again, cold = bench.compare(1, again=(_build, path, folder / "kept"), cold=(_build, path, folder / "cold"))
    same_work(again.output == cold.output, "the batches differ from those of a cold build")
    growth = (size_of(folder / "kept") - size_before) / size_of(folder / "cold")
    bench.result(f"{label}, of a cold build's CPU time", 100 * again.cpu / cold.cpu, at_most=10, unit="%")
    bench.result(f"{label}, of a cold build's disk", 100 * growth, at_most=10, unit="%")


def _build(cost, path, cache):
    with cost.counting():
        data = ours.data_module(path, str(cache), ours.smollm(), prepare_processes=1, global_batch_size=32)
    state, seen = data.initial_state(), hashlib.sha256()
    for batch in data.train_dataloader(state):
        seen.update(repr(batch.sample_ids).encode())
        for name in ("input_ids", "labels"):
            seen.update(batch.micro_batches[0][name].numpy().astype(np.int32))
    cost.output = state.to_dict(), data.report(), seen.hexdigest()


def ranks(bench):
    """16 ranks under torchrun prepare 500 MB, against one. Each rank needs about 700 MiB."""
    with scratch(bench) as folder:
        path = add_lines(folder / "chats.jsonl", chat_lines(bench), bench.scaled(500 * MB))
        (one, key), (all_16, same_key) = (_under_torchrun(bench, path, folder / str(n), n) for n in (1, 16))
        same_work(key == same_key, "the units differ")
        print(f"  1 rank {one:.1f} s of CPU, 16 ranks {all_16:.1f} s together")
        bench.result("16 ranks' CPU time, against one process's", all_16 / one, at_most=1.15)
        # Hashing the file and writing the index are all that one process does alone.
        for name in ("remembered", "sources"):
            shutil.rmtree(folder / "16" / "cache" / name)
        (serial,) = bench.compare(1, hash_and_index=(_reopen, bench.file(), path, folder / "16" / "cache"))
        # Beyond one process's work, each rank goes down the whole list of units, whatever the number of ranks.
        each_rank = max(0, all_16 - one) / 15
        seconds = (serial.cpu + each_rank + (one - serial.cpu) / 64) * 1e9 / serial.output
        print(f"  {serial.output:,} tokens")
        bench.result("Projected, not measured: a billion tokens in one file on 64 cores", seconds, unit=" s")


def _under_torchrun(bench, path, folder, processes):
    folder.mkdir()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes), "--standalone"]
    work = ["-m", cache_rank.__name__, bench.file(), path, folder]
    # On one core, because the same work takes more CPU time where two busy cores share their hardware.
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    subprocess.run([*one_core, *launcher, "--local-addr", "127.0.0.1", *work], check=True)
    results = [file.read_text().split() for file in folder.glob("result-*")]
    return sum(float(seconds) for seconds, _ in results), {key for _, key in results}


def _reopen(cost, sample, path, cache):
    prepare = cache_rank.warm_preparer(sample)
    with cost.counting():
        cost.output = prepare(path, cache).report()["tokens"]


def documents(bench):
    """The peak memory of `aligner-data prepare` on 1,200 documents of 240 kB, imports included."""
    with scratch(bench) as folder:
        text, rows = "\n\n".join(turn["content"] for chat in bench.chats for turn in chat), bench.scaled(1200)
        text *= 1 + 480_000 // len(text)
        with (folder / "documents.jsonl").open("w") as file:
            for start in random.Random(0).sample(range(len(text) - 240_000), rows):
                file.write(json.dumps({"text": text[start : start + 240_000]}) + "\n")
        keys = {"train": file.name, "validation": "null", "cache_dir": folder / "cache", "tokenizer": SMOLLM}
        keys |= {"max_length": 240_000, "global_batch_size": 1, "micro_batch_size": 1}
        command = [sys.executable, "-m", "aligner_data", "prepare", *(f"data.{k}={v}" for k, v in keys.items())]
        output = subprocess.check_output([sys.executable, "-c", PRINT_PEAK_KIB, *command, "format=json"], text=True)
        report, peak = output.splitlines()
        same_work(json.loads(report)["train"]["kept"] == rows, "documents were dropped")
        bench.result("1,200 documents of 240 kB, largest process", int(peak) * 1024 // MB, at_most=600, unit=" MB")


def kills(bench):
    """Fifty kills at random moments of a preparation with three processes, each followed by a restart."""
    with scratch(bench) as folder:
        lines = chat_lines(bench)
        add_lines(folder / "a.jsonl", lines, 6 * MB)
        (folder / "b.jsonl.gz").write_bytes(gzip.compress(add_lines(folder / "b", lines, 7 * MB).read_bytes()))
        (cost,) = bench.compare(1, all_kills=(_kill_and_restart, bench.file(), folder, bench.scaled(50)))
        bench.result(f"Of {bench.scaled(50)} kills, those that ended in other samples", cost.output, at_most=0, unit="")


def _kill_and_restart(cost, sample, folder, wanted):
    prepare = partial(cache_rank.warm_preparer(sample), folder / "*.jsonl*", folder / "cache", 3)
    start = time.perf_counter()
    whole = prepare()
    duration, expected = time.perf_counter() - start, (samples(whole), whole.fingerprint)
    moments, outcomes = random.Random(0), []
    with cost.counting():
        while len(outcomes) < wanted:  # A kill that came too late does not count.
            shutil.rmtree(folder / "cache", ignore_errors=True)
            if killed_after(moments.uniform(0, duration), prepare, with_children=moments.random() < 0.5):
                restarted = prepare()
                outcomes.append((samples(restarted), restarted.fingerprint) == expected)
    cost.output = outcomes.count(False)


@contextmanager
def scratch(bench):
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        yield Path(folder)


def chat_lines(bench):
    """Real chats without end, each with a number of its own at the end of its last reply."""
    for lap in count():
        for number, (*turns, last) in enumerate(bench.chats):
            yield json.dumps({"messages": [*turns, last | {"content": f"{last['content']} ({lap}.{number})"}]}) + "\n"


def add_lines(path, lines, size):
    with path.open("a") as file:
        while size > 0:
            size -= file.write("".join(islice(lines, 10)))
    return path


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


BENCHMARKS = [edit, append, ranks, documents, kills]
