"""The real torch.distributed.checkpoint, which brings back only the keys of the dict that it loads into."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from aligner_data import Cursor, DataModule
from tests.modules import blend, module, rows_for, saved, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

FIXTURES = Path(__file__).parents[1] / "fixtures"
BEFORE = {"blend": blend(a=(8, 2), b=(8, 1), c=(8, 1))}
AFTER = {
    "a source is added": {"blend": blend(a=(8, 2), b=(8, 1), c=(8, 1), d=(8, 1))},
    "the last source is removed": {"blend": blend(a=(8, 2), b=(8, 1))},
    "the first source is removed": {"blend": blend(b=(8, 1), c=(8, 1))},
    "a weight changes": {"blend": blend(a=(8, 1), b=(8, 1), c=(8, 3))},
    "a schedule is added": {**BEFORE, "weight_schedule": [[40, {"c": 1}]]},
    "a row is edited": {"blend": {**blend(a=(8, 2), c=(8, 1)), "b": {"records": rows_for("sft", 7, "b"), "weight": 1}}},
    "the batch size changes": {**BEFORE, "global_batch_size": 3},
}


@pytest.mark.parametrize("change", AFTER)
@pytest.mark.parametrize("recorded", [False, True], ids=["on this resume", "on an earlier one"])
def test_a_dict_and_a_cursor_come_back_whole_whatever_changed(recorded, change, tmp_path):
    writer, data = module(**BEFORE), module(**AFTER[change], on_change="continue")
    state = writer.exclude(writer.skip(writer.initial_state(), 8), [("b", 1)])
    if recorded:
        writer, state = data, data.skip(data.restore(saved(state)), 2)
    dcp.save({"data": state.to_dict(), "cursor": Cursor(writer, state)}, checkpoint_id=tmp_path)

    loaded = {"data": data.initial_state().to_dict(), "cursor": Cursor(data)}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert loaded["data"] == state.to_dict()
    assert loaded["cursor"].state == data.restore(saved(state))


@pytest.mark.parametrize("name", ["unchanged-blend", "dataset", "removed-source"])
def test_a_dict_in_an_older_format_is_refused_by_torch_and_read_by_the_recipe(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    monkeypatch.syspath_prepend(FIXTURES)
    stored = json.loads((FIXTURES / f"state-v1-{name}.json").read_text())
    data = DataModule.from_config({"tokenizer": "builtin", "micro_batch_size": 1, **stored["config"]})
    dcp.save({"data": stored["state"]}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"data": data.initial_state().to_dict()}, checkpoint_id=tmp_path)
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    state = data.restore(torch.load(tmp_path / "whole.pt")["data"])
    assert json.loads(json.dumps(train(data, 6, state)[0])) == stored["follows"]["steps"]
