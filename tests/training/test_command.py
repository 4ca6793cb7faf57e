"""The command line: help, mistakes, sweeps, and users' own configs."""

import subprocess
import sys

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from tests.modules import module, rows_for, write_rows
from tests.training.launching import TASKS, column, command, contents, lines, train

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("words", "expected"),
    [(["--help"], "prepare"), (["--version"], "aligner-data 0."), (["train", "--help"], "--multirun")],
)
def test_help_and_version_answer_without_importing_torch(words, expected):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "aligner_data", *words], capture_output=True, text=True, check=True
    )
    assert expected in result.stdout
    assert "torch" not in {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize("task", TASKS)
def test_each_shipped_config_prints_and_leaves_no_file(task, capsys, tmp_path):
    command("train", "--config-name", task, "--cfg", "job")
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["data"]["task"], config["data"]["train"]) == (task, f"builtin:{task}")
    assert not list(tmp_path.iterdir())


def test_a_command_that_has_ended_leaves_the_next_test_its_own_folder(tmp_path, monkeypatch):
    later = tmp_path / "later"
    later.mkdir()
    write_rows(tmp_path / "chats.jsonl", rows_for("sft", 4))
    write_rows(later / "chats.jsonl", rows_for("sft", 8))
    command("train", "--cfg", "job")
    monkeypatch.chdir(later)
    assert module(train="chats.jsonl").report()["train"]["rows"] == 8
    assert str(tmp_path) not in sys.path


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("data.shufle=true", "Did you mean shuffle?"),
        ("+data.shufle=true", "Did you mean shuffle?"),
        ("trainer.max_step=3", "Did you mean max_steps?"),
        ("+trainer.max_step=3", "Did you mean max_steps?"),
        ("model.nam=x", "Did you mean name?"),
        ("+model.nam=x", "Did you mean name?"),
        ("trainr.max_steps=3", "Did you mean trainer?"),
        ("max_steps=3", "Did you mean trainer.max_steps?"),
        ("trainer.max_steps=many", "many"),
        ("trainer.max_steps=-1", "trainer.max_steps=-1 is out of range"),
        ("trainer.learning_rate=nan", "trainer.learning_rate=nan is out of range"),
        ("trainer.skip_steps=[[5,3]]", "first <= last"),
        ("trainer.skip_steps=[3,5]", "skip_steps"),
        ("trainer.output_dir=${nowhere}", "nowhere"),
        ("data.seed=1,2", "--multirun"),
        ("data.train=[", "data.train"),
        ("format=jsn", "Did you mean json?"),
        ("--config-name=grpo", "grpo"),
        ("data.train=missing.jsonl", "missing.jsonl"),
        ("data.global_batch_size=7", "global_batch_size"),
        ("data.layout=megatron", "Set data.layout=huggingface"),
        ("model.name=/no/such/folder data.train=builtin:sft", "cannot be loaded"),
        ("data.train=my chats.jsonl", "put an argument that holds a space in quotes"),
        ("trainer.output_dir=s3://bucket/run", "Use a local or a mounted folder"),
        ("data.blend.a.storage_options.key=hunter2", "+data.blend.a.storage_options.key='...'"),
        ("data.task=kto", "no reference loop for data.task=kto"),
        ("data.task=regression", "no reference loop for data.task=regression"),
        ("--config-name=kto", "no reference loop for data.task=kto"),
        ("--config-name=ppo data.max_new_tokens=0", "leaves PPO no token to sample"),
        ("--config-name=ppo ppo.reward=final_numbr", "Did you mean final_number?"),
        ("--config-name=ppo ppo.reward=no_such.function", "cannot be imported"),
    ],
)
def test_a_mistake_prints_its_message_exits_non_zero_and_writes_nothing(mistake, message, capsys, tmp_path):
    with pytest.raises(SystemExit) as stop:
        command("train", *mistake.split())
    printed = capsys.readouterr()
    assert stop.value.code == 1
    assert message in printed.err
    assert "Traceback" not in printed.err
    assert printed.out == ""
    assert not list(tmp_path.iterdir())


def test_a_torch_dataset_is_refused(capsys):
    with pytest.raises(SystemExit):
        command("train", "data.validation=null", f"data.train={{_target_:{__name__}.opaque_dataset}}")
    assert "is a torch Dataset" in capsys.readouterr().err


def opaque_dataset():
    import torch

    return torch.utils.data.TensorDataset(torch.arange(64))


def test_each_job_of_a_sweep_has_its_own_folder_and_resumes_only_itself(tmp_path, capsys):
    def sweep(seeds):
        quick = ["trainer.max_steps=1", "trainer.val_check_interval=0", "data.global_batch_size=2"]
        command("train", "--multirun", "trainer.output_dir=runs", *quick, f"data.seed={seeds}")

    sweep("1,2")
    first_sweep = contents(tmp_path)
    sweep("3,1")
    assert first_sweep.items() <= contents(tmp_path).items()
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    jobs = list((tmp_path / "runs").iterdir())
    assert len({str(column(job, "global_sample_ids")) for job in jobs}) == len(jobs) == 3
    assert capsys.readouterr().out == ""


def test_a_job_goes_on_in_the_folder_that_rules_version_1_named(tmp_path):
    (folder := tmp_path / "runs" / "trainer.max_steps-1_trainer.val_check_interval-0-a15421eb48").mkdir(parents=True)
    command("train", "-m", "trainer.output_dir=runs", "trainer.max_steps=1", "trainer.val_check_interval=0")
    assert (list(folder.parent.iterdir()), len(lines(folder))) == ([folder], 1)


def test_a_relative_output_folder_is_resolved_from_the_launch_folder(tmp_path):
    train("run", "trainer.max_steps=1", "hydra.job.chdir=true", "hydra.run.dir=elsewhere")
    assert len(lines(tmp_path / "run")) == 1


def test_a_users_config_folder_can_build_on_a_shipped_config(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "short.yaml").write_text("defaults: [dpo, _self_]\ntrainer: {max_steps: 1, output_dir: run}\n")
    command("train", "--config-dir", "mine", "--config-name", "short", "trainer.val_check_interval=0")
    assert column(tmp_path / "run", "accuracy") == [0.5]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine", "run"]


def test_a_users_own_app_can_use_the_data_group(tmp_path):
    own = "defaults: [{data: dpo}, _self_]\nhydra: {searchpath: [pkg://aligner_data.conf]}\n"
    (tmp_path / "app.yaml").write_text(own)
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        data = instantiate(compose("app", ["data.global_batch_size=6"]).data)
    assert len(next(iter(data.train_dataloader(data.initial_state()))).sample_ids) == 6
