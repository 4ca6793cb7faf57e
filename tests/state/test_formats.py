import copy
import hashlib
import json
import pickle
import random
from contextlib import suppress
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from aligner_data import ResumeError
from aligner_data.order.stored import read_state
from tests.modules import blend, module, saved
from tests.order.model import state_of

SIZES = {"a": 7, "b": 11}
FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1, FORMAT_2, UNCHANGED = (
    json.loads((FIXTURES / f"state-{name}.json").read_text())["state"]
    for name in ("v1-changed-blend", "v2-phases", "v1-unchanged-blend")
)


@pytest.fixture(scope="module")
def state():
    """Of a run with an exclusion, changed rows and another batch size."""
    before = module(blend=blend(a=9, b=12))
    state = before.exclude(before.skip(before.initial_state(), 8), [("a", 2)])
    data = module(blend=blend(a=11, b=10), global_batch_size=3, on_change="continue")
    return data.skip(data.restore(saved(state)), 1)


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        yield path
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, (*path, key))


def edited(stored, path, edit):
    stored = holder = copy.deepcopy(stored)
    for key in path[:-1]:
        holder = holder[key]
    if edit is None:
        del holder[path[-1]]
    else:
        holder[path[-1]] = edit(holder[path[-1]])
    return stored


def test_keys_that_say_nothing_leave_a_state_as_it_is():
    neutral = {"match_inference": False, "deduplicate": None, "hold_out_by": "row", "weight_by": "samples"}
    assert state_of(SIZES, entries={"a": {"encoding": "utf-8", "passes": 1.0}}, **neutral) == state_of(SIZES)


def test_every_state_has_the_same_flat_keys(state):
    for each in (state, state_of(SIZES), read_state(FORMAT_1), read_state(FORMAT_2)):
        stored = each.to_dict()
        assert {key: type(value) for key, value in stored.items()} == {
            **dict.fromkeys(["format_version", "order_version", "step", "consumed_samples", "epoch", "offset"], int),
            **{"validation_runs": int, "seed": int, "record": str, "checksum": str},
        }
        assert stored["format_version"] == 3
        assert read_state(stored) == each


def random_edit(rng, stored):
    def of_value(value):
        if isinstance(value, str) and value and rng.random() < 0.7:
            place = rng.randrange(len(value))
            return value[:place] + rng.choice(["", "0", "1", '"', "\ud800", "]"]) + value[place + rng.randint(0, 2) :]
        if type(value) is int and rng.random() < 0.7:
            return rng.choice([value + 1, value - 1, -value, float(value), str(value), value * 10**20, bool(value)])
        return rng.choice([None, [], {}, "", 0, 1.5, float("nan"), b"", [value], {"a": value}, object()])

    path = rng.choice([*leaves(stored), *((key,) for key in stored)])
    return edited(stored, path, rng.choice([None, of_value, of_value, of_value]))


@pytest.mark.parametrize("version", [2, 3])
def test_any_edit_of_a_stored_state_gives_an_error_or_the_same_state(version, state):
    rng, stored, refused = random.Random(version), FORMAT_2 if version == 2 else saved(state), 0
    for _ in range(500):
        changed = random_edit(rng, stored)
        try:
            assert read_state(changed) == read_state(stored)
        except ResumeError:
            refused += 1
    assert refused > 400


def test_no_edit_of_format_1_gives_another_error_than_ours_when_it_is_read():
    rng = random.Random(1)
    for _ in range(400):
        with suppress(ResumeError):
            state = read_state(random_edit(rng, FORMAT_1))
            assert (state.step, state.consumed_samples) == (FORMAT_1["step"], FORMAT_1["consumed_samples"])


@pytest.mark.parametrize("value", ["x", [1], {"a": 1}, 1.5, -1, True])
@pytest.mark.parametrize("key", ["string_prompts", "overlong", "max_length", "cutoff"])
def test_a_value_of_format_1_that_the_data_would_be_opened_with_is_checked(key, value):
    path = ("sources", "a", key) if key == "cutoff" else ("settings", key)
    with pytest.raises(ResumeError, match=f"damaged: its {key} is"):
        read_state(edited(FORMAT_1, path, lambda _: value))


def test_a_state_survives_another_order_of_keys_another_container_and_a_key_of_the_trainer(state):
    for stored in (state.to_dict(), FORMAT_1, FORMAT_2):
        for form in (json.loads(json.dumps(stored, sort_keys=True)), OmegaConf.create(stored), {**stored, "loss": 1.5}):
            assert read_state(form) == read_state(stored)


def test_a_pickle_names_one_function_and_gives_an_equal_state(state):
    assert pickle.dumps(state).count(b"aligner_data") == 1
    assert {state: "found"}[pickle.loads(pickle.dumps(state))] == "found"


def test_the_checksum_is_the_documented_one(state):
    *numbers, record, checksum = state.to_dict().values()
    assert checksum == hashlib.sha256((json.dumps(numbers) + record).encode()).hexdigest()[:32]


def test_an_edited_count_in_format_1_is_refused():
    keys = ("drawn", "draw", "step", "consumed_samples", "epoch", "offset")
    counts = [path for path in leaves(FORMAT_1) if path[-1] in keys]
    assert sum(path[-1] == "drawn" for path in counts) > 3
    for path in counts:
        with pytest.raises(ResumeError, match="damaged"):
            read_state(edited(FORMAT_1, path, lambda value: value + 1))


@pytest.mark.parametrize(
    "path, value, message",
    [
        (("mix", 1), None, r"shares .* are not parts that add up to 1"),
        (("mix", 1, "share"), "1/2", "add up to 1"),
        (("mix", 1, "share"), "1/0", "damaged"),
        (("mix", 1, "name"), "a", "each source once"),
        (("mix", 0, "drawn"), 1, "must have 0"),
        (("mix",), None, "lacks 'mix'"),
        (("schedule",), [[0, 0]], "not a list of batch sizes"),
        (("schedule",), [[4, 4]], "not a list of batch sizes"),
        (("last_batch",), "keep", "last_batch is 'keep'"),
        (("samples_per_epoch",), 0, "samples_per_epoch is 0"),
    ],
)
def test_a_first_change_that_no_run_could_have_is_refused(path, value, message):
    stored = edited(UNCHANGED, ("changes", 0, *path), None if value is None else lambda _: value)
    with pytest.raises(ResumeError, match=message):
        read_state(stored)
