"""States that a release saved must go on with the same samples in every later one. Never regenerate a fixture."""

import hashlib
import json
import pickle
from pathlib import Path

import pytest

from aligner_data import MegatronPretrainingRandomBatchSampler, ResumeError
from aligner_data.order.stored import read_state
from tests.modules import saved, train
from tests.stored import following

FIXTURES = Path(__file__).parent / "fixtures"


def opened(config):
    return following.opened({"tokenizer": "builtin", "micro_batch_size": 1, **config}, may_be_refused=True)


def what_follows(data, state):
    validation = {
        name: [each for batch in loader for each in batch.global_sample_ids]
        for name, loader in data.validation_dataloaders(state).items()
    }
    return json.loads(json.dumps({"steps": train(data, 6, state)[0], "validation": validation}))


def digest_of_tensors(data, steps):
    micro_batches = [data.batch_of([each]).micro_batches[0] for step in steps for each in step]
    tensors = [[each[key].tolist() for key in ("input_ids", "labels") if key in each] for each in micro_batches]
    return hashlib.sha256(json.dumps(tensors).encode()).hexdigest()


@pytest.fixture(autouse=True)
def among_the_fixtures(monkeypatch):
    monkeypatch.chdir(FIXTURES)
    monkeypatch.syspath_prepend(FIXTURES)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("state-*.json")), ids=lambda path: path.stem)
def test_a_stored_state_opens_whole_and_goes_on_with_its_samples(path):
    stored = json.loads(path.read_text())
    data = opened(stored["config"])
    state = data.restore(stored["state"])
    again = saved(state)
    assert again["format_version"] == 3
    for key in ("step", "consumed_samples", "epoch", "validation_runs", "seed"):
        assert again[key] == stored["state"][key]
    assert state.changes == [what for change in stored["state"]["changes"] for what in change["what"]]
    data = opened(stored["config"])
    assert data.restore(again) == state
    assert what_follows(data, state) == stored["follows"]
    # A fixture has no digest if its rows are of a kind whose text or mask a later release may correct.
    if "tensors" in stored:
        assert digest_of_tensors(data, stored["follows"]["steps"]) == stored["tensors"]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("state-*.pickle")), ids=lambda path: path.stem)
def test_a_pickled_state_goes_on_with_its_samples(path):
    stored = json.loads(path.with_suffix(".json").read_text())
    state = pickle.loads(path.read_bytes())
    assert state == read_state(stored["state"])
    assert what_follows(opened(stored["config"]), state) == stored["follows"]


def test_a_state_whose_file_has_a_newly_read_row_is_refused_with_both_ways_out():
    for stored in json.loads((FIXTURES / "refused-v1-newly-read-row.json").read_text()):
        with pytest.raises(ResumeError, match=r"11 then, 12 now.*upgrade.*likely cause.*old release.*see rows again"):
            opened(stored["config"]).restore(stored["state"])
        data = opened({**stored["config"], "on_change": "restart"})
        steps, _ = train(data, 3, data.restore(stored["state"]))
        assert sorted(each.row for step in steps for each in step) == list(range(12))


@pytest.mark.parametrize(
    "total, consumed, expected",
    [
        (12, 0, [0, 11, 5, 1]),
        (12, 16, [0, 9, 4, 6]),
        (1024, 0, [208, 708, 921, 555]),
        (1025, 1024, [1021, 387, 445, 247]),
        (1000000, 4000, [725818, 206471, 932286, 527797]),
        (1000000000000, 900000000000, [733890601359, 356263640048, 376279153460, 253866036597]),
    ],
)
def test_the_bare_order_is_pinned(total, consumed, expected):
    assert next(iter(MegatronPretrainingRandomBatchSampler(total, consumed, 4, 4, 0, 1, seed=1234))) == expected
