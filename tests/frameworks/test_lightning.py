"""`LightningData` under a real Trainer: every kind of checkpoint resumes with the batches of an unbroken run."""

import warnings
from functools import partial
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

from aligner_data import ConfigError, DataModule, ResumeError, distribute
from aligner_data.lightning import LightningData
from tests.frameworks.processes import on_processes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error:You're resuming from a checkpoint")]


def records(count, word="train"):
    return {"records": [{"prompt": f"{word} {row}", "completion": "yes"} for row in range(count)]}


CONFIG = {
    "train": records(40),
    "validation": records(10, "check"),
    "tokenizer": "builtin",
    "global_batch_size": 4,
    "micro_batch_size": 2,
}


def rows(sample_ids):
    return [sample.row for sample in sample_ids]


class Recorder(lightning.LightningModule):
    """Notes each step's rows, and each validation's, under the number of the step."""

    def __init__(self, fail_at=None):
        super().__init__()
        self.weight, self.fail_at = torch.nn.Parameter(torch.ones(())), fail_at
        self.trained, self.validated, self.own_rows, self.own_validation_rows = {}, {}, {}, {}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        step = self.global_step + 1
        if step == self.fail_at:
            raise InterruptedError
        self.trained[step], self.own_rows[step] = rows(batch.global_sample_ids), rows(batch.sample_ids)
        return self.weight**2

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if not self.trainer.sanity_checking:
            self.validated.setdefault(self.global_step, []).extend(rows(batch.global_sample_ids))
            self.own_validation_rows.setdefault(self.global_step, []).extend(rows(batch.sample_ids))


class SaveEverywhere(ModelCheckpoint):
    """Saves at each of the places where Lightning's own checkpoints can be taken."""

    def save(self, trainer, place):
        if not trainer.sanity_checking:
            trainer.save_checkpoint(f"{self.dirpath}/{trainer.global_step}-{place}.ckpt")

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch")

    def on_validation_end(self, trainer, _):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "epoch")

    def on_train_end(self, trainer, _):
        self.save(trainer, "end")

    def on_exception(self, trainer, *_):
        self.save(trainer, "exception")


def trainer_with(save_in=None, devices=1, **arguments):
    if devices > 1:
        arguments |= {"strategy": "ddp", "plugins": TorchElasticEnvironment()}
    saving = {"callbacks": SaveEverywhere(save_in)} if save_in else {"enable_checkpointing": False}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    # Searching all installed packages for callbacks takes a quarter of a short fit.
    with mock.patch("lightning.fabric.utilities.registry.entry_points", return_value=[]):
        return lightning.Trainer(accelerator="cpu", devices=devices, **saving, **quiet, **arguments)


def fit(config=CONFIG, resume_from=None, fail_at=None, **arguments):
    model = Recorder(fail_at)
    trainer_with(**arguments).fit(model, datamodule=LightningData(config), ckpt_path=resume_from)
    model.trainer = None  # so that it can be sent to another process
    return model


def plain_loop(config, steps, state=None):
    """The rows of a loop without Lightning, by step."""
    data, trained = DataModule.from_config(config), {}
    state = data.restore(state) if state else data.initial_state()
    while state.step < steps:
        batch = next(iter(data.train_dataloader(state)))
        state = state.advance(batch)
        trained[state.step] = rows(batch.global_sample_ids)
    return trained


def after(step, by_step):
    return {number: value for number, value in by_step.items() if number > step}


def assert_goes_on(resumed, unbroken, step):
    assert resumed.trained == after(step, unbroken.trained)
    # Whether the validation at the saved step is run is Lightning's choice. If it is, its rows must be the same.
    assert resumed.validated in (after(step, unbroken.validated), after(step - 1, unbroken.validated))


SMALL = {"train": records(16)}
RUNS = {
    "defaults": ({"train": records(14)}, {"max_epochs": 2}, 8),
    "several validations an epoch": (SMALL, {"max_epochs": 2, "val_check_interval": 2}, 8),
    "an interval that does not divide the epoch": (SMALL, {"max_epochs": 2, "val_check_interval": 3}, 8),
    "a fraction of every other epoch": (
        SMALL,
        {"max_epochs": 4, "val_check_interval": 0.5, "check_val_every_n_epoch": 2},
        16,
    ),
    "max_steps": (SMALL, {"max_steps": 10}, 10),
    "both limits": (SMALL, {"max_steps": 12, "max_epochs": 3}, 12),
    "an interval across epochs": (
        SMALL,
        {"max_steps": 10, "val_check_interval": 3, "check_val_every_n_epoch": None},
        10,
    ),
    "no validation": (SMALL | {"validation": None}, {"max_epochs": 2}, 8),
    "no validation and max_steps": (SMALL | {"validation": None}, {"max_steps": 10}, 10),
    "limit_train_batches": (SMALL, {"max_epochs": 3, "limit_train_batches": 3}, 9),
    "reloading": (SMALL, {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}, 8),
    "carry": ({"train": records(14), "last_batch": "carry"}, {"max_steps": 11}, 11),
    "carry by epochs": ({"train": records(13), "last_batch": "carry"}, {"max_epochs": 5}, 17),
    "a schedule by epochs": (SMALL | {"batch_size_schedule": [[0, 8], [16, 4]]}, {"max_epochs": 2}, 6),
    "a token budget": ({"train": records(23), "pack_to": 50, "global_batch_tokens": 100}, {"max_epochs": 2}, 6),
    "a schedule": (SMALL | {"batch_size_schedule": [[0, 2], [8, 4]]}, {"max_steps": 14}, 14),
}


@pytest.mark.parametrize(("changes", "arguments", "steps"), RUNS.values(), ids=RUNS)
def test_every_checkpoint_resumes_with_the_batches_of_an_unbroken_run(tmp_path, changes, arguments, steps):
    config = CONFIG | changes
    unbroken = fit(config, save_in=tmp_path, **arguments)
    assert unbroken.trained == plain_loop(config, steps)
    data = DataModule.from_config(config)
    state = data.initial_state()
    for validated in unbroken.validated.values():
        (loader,) = data.validation_dataloaders(state).values()
        assert validated == [row for batch in loader for row in rows(batch.global_sample_ids)]
        state = state.advance_validation()
    checkpoints = sorted(tmp_path.iterdir())
    assert len(checkpoints) > steps
    for path in checkpoints:
        assert_goes_on(fit(config, path, **arguments), unbroken, int(path.name.split("-")[0]))


def test_ten_validations_have_ten_orders_with_or_without_the_sanity_check():
    checked, unchecked = (fit(max_epochs=2, val_check_interval=2, num_sanity_val_steps=steps) for steps in (2, 0))
    assert checked.validated == unchecked.validated
    assert len({tuple(order) for order in checked.validated.values()}) == 10


@pytest.mark.parametrize("schedule", [{}, {"val_check_interval": 4, "check_val_every_n_epoch": None}])
def test_a_step_that_failed_is_taken_again(tmp_path, schedule):
    arguments = {"max_epochs": 2, **schedule}
    with pytest.raises(InterruptedError):
        fit(save_in=tmp_path, fail_at=7, **arguments)
    assert_goes_on(fit(resume_from=tmp_path / "6-exception.ckpt", **arguments), fit(**arguments), 6)


def test_a_run_that_stopped_at_max_steps_can_be_extended_from_lightnings_default_checkpoint(tmp_path):
    unbroken, newest = fit(max_steps=23), None
    for start, stop in [(0, 4), (4, 10), (10, 14), (14, 23)]:
        model, saver = Recorder(), ModelCheckpoint(tmp_path / str(stop))
        trainer = lightning.Trainer(accelerator="cpu", max_steps=stop, callbacks=saver, logger=False)
        trainer.fit(model, datamodule=LightningData(CONFIG), ckpt_path=newest)
        assert model.trained == {step: unbroken.trained[step] for step in range(start + 1, stop + 1)}
        newest = saver.best_model_path


def resume_on_two_processes(folder):
    arguments = {"devices": 2, "max_epochs": 2, "val_check_interval": 2}
    runs = {"unbroken": fit(save_in=folder / "two", **arguments)}
    for name in ("two/4-batch", "two/10-batch", "two/10-epoch", "two/14-validation", "one/5-batch"):
        runs[name] = fit(resume_from=folder / f"{name}.ckpt", **arguments)
    runs["distribute"] = fit_on_own_loader(devices=2)
    rank = torch.distributed.get_rank()
    with pytest.raises(ConfigError, match="seed"):
        fit(CONFIG | {"seed": rank}, fail_at=1, **arguments)
    with pytest.raises(ConfigError, match="step"):
        fit(resume_from=folder / f"two/{3 + 2 * rank}-batch.ckpt", **arguments)
    return runs


def test_two_processes_share_the_steps_of_one_resume_from_either_and_stop_if_they_disagree(tmp_path):
    alone = fit(save_in=tmp_path / "one", max_epochs=2, val_check_interval=2)
    first, second = on_processes(2, partial(resume_on_two_processes, tmp_path))
    own_loader = [row for pair in zip(first.pop("distribute"), second.pop("distribute"), strict=True) for row in pair]
    assert own_loader == fit_on_own_loader()
    for name, step in zip(first, (0, 4, 10, 10, 14, 5), strict=True):
        one, other = first[name], second[name]
        assert_goes_on(one, alone, step)
        for number, trained in one.trained.items():
            assert sorted(one.own_rows[number] + other.own_rows[number]) == sorted(trained)
        for number in one.validated:
            assert sorted(one.own_validation_rows[number] + other.own_validation_rows[number]) == list(range(10))
    assert_goes_on(fit(resume_from=tmp_path / "two/13-batch.ckpt", max_epochs=2, val_check_interval=2), alone, 13)


def fit_on_own_loader(resume_from=None, **arguments):
    class OwnLoader(Recorder):
        def train_dataloader(self):
            loader = distribute(
                DataLoader(range(16), 2, shuffle=True),
                consumed_samples=lambda: loader.consumed_samples_after(self.global_step),
            )
            return loader

        def training_step(self, batch):
            self.trained[self.global_step] = batch.tolist()
            return self.weight**2

        validation_step = None

    model = OwnLoader()
    trainer_with(max_epochs=2, **arguments).fit(model, ckpt_path=resume_from)
    return list(model.trained.values())


def test_a_distributed_loader_of_the_users_own_resumes_under_lightning(tmp_path):
    warnings.simplefilter("ignore")  # Lightning cannot tell that a loader without a state resumes
    unbroken = fit_on_own_loader(save_in=tmp_path)
    assert len(unbroken) == 16
    for step, place in [(3, "batch"), (8, "batch"), (8, "epoch"), (11, "batch")]:
        assert fit_on_own_loader(tmp_path / f"{step}-{place}.ckpt") == unbroken[step:]


def test_a_resume_with_another_batch_size_goes_on_from_the_same_sample(tmp_path):
    fit(save_in=tmp_path, max_epochs=1)
    path, config = tmp_path / "7-batch.ckpt", CONFIG | {"global_batch_size": 8}
    saved = torch.load(path, weights_only=True)["LightningData"]
    assert fit(config, path, max_steps=15).trained == plain_loop(config, 15, saved)
    assert fit(config, path, max_epochs=2).trained == plain_loop(config, 14, saved)


def test_lightnings_epochs_are_the_datas_and_each_ends_in_a_validation():
    model = fit(CONFIG | {"train": records(13), "last_batch": "carry"}, max_epochs=5)
    assert list(model.validated) == [4, 7, 10, 13, 17]
    for epochs, steps in [(1, 1), (4, 2), (6, 2), (7, 3)]:
        tiny = {"train": records(3), "last_batch": "carry", "global_batch_size": 10}
        assert len(fit(CONFIG | tiny, max_epochs=epochs).trained) == steps


def test_a_model_that_asks_for_the_length_of_the_run_resumes_from_any_checkpoint(tmp_path, monkeypatch):
    def configure_optimizers(model):
        assert model.trainer.estimated_stepping_batches >= 6
        return torch.optim.SGD(model.parameters(), lr=0.1)

    monkeypatch.setattr(Recorder, "configure_optimizers", configure_optimizers)
    config = CONFIG | {"train": records(9), "last_batch": "carry"}
    unbroken = fit(config, max_epochs=5)
    fit(config, save_in=tmp_path, max_steps=10)
    for path in tmp_path.iterdir():
        assert_goes_on(fit(config, path, max_epochs=5), unbroken, int(path.name.split("-")[0]))


def test_validate_sees_every_set_whole_in_a_new_order_and_leaves_training_alone(tmp_path):
    sets = {"validation": None, "validation_sets": {"a": records(10, "a"), "b": records(3, "b")}}
    unbroken = fit(CONFIG | sets, save_in=tmp_path, max_epochs=2)
    trainer, data, orders = trainer_with(max_epochs=2), LightningData(CONFIG | sets), []
    for path in (None, None, tmp_path / "10-epoch.ckpt"):
        trainer.validate(model := Recorder(), datamodule=data, ckpt_path=path, verbose=False)
        orders.append(model.validated[0])
    assert [sorted(order[:10]) + sorted(order[10:]) for order in orders] == [[*range(10), *range(3)]] * 3
    assert orders[0] != orders[1]
    assert orders[2] == unbroken.validated[20]
    trainer.fit(model := Recorder(), datamodule=data)
    assert (model.trained, model.validated) == (unbroken.trained, unbroken.validated)


def test_a_checkpoint_saved_after_a_resumed_fit_and_a_validate_is_at_the_end_of_the_fit(tmp_path):
    unbroken = fit(save_in=tmp_path, max_steps=8)
    trainer, model, data = trainer_with(max_steps=5), Recorder(), LightningData(CONFIG)
    trainer.fit(model, datamodule=data, ckpt_path=tmp_path / "2-batch.ckpt")
    trainer.validate(model, datamodule=data, verbose=False)
    trainer.save_checkpoint(tmp_path / "late.ckpt")
    assert fit(resume_from=tmp_path / "late.ckpt", max_steps=8).trained == after(5, unbroken.trained)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"accumulate_grad_batches": 2}, "already a whole optimizer step"),
        ({}, {"overfit_batches": 2}, "the same batches in each epoch"),
    ],
)
def test_a_trainer_setting_that_cannot_be_right_is_refused_before_the_first_step(changes, arguments, message):
    with pytest.raises(ConfigError, match=message):
        fit(CONFIG | changes, fail_at=1, max_epochs=2, **arguments)


def test_a_step_that_takes_two_batches_is_refused():
    class Greedy(Recorder):
        def training_step(self, dataloader_iter):
            next(dataloader_iter), next(dataloader_iter)

    with pytest.raises(ConfigError, match="one batch in each training_step"):
        trainer_with(max_epochs=1).fit(Greedy(), datamodule=LightningData(CONFIG))


def test_a_checkpoint_of_other_data_or_without_a_data_state_is_refused(tmp_path):
    fit(save_in=tmp_path, max_steps=3)
    path = tmp_path / "2-batch.ckpt"
    with pytest.raises(ResumeError, match="seed"):
        fit(CONFIG | {"seed": 1}, path, max_steps=3)
    checkpoint = torch.load(path, weights_only=True)
    for step in (1, 3):
        checkpoint["LightningData"] = torch.load(tmp_path / f"{step}-batch.ckpt", weights_only=True)["LightningData"]
        torch.save(checkpoint, path)
        with pytest.raises(ResumeError, match=f"at step {step}, but its Trainer is at step 2"):
            fit(CONFIG, path, max_steps=3)
    del checkpoint["LightningData"]
    torch.save(checkpoint, path)
    with pytest.raises(ResumeError, match="holds no state"):
        fit(CONFIG, path, max_steps=3)
