"""Checkpoints, the run's records, and the ways back to an earlier step."""

import errno
import fcntl
import json
import shutil
from unittest import mock

import pytest
import torch

from aligner_data.cache.lock import locking
from aligner_data.errors import DataError, ResumeError
from aligner_data.history import read_history
from aligner_data.training import run_folder
from aligner_data.training.checkpoints import is_whole, list_checkpoints, load_checkpoint, save_checkpoint
from tests.training.launching import assert_same_run, checkpoints, column, contents, lines, newest, train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), "trainer.max_steps=8")


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def refusal(folder, capsys, *overrides, task="sft"):
    before = contents(folder)
    with pytest.raises(SystemExit) as stop:
        train(folder, "trainer.max_steps=10", *overrides, task=task)
    assert stop.value.code == 1
    assert contents(folder) == before
    return capsys.readouterr().err


def test_a_run_stopped_early_and_made_longer_equals_an_unbroken_one_with_the_same_schedule(unbroken, tmp_path):
    for max_steps in (3, 4, 8):
        train(tmp_path, f"trainer.max_steps={max_steps}")
    assert_same_run(tmp_path, unbroken)
    assert newest(tmp_path)["data"] == newest(unbroken)["data"]
    assert [launch.state["step"] for launch in read_history(tmp_path)] == [0, 3, 4]


def test_the_rate_warms_up_and_then_decays(tmp_path):
    train(tmp_path, "trainer.max_steps=8", "trainer.warmup_steps=2", "trainer.learning_rate=0.01")
    rates = column(tmp_path, "learning_rate")
    assert [rates[0], rates[1], rates[7]] == pytest.approx([0.005, 0.01, 0.005])


def test_no_warm_up_starts_at_the_peak_rate(tmp_path):
    train(tmp_path, "trainer.max_steps=1", "trainer.warmup_steps=0", "trainer.learning_rate=0.01")
    assert column(tmp_path, "learning_rate") == [0.01]


def test_a_changed_loss_setting_is_logged_if_the_checkpoint_records_it(tmp_path, capsys):
    train(tmp_path, "trainer.max_steps=1", task="dpo")
    train(tmp_path, "trainer.max_steps=2", "dpo.beta=0.5", task="dpo")
    assert "dpo.beta changes from 0.1 to 0.5" in "".join(capsys.readouterr())
    saved = newest(tmp_path)
    del saved["loss_settings"]
    torch.save(saved, checkpoints(tmp_path)[-1])
    assert column(train(tmp_path, "trainer.max_steps=3", task="dpo"), "step") == [1, 2, 3]


def test_a_copy_under_a_name_of_the_users_own_is_neither_resumed_nor_deleted(run):
    copies = [shutil.copy(checkpoints(run)[0], run / "checkpoints" / name) for name in ("step-best.pt", "step-0.pt")]
    train(run, "trainer.max_steps=9")
    assert read_history(run)[-1].state["step"] == 8
    assert all(path.exists() for path in copies)


def test_no_flipped_bit_and_no_cut_passes_as_whole_and_loads_anything_else(tmp_path):
    save_checkpoint(tmp_path, 1, {"weights": torch.arange(4)}, keep=1)
    (path,) = list_checkpoints(tmp_path)
    saved = path.read_bytes()
    assert is_whole(path)
    for place, byte in enumerate(saved):
        for damaged in (saved[:place], saved[:place] + bytes([byte ^ 1 << place % 8]) + saved[place + 1 :]):
            path.write_bytes(damaged)
            if is_whole(path):
                assert place > len(saved) - 30  # only the checksum itself was hit
                assert load_checkpoint(path)["weights"].tolist() == [0, 1, 2, 3]


def test_only_the_newest_checkpoints_are_kept(unbroken):
    assert [torch.load(path, weights_only=True)["data"]["step"] for path in checkpoints(unbroken)] == [4, 6, 8]


def test_a_complete_run_is_left_as_it_is(run):
    before = contents(run)
    train(run, "trainer.max_steps=8")
    train(run, "trainer.max_steps=5")
    assert contents(run) == before


def test_a_run_ends_at_the_nearer_limit_and_after_one_epoch_with_neither(tmp_path):
    for limits, steps in [([], 2), (["trainer.max_epochs=2", "trainer.max_steps=3"], 3), (["trainer.max_epochs=2"], 4)]:
        assert len(lines(train(tmp_path, "data.samples_per_epoch=16", *limits))) == steps


def flip_a_bit(saved):
    middle = len(saved) // 2
    return saved[:middle] + bytes([saved[middle] ^ 1]) + saved[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda saved: saved[:-100], lambda saved: b"", flip_a_bit])
def test_a_damaged_newest_checkpoint_is_passed_over_with_a_warning(run, unbroken, capsys, damage):
    path = checkpoints(run)[-1]
    path.write_bytes(damage(path.read_bytes()))
    train(run, "trainer.max_steps=8")
    assert f"{path} is damaged" in capsys.readouterr().err
    assert_same_run(run, unbroken)


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(run, capsys):
    for path in checkpoints(run):
        path.write_bytes(b"")
    assert "Every checkpoint" in refusal(run, capsys)


def test_a_checkpoint_from_a_newer_release_is_refused(run, capsys):
    torch.save({"format": 3}, checkpoints(run)[-1])
    assert "has format 3, and this release reads 1. Upgrade" in refusal(run, capsys)


def test_a_checkpoint_that_was_stripped_of_its_optimizer_is_refused(run, capsys):
    torch.save({key: value for key, value in newest(run).items() if key != "optimizer"}, checkpoints(run)[-1])
    assert "lacks optimizer, which a resume needs" in refusal(run, capsys)


def test_a_checkpoint_that_holds_objects_is_not_loaded(run, capsys):
    torch.save({**newest(run), "extra": shutil.Error()}, checkpoints(run)[-1])
    assert "was not written by aligner-data train" in refusal(run, capsys)


def test_another_task_seed_or_model_is_refused(run, capsys):
    assert "data.task=sft, not dpo" in refusal(run, capsys, task="dpo")
    other_seed = refusal(run, capsys, "data.seed=5")
    assert "seed" in other_seed
    assert other_seed.count("start a new run") == 1
    torch.save(newest(run) | {"identity": {"data.task": "sft", "model.name": "big"}}, checkpoints(run)[-1])
    assert "model.name=big, not tiny" in refusal(run, capsys)


def test_a_second_job_in_the_same_folder_is_refused(run, capsys, monkeypatch):
    monkeypatch.setattr(run_folder, "_LOCK_WAIT_SECONDS", 0)
    with locking(run / ".lock"):
        assert "Another job is training" in refusal(run, capsys)


def test_without_file_locks_what_a_killed_job_left_keeps_no_job_out(run, capsys, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (run / ".lock").write_text("4321\nanother-host\n")
    assert column(train(run, "trainer.max_steps=9"), "step")[-1] == 9
    assert "has no file locks" in capsys.readouterr().err


def test_a_full_disk_is_reported_and_costs_no_checkpoint(run, unbroken, capsys, monkeypatch):
    monkeypatch.setattr(torch, "save", mock.Mock(side_effect=RuntimeError("file write failed")))
    with pytest.raises(SystemExit):
        train(run, "trainer.max_steps=9")
    assert "Free some space" in capsys.readouterr().err
    assert [path.read_bytes() for path in checkpoints(run)] == [path.read_bytes() for path in checkpoints(unbroken)]


def test_a_launch_that_is_trained_again_leaves_the_history(run):
    train(run, "trainer.max_steps=9", "data.global_batch_size=4")
    checkpoints(run)[-1].unlink()
    train(run, "trainer.max_steps=9", "data.global_batch_size=6")
    launches = read_history(run)
    assert [(launch.state["step"], launch.data["global_batch_size"]) for launch in launches] == [(0, 8), (8, 6)]
    assert column(run, "consumed_samples")[-2:] == [64, 70]


def test_a_missing_broken_or_newer_history_is_reported(tmp_path):
    with pytest.raises(DataError, match="cannot be read"):
        read_history(tmp_path)
    (tmp_path / "history.json").write_text("[")
    with pytest.raises(DataError, match="not a run's history"):
        read_history(tmp_path)
    (tmp_path / "history.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(ResumeError, match="Upgrade"):
        read_history(tmp_path)


def test_a_branch_from_an_older_checkpoint_skips_a_spike_and_keeps_every_other_step(unbroken, tmp_path):
    before = contents(unbroken)
    branch = [f"trainer.resume_from='{checkpoints(unbroken)[0]}'", "trainer.skip_steps=[[6,7]]"]
    train(tmp_path, *branch, "trainer.max_steps=6")
    train(tmp_path, *branch, "trainer.max_steps=8")
    samples = column(unbroken, "global_sample_ids")
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5, 8]
    assert column(tmp_path, "global_sample_ids") == samples[:5] + samples[7:]
    assert lines(tmp_path)[:5] == lines(unbroken)[:5]
    launches = [(launch.state["step"], launch.skip_steps) for launch in read_history(tmp_path)]
    assert launches == [(0, []), (4, [[6, 7]]), (6, [[6, 7]])]
    assert contents(unbroken) == before


def test_skipping_a_step_that_was_already_trained_is_refused(run, capsys):
    assert "holds step 7, which" in refusal(run, capsys, "trainer.skip_steps=[[7,9]]")


def test_going_back_within_the_same_folder_is_refused(run, capsys):
    assert "a new folder" in refusal(run, capsys, f"trainer.resume_from='{checkpoints(run)[0]}'")


def test_a_gradient_that_is_not_finite_stops_the_run_before_it_is_saved(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path, "trainer.learning_rate=1e30", "trainer.save_interval=1", "trainer.max_steps=20")
    assert "is not finite" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in newest(tmp_path)["model"].values())
