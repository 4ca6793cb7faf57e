"""The checkpoints that the release 5f4dcc5 saved go on with the samples that it gave. Never regenerate one."""

import json

import pytest

from tests.stored import in_lightning, in_trainers
from tests.stored.following import stored, unpack
from tests.training.launching import checkpoints, command, lines

RUN_FOLDERS, LIGHTNING, TRAINERS = stored("run-folders.json"), stored("lightning.json"), stored("trainers.json")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def after(step, by_step):
    return {number: value for number, value in by_step.items() if int(number) > step}


@pytest.mark.parametrize("name", RUN_FOLDERS)
def test_a_run_folder_or_a_sweep_goes_on_also_from_its_next_checkpoint(name, tmp_path):
    case = RUN_FOLDERS[name]
    unpack("run-folders", tmp_path)
    for resumed_at in (2, 4):
        command("train", *case["words"])
        folders = sorted(path.parent for path in (tmp_path / name).rglob("history.json"))
        assert folders == [tmp_path / folder for folder in case["follows"]]
        for folder, journals in zip(folders, case["follows"].values(), strict=True):
            assert json.loads((folder / "history.json").read_text())["launches"][-1]["state"]["step"] == resumed_at
            for journal, expected in journals.items():
                found = zip(lines(folder, journal), expected, strict=True)
                assert [{key: line[key] for key in keys} for line, keys in found] == expected
            for later in checkpoints(folder)[2:]:
                later.unlink()


def test_show_reads_a_stored_run_folder(tmp_path, capsys):
    unpack("run-folders", tmp_path)
    command("show", "run=sft", "step=3", "format=json")
    shown = [[sample["source"], sample["row"]] for sample in json.loads(capsys.readouterr().out)]
    assert shown == RUN_FOLDERS["sft"]["follows"]["sft"]["steps.jsonl"][2]["global_sample_ids"]


@pytest.mark.parametrize("name", LIGHTNING)
def test_a_lightning_checkpoint_goes_on_also_after_it_is_saved_again(name, tmp_path):
    case = LIGHTNING[name]
    unpack("lightning", tmp_path)
    assert in_lightning.fit(case["config"], f"{name}.ckpt", **case["arguments"])[1] == case["follows"]
    stopped = {**case["arguments"], "max_steps": case["step"] + 2}
    in_lightning.fit(case["config"], f"{name}.ckpt", **stopped)[0].save_checkpoint("again.ckpt")
    _, seen = in_lightning.fit(case["config"], "again.ckpt", **case["arguments"])
    assert seen["steps"] == after(case["step"] + 2, case["follows"]["steps"])


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_trainers_checkpoint_goes_on_also_after_it_is_saved_again(kind, tmp_path):
    case = TRAINERS[kind]
    unpack("trainers", tmp_path)
    for step in (3, 6) if kind == "sft" else (3,):
        sequences, losses = in_trainers.train(kind, case["config"], f"{kind}/checkpoint-{step}", **case["fields"])
        assert sequences == after(step, case["sequences"])
        assert losses == pytest.approx(after(step, case["losses"]), abs=1e-3)
