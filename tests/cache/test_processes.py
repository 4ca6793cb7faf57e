"""The share of cores, the lock and the atomic write."""

import errno
import fcntl
import os
import signal
import time

import pytest
import torch

from aligner_data.cache.atomic import publishing, remove_abandoned, replacing
from aligner_data.cache.lock import Lock, locking
from aligner_data.cache.processes import usable_cores
from tests.cache.sources import exit_codes, forked


@pytest.mark.parametrize(
    ("variables", "bound_to", "accelerators", "share"),
    [
        ({}, 64, 8, 64),
        ({"LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "128"}, 64, 8, 8),
        ({"LOCAL_WORLD_SIZE": "128"}, 64, 0, 1),
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_TASKS_PER_NODE": "1(x16)"}, 64, 8, 16),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 64, 8, 16),
        ({"SLURM_NTASKS_PER_NODE": "4"}, 64, 8, 16),
        ({"SLURM_TASKS_PER_NODE": "8(x2),7", "SLURM_CPUS_ON_NODE": "32"}, 64, 8, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_CPUS_ON_NODE": "64"}, 8, 1, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_TASKS_PER_NODE": "8"}, 64, 8, 64),
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "1"}, 64, 0, 16),
        ({"WORLD_SIZE": "32", "LOCAL_RANK": "1", "NODE_RANK": "3"}, 64, 8, 8),
    ],
)
def test_each_rank_takes_its_share_of_the_node(monkeypatch, variables, bound_to, accelerators, share):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(bound_to), raising=False)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: accelerators)
    assert usable_cores() == share


@pytest.mark.slow
def test_a_lock_has_one_holder_at_a_time(tmp_path):
    count = tmp_path / "count"
    count.write_text("0")

    def add_fifty():
        for _ in range(50):
            with locking(tmp_path / "lock", patience=60) as outcome:
                assert outcome is Lock.HELD
                count.write_text(str(int(count.read_text()) + 1))

    assert exit_codes([forked(add_fifty) for _ in range(4)]) == [0] * 4
    assert (count.read_text(), list(tmp_path.iterdir())) == ("200", [count])


def test_a_killed_holder_frees_its_lock_though_its_child_lives_on(tmp_path):
    reader, writer = os.pipe()

    def hold():
        with locking(tmp_path / "lock"):
            forked(lambda: (os.write(writer, str(os.getpid()).encode()), time.sleep(60)))
            signal.pause()

    holder = forked(hold)
    child = int(os.read(reader, 20))
    with locking(tmp_path / "lock") as while_alive:
        holder.kill()
    with locking(tmp_path / "lock", patience=10) as afterwards:
        os.kill(child, signal.SIGKILL)
    assert (while_alive, afterwards, exit_codes([holder])) == (Lock.BUSY, Lock.HELD, [-signal.SIGKILL])


def test_without_locks_the_file_that_a_killed_job_left_blocks_nobody(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (tmp_path / "lock").write_text("12345\nanother-host\n")
    with locking(tmp_path / "lock", patience=600) as outcome:
        assert outcome is Lock.UNSUPPORTED


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    with replacing(tmp_path / "file") as file:
        file.write(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "file") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("file", b"old")]


def test_what_a_killed_writer_left_is_removed_but_not_what_another_is_writing(tmp_path):
    (tmp_path / "staging").mkdir()
    for name in (
        "done.unit",
        "staging/done.unit.1.partial",
        "staging/old.unit.2.partial",
        "staging/new.unit.3.partial",
    ):
        (tmp_path / name).touch()
    os.utime(tmp_path / "staging/old.unit.2.partial", (0, 0))
    remove_abandoned(tmp_path)
    assert [each.name for each in (tmp_path / "staging").iterdir()] == ["new.unit.3.partial"]


def test_a_writer_is_not_stopped_by_a_faster_one_that_publishes_tidies_up_and_withdraws_the_file(tmp_path):
    plan = tmp_path / "a.plan"
    with publishing(plan, lambda path: path.exists()) as file:
        file.write(b"slow")
        plan.write_bytes(b"fast")
        remove_abandoned(tmp_path)
        plan.unlink()
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
