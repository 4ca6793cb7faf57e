"""The length of a run, and when it saves and evaluates."""

import json
import shutil

import pytest
import transformers

from aligner_data import ResumeError
from tests.huggingface.trainers import StopAfter, distance, logged, ported, trainer
from tests.modules import rows_for
from tests.training.launching import command

pytestmark = pytest.mark.slow

RAMP = {"global_batch_size": 2, "batch_size_schedule": [[17, 8]]}  # epochs of 9, 3 and 3 steps


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def evaluated_at(run):
    return [entry["step"] for entry in run.state.log_history if "eval_loss" in entry]


def test_epochs_of_different_lengths_are_saved_and_evaluated_at_their_ends(tmp_path):
    fields = {"max_steps": -1, "num_train_epochs": 2.5, "save_strategy": "epoch", "eval_strategy": "epoch"}
    run = trainer("sft", tmp_path, keys=RAMP, fields=fields | {"load_best_model_at_end": True})
    run.train()
    assert checkpoints(tmp_path) == evaluated_at(run) == [9, 12, 14]
    assert logged(run.state.log_history, "epoch")[-1] == pytest.approx(2 + 2 / 3)
    assert run.data_state.validation_runs == 3


@pytest.mark.parametrize("last_batch", ["drop", "carry"])
def test_a_run_with_dropout_and_adam_resumes_bitwise_from_every_checkpoint(last_batch, tmp_path):
    def run(folder):
        by_steps = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
        others = {"optim": "adamw_torch", "eval_on_start": True, "restore_callback_states_from_checkpoint": True}
        keys = {"last_batch": last_batch, "limit_val_batches": 1}
        built = trainer("plain", folder, keys=keys, fields={"max_steps": 5, **by_steps, **others})
        built.model.model.layers[0].self_attn.attention_dropout = 0.5
        return built

    unbroken = run(tmp_path / "unbroken")
    unbroken.train()
    assert evaluated_at(unbroken) == [0, 2, 4, 5]
    for step in range(1, 6):  # the last one is a finished run
        resumed = run(tmp_path / str(step))
        resumed.train(str(tmp_path / "unbroken" / f"checkpoint-{step}"))
        assert (resumed.state.global_step, resumed.data_state) == (5, unbroken.data_state)
        assert distance(resumed.model, unbroken.model) == 0


def test_num_train_epochs_follows_a_batch_size_that_changed_on_resume(tmp_path):
    fields = {"max_steps": -1, "num_train_epochs": 3}
    trainer("plain", tmp_path, fields=fields, callbacks=[StopAfter(4)]).train()
    run = trainer("plain", tmp_path, fields=fields, keys={"global_batch_size": 4, "on_change": "continue"})
    run.train(resume_from_checkpoint=True)
    assert (run.state.global_step, run.state.max_steps, run.state.epoch) == (4 + 3 + 5, 12, 3)
    assert run.data_state.consumed_samples == 3 * 17


def test_a_step_that_is_longer_than_an_epoch_ends_several(tmp_path):
    keys = {"last_batch": "carry", "samples_per_epoch": 3}
    run = trainer("plain", tmp_path, keys=keys, fields={"max_steps": 3})
    run.train()
    assert (run.state.global_step, run.data_state.consumed_samples) == (3, 24)


def test_every_callback_sees_the_state_of_the_trainers_step_and_training_again_starts_again(tmp_path):
    seen = []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **others):
            seen.append((state.global_step, run.data_state.step))

        on_step_end = on_pre_optimizer_step

    run = trainer("plain", tmp_path, fields={"max_steps": 2}, keys={"num_workers": 1}, callbacks=[Watch()])
    run.train()
    run.train()
    assert seen == [(0, 0), (1, 1), (1, 1), (2, 2)] * 2


def test_a_checkpoint_without_its_own_data_state_is_refused(tmp_path):
    run = trainer("plain", tmp_path, fields={"max_steps": 2, "save_strategy": "steps", "save_steps": 1})
    run.train()
    first, second = (tmp_path / f"checkpoint-{step}" / "data_state.json" for step in (1, 2))
    assert run.data.restore(json.loads(second.read_text())) == run.data_state
    shutil.copy(first, second)
    with pytest.raises(ResumeError, match="data state of step 1 and the trainer's state of step 2"):
        run.train(resume_from_checkpoint=True)
    second.unlink()
    with pytest.raises(ResumeError, match=r"data_state\.json cannot be read.*start a new run from its weights"):
        run.train(resume_from_checkpoint=True)


def watched(folder, callback=None, rows=None, data=None, **fields):
    """A port on 12 rows in order, 2 to a step, and the rows of each step that it trains."""
    steps = []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **others):
            steps.append([row for _, row in run._batch.global_sample_ids])

    sizes = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
    }
    run = ported("sft", folder, rows or rows_for("sft", 12), sizes | fields, data=data, callbacks=[Watch()])
    if callback:
        event, step, excluded = callback

        def exclude(self, args, state, control, **others):
            if state.global_step == step:
                run.exclude([("train", row) for row in excluded])

        run.add_callback(type("Exclude", (transformers.TrainerCallback,), {event: exclude}))
    return run, steps


@pytest.mark.parametrize(("event", "step"), [("on_step_end", 2), ("on_log", 2), ("on_step_begin", 1)])
def test_rows_that_a_callback_excludes_never_come_and_a_resume_ends_alike(event, step, tmp_path):
    fields = {"save_strategy": "steps", "save_steps": 3, "dataloader_num_workers": int(event == "on_log")}
    fields["dataloader_persistent_workers"] = event == "on_log"
    run, steps = watched(tmp_path, (event, step, [0, 5, 6, 7]), **fields)
    run.train()
    assert steps == [[0, 1], [2, 3], [4, 8], [9, 10], [11], [1, 2], [3, 4], [8, 9], [10, 11]]
    assert (run.state.global_step, run.state.max_steps, run.state.epoch, checkpoints(tmp_path)) == (9, 9, 2, [3, 6, 9])
    resumed, _ = watched(tmp_path / "resumed")
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert distance(resumed.model, run.model) == 0


def test_excluding_the_rest_of_the_last_epoch_ends_the_run_with_a_checkpoint(tmp_path):
    run, steps = watched(tmp_path, ("on_step_end", 2, range(4, 12)), num_train_epochs=1, save_strategy="steps")
    run.train()
    assert (steps, checkpoints(tmp_path)) == ([[0, 1], [2, 3]], [2])


def test_rows_are_excluded_before_a_resume_and_max_steps_stays(tmp_path):
    watched(tmp_path, max_steps=2, save_strategy="steps")[0].train()
    run, steps = watched(tmp_path, max_steps=7)
    run.exclude([("train", row) for row in range(4, 10)])
    run.train(resume_from_checkpoint=True)
    assert steps == [[10, 11], [0, 1], [2, 3], [10, 11], [0, 1]]


def test_one_epoch_stays_one_pass_when_the_rows_change_and_show_follows(tmp_path, capsys):
    rows, fields = rows_for("sft", 12), {"num_train_epochs": 1, "train_sampling_strategy": "random"}
    run, before = watched(tmp_path, rows=rows, **fields)
    run.add_callback(StopAfter(3))
    run.train()
    seen = [rows[row] for step in before for row in step]
    changed = [*rows_for("sft", 5, "new"), *(row for row in reversed(rows) if row != seen[0])]
    run, after = watched(tmp_path, rows=changed, data={"on_change": "continue"}, **fields)
    run.train(resume_from_checkpoint=True)
    seen += [changed[row] for step in after for row in step]
    assert sorted(map(str, seen)) == sorted(map(str, [seen[0], *changed]))
    assert (run.state.global_step, run.state.epoch) == (9, 1)
    assert logged(run.state.log_history, "learning_rate")[-1] == pytest.approx(0.1 / 9)
    for step, expected in ((2, before[1]), (5, after[1])):
        assert [sample["row"] for sample in ask(capsys, tmp_path, "show", f"step={step}")] == expected


def ask(capsys, folder, *words):
    capsys.readouterr()
    command(*words, f"run={folder}", "format=json")
    return json.loads(capsys.readouterr().out)


def test_show_and_find_open_the_output_dir_of_a_port_whose_rows_were_in_memory(tmp_path, capsys):
    run, steps = watched(tmp_path, ("on_step_end", 2, [5, 6]))
    run.train()
    assert steps[2] == [4, 7]
    shown = ask(capsys, tmp_path, "show", "step=3")
    assert [(sample["source"], sample["row"]) for sample in shown] == [("train", 4), ("train", 7)]
    assert "q7" in json.dumps(shown[1])
    assert ask(capsys, tmp_path, "find", "row=7")["steps"] == [step for step, rows in enumerate(steps, 1) if 7 in rows]
