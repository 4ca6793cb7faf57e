"""States that a release saved must go on with the same samples in every later one. Never regenerate a fixture."""

import json
from pathlib import Path

import pytest

from aligner_data import DataModule, MegatronPretrainingRandomBatchSampler
from tests.modules import saved, train

FIXTURES = Path(__file__).parent / "fixtures"


def opened(config):
    return DataModule.from_config({"tokenizer": "builtin", "micro_batch_size": 1, **config})


def what_follows(data, state):
    validation = {
        name: [each for batch in loader for each in batch.global_sample_ids]
        for name, loader in data.validation_dataloaders(state).items()
    }
    return json.loads(json.dumps({"steps": train(data, 6, state)[0], "validation": validation}))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("state-*.json")), ids=lambda path: path.stem)
def test_a_stored_state_opens_whole_and_goes_on_with_its_samples(path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    stored = json.loads(path.read_text())
    data = opened(stored["config"])
    state = data.restore(stored["state"])
    assert saved(state) == stored["state"]
    assert what_follows(data, state) == stored["follows"]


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
