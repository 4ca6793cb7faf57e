"""A Lightning run that was stopped early, or whose data changed, goes on with the right steps and validations."""

import lightning
import pytest
import torch

from aligner_data import DataModule
from aligner_data.lightning import LightningData
from tests.frameworks.test_lightning import CONFIG, Recorder, after, fit, records, rows, trainer_with

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error:You're resuming from a checkpoint")]

FIVE_STEPS = CONFIG | {"train": records(20)}


def assert_is_the_rest(resumed, unbroken, step):
    assert (resumed.trained, resumed.validated) == (after(step, unbroken.trained), after(step, unbroken.validated))


@pytest.mark.parametrize("schedule", [{}, {"val_check_interval": 2}, {"limit_train_batches": 0.8}])
@pytest.mark.parametrize("limits", [{"max_epochs": 3}, {"max_steps": 15}, {"max_steps": 15, "max_epochs": 3}])
def test_a_run_stopped_by_max_steps_goes_on_as_an_unbroken_one(tmp_path, limits, schedule):
    unbroken = fit(FIVE_STEPS, **limits, **schedule)
    for stop in (2, 5, 7):
        fit(FIVE_STEPS, save_in=tmp_path / str(stop), max_steps=stop, **schedule)
        for place in ("epoch", "end"):
            path = tmp_path / f"{stop}/{stop}-{place}.ckpt"
            assert_is_the_rest(fit(FIVE_STEPS, path, **limits, **schedule), unbroken, stop)


def test_a_run_stopped_by_should_stop_goes_on_from_a_checkpoint_or_in_the_same_trainer(tmp_path):
    class Stopping(Recorder):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == 7

    unbroken = fit(FIVE_STEPS, max_epochs=3)
    trainer, model, data = trainer_with(max_epochs=3), Stopping(), LightningData(FIVE_STEPS)
    trainer.fit(model, datamodule=data)
    trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    assert_is_the_rest(fit(FIVE_STEPS, tmp_path / "stopped.ckpt", max_epochs=3), unbroken, 7)
    model.trained, model.validated, trainer.should_stop = {}, {}, False
    trainer.fit(model, datamodule=data)
    assert_is_the_rest(model, unbroken, 7)


def test_a_run_extended_again_and_again_from_last_ckpt_is_an_unbroken_one(tmp_path):
    model, last = Recorder(), None
    for stop in (4, 10, 14, -1):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_last=True)
        trainer = lightning.Trainer(accelerator="cpu", max_steps=stop, max_epochs=2, callbacks=saver, logger=False)
        trainer.fit(model, datamodule=LightningData(CONFIG), ckpt_path=last)
        last = saver.last_model_path
    assert_is_the_rest(model, fit(max_epochs=2), 0)


def test_validation_covers_the_whole_hold_out_of_a_state_resumed_on_more_rows(tmp_path):
    before = CONFIG | {"validation": 8}
    fit(before, save_in=tmp_path, max_steps=2)
    path, grown = tmp_path / "2-end.ckpt", before | {"train": records(64), "on_change": "continue"}
    data = DataModule.from_config(grown)
    (loader,) = data.validation_dataloaders(data.restore(torch.load(path)["LightningData"])).values()
    held_out = sorted(row for batch in loader for row in rows(batch.global_sample_ids))
    assert len(held_out) > 8
    assert sorted(fit(grown, path, max_steps=4, val_check_interval=4).validated[4]) == held_out


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_rows_that_are_excluded_during_or_after_a_step_never_come_again(tmp_path, hook):
    def exclude(model, *_):
        if model.trainer.fit_loop.epoch_loop.total_batch_idx == 1:
            model.trainer.datamodule.exclude(("train", row) for row in gone)

    gone = [row for step in (3, 4) for row in fit(FIVE_STEPS, max_epochs=1).trained[step]]
    model = type("Excluding", (Recorder,), {hook: exclude})()
    trainer_with(save_in=tmp_path, max_epochs=2).fit(model, datamodule=LightningData(FIVE_STEPS))
    for steps in ((1, 2, 3), (4, 5, 6)):
        assert sorted(gone + [row for step in steps for row in model.trained[step]]) == list(range(20))
    assert (len(model.trained), list(model.validated)) == (6, [3, 6])
    assert_is_the_rest(fit(FIVE_STEPS, tmp_path / "3-epoch.ckpt", max_epochs=2), model, 3)


def test_rows_that_are_excluded_before_a_resume_are_left_out_of_it(tmp_path):
    unbroken = fit(FIVE_STEPS, save_in=tmp_path, max_epochs=1)
    model, data = Recorder(), LightningData(FIVE_STEPS)
    data.exclude([("train", row) for row in unbroken.trained[3]])
    trainer_with(max_epochs=1).fit(model, datamodule=data, ckpt_path=tmp_path / "2-batch.ckpt")
    assert sorted(model.trained[3] + model.trained[4]) == sorted(unbroken.trained[4] + unbroken.trained[5])
    assert list(model.validated) == [4]
