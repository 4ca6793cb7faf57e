import gzip
import pickle
from pathlib import Path

import pytest
import torch

from aligner_data import ConfigError, Cursor, DataConfig, DataModule, ResumeError
from aligner_data.config.resolve import NO_LIMIT, Facts, resolve
from tests.modules import blend, module, saved, train
from tests.stored.following import samples_of, what_follows

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-5f4dcc5"


def in_force(config):
    keys = ("rules_version", "match_inference", "hold_out_by", "string_prompts", "max_length", "overlong", "last_batch")
    return [getattr(config, key) for key in keys]


def old_run(**keys):
    """A state under version 1, and the steps that follow it."""
    data = module(14, rules_version=1, **keys)
    state = data.skip(data.initial_state(), 2)
    return state, train(data, 4, state)[0]


@pytest.mark.parametrize(
    "given, facts, saved_settings, expected",
    [
        ({}, Facts(model_limit=1024), None, [2, True, "prompt", None, 1024, None, "pad"]),
        ({}, Facts(is_torch_dataset=True), None, [2, True, "row", None, NO_LIMIT, None, "carry"]),
        ({"max_length": 9}, Facts(trains_on_all=True), None, [2, False, "prompt", None, 9, None, "pad"]),
        ({"rules_version": 1}, Facts(model_limit=1024), None, [1, False, "row", "auto", 2048, "drop", "drop"]),
        (
            {"last_batch": "carry"},
            Facts(),
            {"rules_version": 1, "max_length": 8192, "last_batch": "pad"},
            [1, False, "row", "auto", 8192, "drop", "carry"],
        ),
    ],
)
def test_unset_keys_follow_the_rules_the_saved_run_and_the_model(given, facts, saved_settings, expected):
    assert in_force(resolve(DataConfig(**given), facts, saved_settings)) == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"validation": 0.2},
        {"train_on": "all"},
        {"train_on": "all", "task": "dpo"},
        {"train_on": "all", "task": "ppo"},
        {"blend": {**blend(a=9), "b": {**blend(b=9)["b"], "train_on": "all"}}},
        {"train": torch.utils.data.TensorDataset(torch.arange(14)), "validation": 2},
    ],
)
def test_the_values_in_force_give_the_same_data(keys):
    data = module(14, **keys)
    assert DataModule.from_config(data.config).initial_state() == data.initial_state()


def test_after_restore_the_module_describes_the_saved_run_and_older_loaders_raise(caplog):
    state, follows = old_run(max_length=999)
    data = module(14)
    new, loader = data.initial_state(), data.train_dataloader(lambda: state)
    assert train(data, 4, data.restore(saved(state)))[0] == follows
    assert (data.config.rules_version, data.config.max_length, data.steps_per_epoch) == (1, 999, 3)
    assert caplog.text.count("keeps its rules") == 1 and "last_batch=drop" in caplog.text
    with pytest.raises(ResumeError, match="built before"):
        iter(loader)
    with pytest.raises(ResumeError, match="rules_version"):
        data.train_dataloader(new)


@pytest.mark.parametrize(
    "read",
    [
        lambda data: data.steps_per_epoch,
        lambda data: data.total_steps(3),
        lambda data: len(Cursor(data)),
        lambda data: len(data.train_dataloader(data.initial_state())),
    ],
)
def test_a_number_of_steps_that_was_read_must_still_hold(read):
    data = module(14)
    read(data)
    with pytest.raises(ResumeError, match=r"learning-rate schedule.*rules_version=1\."):
        data.restore(saved(old_run()[0]))
    assert data.config.rules_version == 2
    assert data.restore(saved(old_run(last_batch="pad")[0])).step == 2


def test_a_version_that_is_named_must_be_the_saved_one_and_a_bare_count_needs_it():
    with pytest.raises(ResumeError, match="began under version 1"):
        module(14, rules_version=2).restore(saved(old_run()[0]))
    with pytest.raises(ConfigError, match="rules_version=1"):
        module(14).state_from_consumed_samples(4)
    with pytest.raises(ConfigError, match="not a version"):
        module(14, rules_version=3)
    assert module(14).state_from_consumed_samples(0).step == 0


@pytest.mark.filterwarnings("ignore")
def test_a_cursor_and_a_loader_that_were_pickled_with_their_module_go_on():
    stored = pickle.loads(gzip.decompress((RELEASE / "modules.pickle.gz").read_bytes()))
    cursor, steps = pickle.loads(pickle.dumps(stored["cursor"])), stored["follows"]["steps"]
    assert what_follows(cursor._data, cursor.state, len(steps)) == stored["follows"]
    assert [samples_of(cursor._data, batch) for batch in stored["loader"]] == steps[:2]
