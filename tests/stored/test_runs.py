"""What the release 5f4dcc5 stored goes on with the samples that it gave. Never regenerate a fixture."""

import json
import pickle
from dataclasses import replace

import pytest
import torch.distributed.checkpoint as dcp

from aligner_data import Cursor
from tests.modules import saved
from tests.stored.following import (
    FOLDER,
    TRL_TEMPLATES,
    config_of_rows,
    digest,
    opened,
    samples_of,
    stored,
    unpack,
    what_follows,
)
from tests.stored.samplers import SAMPLERS, stateful, stateful_steps

STATES, ROWS, LOADERS = stored("states.json"), stored("rows.json"), stored("stateful-loaders.json")
# A new run on these is refused, so they need `rules_version=1`.
REFUSED_AS_NEW = {"too-long", "blend", "phases", "filters", "changed"}

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def among_the_data(monkeypatch):
    monkeypatch.chdir(FOLDER / "data")


def data_of(name):
    return opened(STATES[name]["config"], may_be_refused=name in REFUSED_AS_NEW)


def assert_goes_on(data, state, case):
    assert what_follows(data, state, len(case["follows"]["steps"])) == case["follows"]


@pytest.mark.parametrize("name", STATES)
def test_a_state_goes_on_also_after_it_is_saved_again(name):
    case, data = STATES[name], data_of(name)
    state = data.restore(case["state"])
    assert_goes_on(data, state, case)
    again, data = saved(state), data_of(name)
    for key in ("step", "consumed_samples", "epoch", "validation_runs", "seed"):
        assert again[key] == case["state"][key]
    assert data.restore(again) == state
    assert_goes_on(data, state, case)


@pytest.mark.parametrize("name", ["thinking", "strings", "dataset", "blend"])
def test_a_count_of_samples_goes_on_under_the_rules_that_the_config_names(name):
    case = STATES[name]
    data = opened({**case["config"], "rules_version": 1})
    state = data.state_from_consumed_samples(case["state"]["consumed_samples"])
    assert_goes_on(data, replace(state, validation_runs=case["state"]["validation_runs"]), case)


@pytest.mark.parametrize("name", [name for name, case in STATES.items() if "cursor" in case])
def test_a_cursor_goes_on_also_after_it_is_saved_again(name):
    case, state_dict = STATES[name], STATES[name]["cursor"]
    for expected in case["follows"]["steps"][:2]:
        data = data_of(name)
        cursor = Cursor(data)
        cursor.load_state_dict(state_dict)
        assert samples_of(data, next(iter(cursor))) == expected
        state_dict = cursor.state_dict()


def test_a_cursor_in_a_distributed_checkpoint_goes_on(tmp_path):
    unpack("distributed-checkpoints", tmp_path)
    data = data_of("thinking")
    cursor = Cursor(data)
    dcp.load({"data": cursor}, checkpoint_id=tmp_path / "cursor")
    assert_goes_on(data, cursor.state, STATES["thinking"])


@pytest.mark.parametrize("name", ["thinking", "strings", "dataset", "carry-and-ramp", "phases", "changed"])
def test_a_pickled_state_goes_on_as_it_is_and_through_restore(name):
    state = pickle.loads((FOLDER / "states.pickle").read_bytes())[name]
    data = data_of(name)
    assert_goes_on(data, data.restore(state.to_dict()), STATES[name])
    assert_goes_on(data_of(name), state, STATES[name])


def test_pickled_samplers_give_their_batches():
    for pickled, batches in pickle.loads((FOLDER / "samplers.pickle").read_bytes()):
        assert list(pickle.loads(pickled)) == batches


@pytest.mark.parametrize("name", ROWS)
def test_no_new_rule_for_rows_acts_on_a_stored_run(name, tmp_path):
    case = ROWS[name]
    if "template" in case and digest((TRL_TEMPLATES / case["config"]["chat_template"]).read_text()) != case["template"]:
        pytest.skip("this version of TRL has another template than the run had")
    data = opened(config_of_rows(case, tmp_path), may_be_refused=True)
    assert_goes_on(data, data.restore(case["state"]), case)


@pytest.mark.parametrize("name", [name for name, case in LOADERS.items() if "sampler" in case])
def test_a_stateful_loader_over_a_sampler_goes_on(name):
    case = LOADERS[name]
    loader = stateful(SAMPLERS[case["sampler"]](case["start"]))
    loader.load_state_dict(case["state"])
    assert list(loader) == case["follows"]


def test_a_stateful_loader_over_a_data_module_goes_on_also_after_it_is_saved_again():
    case = LOADERS["data-module"]
    data_state, loader_state = case["data_state"], case["state"]
    for expected in case["follows"]:
        data = opened(case["config"])
        state = data.restore(data_state)
        loader = stateful_steps(data, state)
        loader.load_state_dict(loader_state)
        batch = next(iter(loader))
        assert samples_of(data, batch) == expected
        data_state, loader_state = saved(state.advance(batch)), json.loads(json.dumps(loader.state_dict()))
