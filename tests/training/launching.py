"""Runs `aligner-data train` in this process or in real ones, and reads what it leaves."""

import functools
import json
import multiprocessing
import os
import sys
from unittest import mock

import torch
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig

from aligner_data.cli.main import main
from tests.frameworks.processes import FORK_SERVER, launch_variables

TASKS = ["sft", "dpo", "ppo"]


def arguments(folder, *overrides, task="sft"):
    """A quick run's command line. Later overrides win."""
    quick = ["data.global_batch_size=8", "data.validation=5", "trainer.val_check_interval=2", "trainer.save_interval=2"]
    if task == "ppo":
        quick += ["data.samples_per_prompt=2", "data.max_new_tokens=4"]
    return ["--config-name", task, f"trainer.output_dir='{folder}'", *quick, *overrides]


def command(*words):
    """Run the command in this process, and undo what would have ended with a process of its own."""
    with (
        mock.patch.multiple(sys, argv=["aligner-data", *map(str, words)], path=list(sys.path)),
        mock.patch.dict(os.environ),
        # After --cfg or --info, Hydra would go on resolving relative paths from this folder.
        mock.patch.object(HydraConfig.instance(), "cfg", None),
        # Hydra composes the whole config a first time only to read hydra.mode, which no config here sets.
        mock.patch.object(Hydra, "get_mode", return_value=None),
    ):
        main()


def train(folder, *overrides, task="sft"):
    """Train in this process, and return the folder."""
    command("train", *arguments(folder, *overrides, task=task))
    return folder


def start(words, processes=1, prepare=None):
    """Start the ranks of a run as torchrun would. Each calls `prepare` first."""
    shared = launch_variables(processes)
    # Hiding GPUs lets any number of ranks run on any machine.
    environments = [shared | {"RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""} for rank in range(processes)]
    ranks = [FORK_SERVER.Process(target=_rank, args=(words, environment, prepare)) for environment in environments]
    for process in ranks:
        process.start()
    return ranks


def _rank(words, environment, prepare):
    os.environ.update(environment)
    os.setpgrp()
    # A process that its user started forks its loader's workers.
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    command("train", *words)


def exit_codes(ranks):
    """Wait for the ranks. One that hangs is killed, and has the code None."""
    for process in ranks:
        process.join(180)
    codes = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    return codes


def train_each_in_processes(command_lines, processes):
    """Train several runs, one after another, in one start of real processes."""
    *earlier, last = command_lines
    assert exit_codes(start(last, processes, functools.partial(_train_each, earlier))) == [0] * processes


def _train_each(command_lines):
    with mock.patch("aligner_data.training.ranks.leave"):  # the runs share one process group, as a sweep's jobs do
        for words in command_lines:
            command("train", *words)


def lines(folder, name="steps.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def column(folder, key, name="steps.jsonl"):
    return [line[key] for line in lines(folder, name)]


def checkpoints(folder):
    return sorted(folder.glob("checkpoints/step-*.pt"))


def newest(folder):
    return torch.load(checkpoints(folder)[-1], weights_only=True)


def contents(folder):
    """Every file's bytes, to show that a refused start touched nothing."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_run(folder, other):
    """The same steps.jsonl, and bitwise the same weights."""
    assert (folder / "steps.jsonl").read_bytes() == (other / "steps.jsonl").read_bytes()
    torch.testing.assert_close(newest(folder)["model"], newest(other)["model"], rtol=0, atol=0)
