import copy
import hashlib
import json

import pytest
from omegaconf import OmegaConf

from aligner_data import ResumeError
from aligner_data.order.stored import read_state
from aligner_data.order.timeline import Timeline
from tests.order.model import state_of

SIZES = {"a": 7, "b": 11}
FORMAT_1_KEYS = {
    *("format_version", "order_version", "step", "consumed_samples", "epoch", "offset", "validation_runs", "seed"),
    *("settings", "sources", "changes"),
}
NEW_FEATURES = [
    {"match_inference": True},
    {"keep_special_tokens": ["<answer>"]},
    {"hold_out_by": "prompt"},
    {"validation_by_source": True},
    {"deduplicate": "row"},
    {"decontaminate": "0f"},
    {"weight_by": "tokens"},
    {"overlong": "split"},
    {"task": "kto"},
    {"weights": [(0, SIZES), (9, {"a": 1})]},
    {"entries": {"a": {"passes": 0.5}}},
    {"entries": {"b": {"max_rows": 3}}},
    {"entries": {"b": {"encoding": "cp1252"}}},
]


def changed_run():
    """A run whose weights changed twice, and then its batch size."""
    state = state_of(SIZES)
    for keys in ({}, {"weights": [(0, {"a": 1})]}, {"weights": [(0, {"a": 1})], "batch_sizes": ((0, 3),)}):
        current = state_of(SIZES, **{"weights": [(0, {"a": 1, "b": 3})], **keys})
        state = Timeline(Timeline(state).skip(5)).resume(current, accept_changes=True)
    return Timeline(state).skip(2)


def as_format_1(state):
    """What the first release stored for a run with changes."""
    return {key: value for key, value in state.to_dict().items() if key != "checksum"} | {"format_version": 1}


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


def test_new_keys_with_their_old_values_leave_a_state_in_format_1():
    old = {"match_inference": False, "keep_special_tokens": (), "hold_out_by": "row", "weight_by": "samples"}
    entries = {"a": {"encoding": "utf-8", "max_rows": None, "passes": 1.0}}
    stored = state_of(SIZES, entries=entries, deduplicate=None, **old).to_dict()
    assert stored == state_of(SIZES).to_dict()
    assert (stored["format_version"], set(stored)) == (1, FORMAT_1_KEYS)


@pytest.mark.parametrize("feature", NEW_FEATURES, ids=str)
def test_a_new_feature_makes_format_2_and_is_a_change_in_either_direction(feature):
    plain, new = state_of(SIZES), state_of(SIZES, **feature)
    stored = new.to_dict()
    assert (stored["format_version"], set(stored)) == (2, {*FORMAT_1_KEYS, "checksum"})
    assert read_state(json.loads(json.dumps(stored))) == new
    for saved, current in ((plain, new), (new, plain)):
        with pytest.raises(ResumeError, match="does not fit this data"):
            Timeline(saved).resume(current, accept_changes=False)
    with pytest.raises(ResumeError, match="which format 1 cannot hold"):
        read_state(as_format_1(new))


def test_any_edit_or_loss_in_format_2_is_refused():
    stored = changed_run().to_dict()
    for path in leaves(stored):
        for edit in (None, lambda value: value - 1 if type(value) is int else f"{value}0"):
            with pytest.raises(ResumeError, match=r"damaged|not a saved data state"):
                read_state(edited(stored, path, edit))


def test_format_2_survives_another_order_of_keys_another_container_and_a_key_of_the_trainer():
    state = changed_run()
    stored = state.to_dict()
    for form in (json.loads(json.dumps(stored, sort_keys=True)), OmegaConf.create(stored), {**stored, "loss": 1.5}):
        assert read_state(form) == state


def test_format_2_survives_a_writer_of_json_that_drops_the_point_of_a_whole_number():
    state = state_of(SIZES, entries={"a": {"passes": 2.0}})
    assert read_state(json.loads(json.dumps(state.to_dict()).replace("2.0", "2"))) == state


def test_the_checksum_is_the_documented_one():
    stored = changed_run().to_dict()
    checksum = stored.pop("checksum")
    assert checksum == hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()[:32]


def test_an_edited_count_in_format_1_is_refused():
    state = changed_run()
    stored = as_format_1(state)
    assert read_state(stored) == state
    counts = [
        path for path in leaves(stored) if path[-1] in ("drawn", "draw", "step", "consumed_samples", "epoch", "offset")
    ]
    assert sum(path[-1] == "drawn" for path in counts) == 6
    for path in counts:
        with pytest.raises(ResumeError, match="damaged"):
            read_state(edited(stored, path, lambda value: value + 1))


@pytest.mark.parametrize(
    "path, value, message",
    [
        (("mix", 1), None, r"shares \(7/18\) are not parts that add up to 1"),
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
    stored = edited(state_of(SIZES).to_dict(), ("changes", 0, *path), None if value is None else lambda _: value)
    with pytest.raises(ResumeError, match=message):
        read_state(stored)


def test_editing_what_to_dict_returned_or_what_was_read_leaves_the_state_alone():
    state = state_of(SIZES, entries={"a": {"columns": {"prompt": "q"}}})
    stored = state.to_dict()
    read = read_state(stored)
    stored["sources"]["a"]["columns"]["prompt"] = "other"
    assert read == state
    assert state.to_dict()["sources"]["a"]["columns"] == {"prompt": "q"}
