"""States in format 3 go on with the samples that followed them when they were stored. Never regenerate the fixture."""

import json
import pickle
from pathlib import Path

import pytest

from aligner_data import DataModule
from aligner_data.order.stored import read_state
from tests.stored.following import what_follows

FOLDER = Path(__file__).parents[1] / "fixtures" / "format-3"
CASES = json.loads((FOLDER / "states.json").read_text())


def row(number):
    """Every fifth has reasoning, and every seventh a second reply. A number above 9999 is a document."""
    if number > 9999:
        return {"text": f"Document {number}. " * (1 + number % 6)}
    reasoning = {"reasoning_content": "Hm."} if number % 5 == 0 else {}
    turns = [{"role": "user", "content": f"q{number}"}, {"role": "assistant", "content": "a", **reasoning}]
    return {"messages": turns * (2 if number % 7 == 0 else 1)}


def opened(config, **keys):
    """A source's `rows` are ranges of the numbers that `row` takes."""
    blend = {name: dict(source) for name, source in config["blend"].items()}
    for source in blend.values():
        source["records"] = [row(number) for start, stop in source.pop("rows") for number in range(start, stop)]
    return DataModule.from_config({"tokenizer": "builtin", "ignore": ["reasoning"], **config, "blend": blend, **keys})


@pytest.mark.parametrize("name", CASES)
def test_a_state_goes_on_with_its_samples_on_a_machine_with_an_empty_cache(name, tmp_path):
    case = CASES[name]
    data = opened(case["config"], cache_dir=tmp_path)
    state = data.restore(case["state"])
    assert state == read_state(case["state"]) == pickle.loads((FOLDER / "states.pickle").read_bytes())[name]
    assert state.changes == case["changes"]
    assert what_follows(data, state, len(case["follows"]["steps"])) == case["follows"]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "excluded" in case])
def test_excluded_rows_are_recognised_by_their_stored_identities(name):
    case = CASES[name]
    blend = {}
    for key, source in case["config"]["blend"].items():
        new = source["rows"][0][0] + 9000
        blend[key] = {**source, "rows": [[new, new + 1], *source["rows"]]}
    data = opened({**case["config"], "blend": blend}, on_change="restart")
    state = data.restore(case["state"])
    drawn = {(each.source, each.row - 1) for batch in data.train_dataloader(state) for each in batch.global_sample_ids}
    assert len(drawn) > 10
    assert not drawn & {tuple(each) for each in case["excluded"]}
