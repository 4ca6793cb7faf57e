"""The length of a run, and when it saves and evaluates."""

import json
import shutil

import pytest
import transformers

from aligner_data import ResumeError
from tests.huggingface.trainers import StopAfter, distance, logged, trainer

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
