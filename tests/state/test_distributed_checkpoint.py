"""The real torch.distributed.checkpoint, which brings back only the keys of the dict that it loads into."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from aligner_data import Cursor, DataModule, ResumeError
from tests.modules import blend, module, saved, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

FIXTURES = Path(__file__).parents[1] / "fixtures"
BEFORE = {"blend": blend(a=(8, 2), b=(8, 1), c=(8, 1))}
AFTER = {
    "a source is added": {"blend": blend(a=(8, 2), b=(8, 1), c=(8, 1), d=(8, 1))},
    "the last source is removed": {"blend": blend(a=(8, 2), b=(8, 1))},
    "the first source is removed": {"blend": blend(b=(8, 1), c=(8, 1))},
    "a weight changes": {"blend": blend(a=(8, 1), b=(8, 1), c=(8, 3))},
    "a schedule is added": {**BEFORE, "weight_schedule": [[40, {"c": 1}]]},
    "the batch size changes": {**BEFORE, "global_batch_size": 3},
}


def through_a_plain_dict(data, folder, **options):
    """The state that a plain load gives, or None if torch or `restore` refuses it."""
    loaded = {"data": data.initial_state().to_dict()}
    try:
        dcp.load(loaded, checkpoint_id=folder, **options)
        return data.restore(loaded["data"])
    except dcp.CheckpointException as error:
        assert "Missing key" in str(error)
    except ResumeError as error:
        assert "dcp_to_torch_save" in str(error)
    return None


def by_the_recipe(data, folder):
    dcp_to_torch_save(folder, folder / "whole.pt")
    cursor = Cursor(data)
    cursor.load_state_dict(torch.load(folder / "whole.pt")["data"])
    return cursor.state


def thirty_steps(cursor):
    return [batch.global_sample_ids for batch in islice((batch for _ in range(30) for batch in cursor), 30)]


@pytest.mark.parametrize("step", [6, 8], ids=["at an epoch's end", "within an epoch"])
@pytest.mark.parametrize("change", AFTER)
@pytest.mark.parametrize("recorded", [False, True], ids=["on this resume", "on an earlier one"])
def test_a_change_comes_back_right_through_a_cursor_and_right_or_refused_through_a_dict(
    recorded, change, step, tmp_path
):
    writer, data = module(**BEFORE), module(**AFTER[change], on_change="continue")
    state = writer.skip(writer.initial_state(), step)
    if recorded:
        writer, state = data, data.skip(data.restore(saved(state)), 2)
    from_json = data.restore(saved(state))
    dcp.save({"data": state.to_dict(), "cursor": Cursor(writer, state)}, checkpoint_id=tmp_path)

    cursor = Cursor(data)
    dcp.load({"cursor": cursor}, checkpoint_id=tmp_path)
    assert thirty_steps(cursor) == train(data, 30, from_json)[0]
    assert through_a_plain_dict(data, tmp_path) in (None, from_json)
    assert through_a_plain_dict(data, tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)) in (
        None,
        from_json,
    )
    assert by_the_recipe(data, tmp_path) == from_json


def test_an_unchanged_run_with_new_features_comes_back_through_a_dict(tmp_path):
    data = module(**AFTER["a schedule is added"], deduplicate="row")
    state = data.skip(data.initial_state(), 14)
    dcp.save({"data": state.to_dict()}, checkpoint_id=tmp_path)
    assert through_a_plain_dict(data, tmp_path) == state


@pytest.mark.parametrize(
    "name", ["unchanged-blend", "columns", "dataset", "ppo", "splits", "changed-blend", "removed-source"]
)
def test_a_state_of_the_release_loads_if_it_has_no_change_and_the_recipe_recovers_the_others(
    name, tmp_path, monkeypatch
):
    monkeypatch.chdir(FIXTURES)
    monkeypatch.syspath_prepend(FIXTURES)
    stored = json.loads((FIXTURES / f"state-v1-{name}.json").read_text())
    data = DataModule.from_config({"tokenizer": "builtin", "micro_batch_size": 1, **stored["config"]})
    dcp.save({"data": stored["state"]}, checkpoint_id=tmp_path)
    state = by_the_recipe(data, tmp_path)
    assert json.loads(json.dumps(train(data, 6, state)[0])) == stored["follows"]["steps"]
    assert through_a_plain_dict(data, tmp_path) == (state if len(stored["state"]["changes"]) == 1 else None)


def test_a_change_that_format_1_lost_at_an_epochs_end_is_refused_with_the_recipe_unless_changes_are_accepted(tmp_path):
    before, after = module(**BEFORE), module(**AFTER["a weight changes"], on_change="continue")
    state = after.skip(after.restore(saved(before.skip(before.initial_state(), 6))), 2)
    format_1 = {key: value for key, value in saved(state).items() if key != "checksum"} | {"format_version": 1}
    dcp.save({"data": format_1}, checkpoint_id=tmp_path)
    strict = module(**AFTER["a weight changes"])
    assert through_a_plain_dict(strict, tmp_path) is None
    assert by_the_recipe(strict, tmp_path) == state
