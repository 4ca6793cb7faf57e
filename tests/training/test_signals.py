"""Real processes that are killed or told to stop. ALIGNER_DATA_KILLS sets how many kills each task gets."""

import functools
import io
import os
import random
import signal
import time

import pytest
import torch

from aligner_data.training.journal import read_journal
from tests.training import launching
from tests.training.launching import TASKS, arguments, assert_same_run, exit_codes, start, train_each_in_processes

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("ALIGNER_DATA_KILLS", "2"))
ENDLESS = "trainer.max_steps=1000"  # far enough, and a process that a killed test leaves behind still ends


def last_step(folder):
    return max((entry["step"] for entry in read_journal(folder / "steps.jsonl")), default=0)


def wait_for(condition, ranks):
    while not condition():
        assert all(process.is_alive() for process in ranks)
        time.sleep(0.02)


def die_in_a_checkpoint_write(whole_writes, share):
    """Let `whole_writes` checkpoints through, then write `share` of the next one's bytes and take a SIGKILL."""
    save, remaining = torch.save, iter(range(whole_writes, -1, -1))

    def save_in_part(contents, file):
        if next(remaining):
            return save(contents, file)
        buffer = io.BytesIO()
        save(contents, buffer)
        file.write(buffer.getvalue()[: int(share * buffer.tell())])
        file.flush()
        return os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save_in_part


@pytest.mark.parametrize("task", TASKS)
def test_a_run_killed_at_random_moments_ends_with_the_same_steps_and_bitwise_the_same_weights(tmp_path, task):
    generator = random.Random(task)
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    options = ["data.samples_per_epoch=36", "data.micro_batch_size=8"]
    words = arguments(killed, *options, ENDLESS, task=task)
    for kill in range(KILLS):
        if kill % 2:
            fault = functools.partial(die_in_a_checkpoint_write, generator.randrange(2), generator.random())
            ranks = start(words, prepare=fault)
        else:
            target = last_step(killed) + generator.randint(0, 3)
            ranks = start(words)
            wait_for(lambda target=target: last_step(killed) >= target, ranks)
            time.sleep(generator.uniform(0, 0.15))
            ranks[0].kill()
        assert exit_codes(ranks) == [-signal.SIGKILL]

    end = f"trainer.max_steps={last_step(killed) + 3}"
    train_each_in_processes([arguments(folder, *options, end, task=task) for folder in (killed, unbroken)], processes=1)
    assert_same_run(killed, unbroken)
    assert launching.lines(killed, "validation.jsonl") == launching.lines(unbroken, "validation.jsonl")
    assert not list(killed.rglob(".partial"))


def test_sigterm_to_one_rank_and_its_workers_saves_and_stops_all_ranks_after_the_same_step(tmp_path):
    stopped, unbroken = tmp_path / "stopped", tmp_path / "unbroken"
    quiet = ["trainer.save_interval=0", "trainer.val_check_interval=0", "data.micro_batch_size=4"]
    ranks = start(arguments(stopped, ENDLESS, *quiet, "data.num_workers=1"), processes=2)
    wait_for(lambda: last_step(stopped) >= 2, ranks)
    os.killpg(ranks[1].pid, signal.SIGTERM)
    assert exit_codes(ranks) == [128 + signal.SIGTERM] * 2
    assert launching.newest(stopped)["data"]["step"] == last_step(stopped)

    end = f"trainer.max_steps={last_step(stopped) + 2}"
    train_each_in_processes([arguments(folder, end, *quiet) for folder in (stopped, unbroken)], processes=2)
    assert_same_run(stopped, unbroken)
