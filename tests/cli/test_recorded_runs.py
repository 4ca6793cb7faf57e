"""Looking at a run runs no code that its folder names, and works on what was only in a program's memory."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from aligner_data.history import record_exclusion, record_launch, record_progress
from tests.modules import module, rows_for, train, write_rows
from tests.training import launching

pytestmark = pytest.mark.slow

SHOUT = "def shout(row):\n    return {'text': row['messages'][0]['content'].upper()}\n"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ids(samples):
    return [(each["source"], each["row"]) for each in samples]


def test_a_transformed_run_is_read_from_the_cache_or_else_with_the_transform_passed_again(tmp_path, ask, refusal):
    (tmp_path / "loud_rows.py").write_text(SHOUT)
    write_rows(tmp_path / "a.jsonl", rows_for("sft", 20))
    transform = "data.transform=loud_rows.shout"
    run = launching.train(
        tmp_path / "run", "data.train=a.jsonl", transform, "data.cache_dir=cache", "trainer.max_steps=1"
    )
    shown = ask("show", "run=run", "step=1")
    assert [list(each) for each in ids(shown)] == launching.lines(run)[0]["global_sample_ids"]
    assert (shown[0]["text"][0], shown[0]["file"]) == ("Q", str(tmp_path / "a.jsonl"))
    assert ask("find", "run=run", f"row={shown[0]['row']}") == {"steps": [1]}

    shutil.rmtree(tmp_path / "cache")
    assert "pass data.transform again" in refusal("show", "run=run", "step=1")
    assert ask("show", "run=run", "step=1", transform) == shown


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    return launching.train(tmp_path_factory.mktemp("plain"), "trainer.max_steps=1", "trainer.val_check_interval=0")


CALL = {"_target_": "planted.call"}


@pytest.mark.parametrize(
    "edit",
    [
        {"transform": "planted.call"},
        {"transform": CALL},
        {"train": CALL},
        {"train": {"records": CALL}},
        {"train": {"path": "builtin:sft", "storage_options": CALL, "system": CALL}},
        {"blend": {"train": "builtin:sft", "columns": {"path": "builtin:sft", "transform": "planted:call"}}},
        {"columns": CALL},
        {"decontaminate": {"path": "builtin:ppo", "transform": "planted.call"}},
        {"validation": CALL},
        {"tokenizer": "remote", "tokenizer_kwargs": {"trust_remote_code": True}},
    ],
    ids=str,
)
def test_nothing_that_a_history_names_is_imported(plain_run, tmp_path, edit):
    planted = f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef call(*args, **keys): pass\n"
    (tmp_path / "remote").mkdir()
    for folder in (tmp_path, tmp_path / "remote"):
        (folder / "planted.py").write_text(planted)
    (folder / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["planted.call"] * 2}}))
    path = shutil.copytree(plain_run, tmp_path / "run") / "history.json"
    history = json.loads(path.read_text())
    history["launches"][0]["data"] |= edit
    path.write_text(json.dumps(history))
    for words in (["show", "step=1"], ["find", "row=0"], ["export", "to=model"]):
        with contextlib.suppress(SystemExit):
            launching.command(*words, "run=run")
    assert not (tmp_path / "ran").exists()


def test_rows_a_tokenizer_and_a_function_that_were_in_memory_are_shown_and_found(tmp_path, ask, refusal):
    keys = {"tokenizer": module().tokenizer, "transform": lambda row: row, "validation": 2, "cache_dir": "cache"}
    data = module(rows_for("sft", 14, "private"), decontaminate=[{"prompt": "qprivate3"}], **keys)
    record_launch("out", data, data.initial_state(), last_step=6)
    record_progress("out", 4)
    steps = train(data, 6)[0]
    shown = [ask("show", "run=out", f"step={step}") for step in (4, 5)]
    assert [ids(samples) for samples in shown] == steps[3:5]
    assert [samples[0]["status"] for samples in shown] == ["trained", "to_come"]
    assert f"user\nqprivate{shown[0][0]['row']}<|im_end|>" in shown[0][0]["text"]
    expected = [number for number, step in enumerate(steps[:4], 1) if steps[3][0] in step]
    assert ask("find", "run=out", f"row={steps[3][0].row}") == {"steps": expected}
    assert not any(b"private" in path.read_bytes() for path in (tmp_path / "out").iterdir())

    shutil.move(tmp_path / "cache", tmp_path / "moved")
    assert "lacks this run's samples" in refusal("show", "run=out", "step=1")
    assert ask("show", "run=out", "step=4", "data.cache_dir=moved") == shown[0]


def test_show_and_find_follow_exclusions_and_forget_those_that_a_resume_undoes(ask):
    data, steps = module(40), []
    record_launch(folder := "first", data, state := data.initial_state(), last_step=14)
    for step in range(7):
        if step == 3:
            record_exclusion(folder, state.step + 1, [("train", row) for row in range(30)])
            record_launch(folder := "out", data, state, last_step=14, continues=Path("first"))
        record_exclusion(folder, state.step, dropped := [("train", step), None])
        taken, state = train(data, 2, data.exclude(state, dropped))
        steps += taken
    for step in (1, 6, 7, 10, 14):
        assert ids(ask("show", "run=out", f"step={step}")) == steps[step - 1]
    for row in (0, 6, 20):
        expected = [number for number, step in enumerate(steps, 1) if ("train", row) in step]
        assert ask("find", "run=out", f"row={row}")["steps"] == expected


def test_the_items_of_a_torch_dataset_are_shown_by_their_numbers(ask):
    data = module(train=torch.utils.data.TensorDataset(torch.arange(12)))
    record_launch("out", data, data.initial_state(), last_step=3)
    assert ids(ask("show", "run=out", "step=2")) == train(data, 2)[0][1]


def test_a_trainers_folder_needs_no_export(refusal):
    data = module()
    record_launch("out", data, data.initial_state(), last_step=3)
    assert "checkpoints are model folders already" in refusal("export", "run=out", "to=model")
