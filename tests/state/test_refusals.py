import pytest

from aligner_data import ResumeError
from aligner_data.order.timeline import Timeline
from tests.order.model import counts_of, resumed, state_of

SIZES = {"a": 7, "b": 11, "c": 5}
MOVED = {"sizes": {**SIZES, "b": 12}, "kept": {"b": "other rows"}}


def refusal(before, now, on_change="error"):
    saved, current = (state_of(**{"sizes": SIZES, **keys}) for keys in (before, now))
    with pytest.raises(ResumeError) as raised:
        resumed(Timeline(saved).skip(2), current, on_change)
    return str(raised.value)


@pytest.mark.parametrize(
    "before, now, message",
    [
        ({}, {"match_inference": True}, "data.match_inference changed from False to True"),
        ({"weight_by": "tokens"}, {}, "data.weight_by changed from tokens to samples"),
        ({"decontaminate": "0f"}, {}, "data.decontaminate changed."),
        ({}, {"entries": {"a": {"max_rows": 5}}}, "the max_rows of source a changed from None to 5"),
        ({"entries": {"a": {"encoding": "cp1252"}}}, {}, "the encoding of source a changed from cp1252 to utf-8"),
        ({"entries": {"a": {"system": "0f"}}}, {}, "the system of source a changed."),
    ],
)
def test_a_key_that_one_side_lacks_is_compared_with_its_old_value(before, now, message):
    assert message in refusal(before, now)


def test_hold_out_by_never_changes():
    assert "hold_out_by changed from row to prompt. These never" in refusal({}, {"hold_out_by": "prompt"}, "restart")


@pytest.mark.parametrize(
    "before, now",
    [
        ({}, MOVED),
        ({}, {"kept": {"b": "as many other rows"}}),
        ({}, {**MOVED, "entries": {"a": {"content": "edited"}}}),
        ({"entries": {"b": {"held_out": 2}}}, {"entries": {"b": {"held_out": 3}}}),
    ],
)
def test_kept_rows_that_nothing_else_explains_are_put_down_to_the_upgrade(before, now):
    message = refusal(before, now)
    assert "other rows of source b" in message
    for words in (
        "upgrade of aligner-data is the likely cause",
        "on the old release",
        "restart to go on and see rows again",
    ):
        assert words in message


@pytest.mark.parametrize(
    "before, now",
    [
        ({}, {**MOVED, "entries": {"b": {"content": "edited"}}}),
        ({}, {**MOVED, "entries": {"b": {"transform": "0f"}}}),
        ({}, {**MOVED, "entries": {"b": {"max_rows": 12}}}),
        ({"max_length": 9}, {**MOVED, "max_length": 99}),
        ({}, {**MOVED, "deduplicate": "row"}),
        ({"entries": {"b": {"content": "dataset"}}}, {**MOVED, "entries": {"b": {"content": "dataset"}}}),
        ({}, {"weights": [(0, {"a": 1, "b": 1, "c": 1})]}),
    ],
)
def test_the_upgrade_is_not_blamed_for_what_the_user_changed(before, now):
    message = refusal(before, now)
    assert "upgrade" not in message
    assert "Put that back" in message


@pytest.mark.parametrize(
    "change",
    [{"entries": {"a": {"content": "edited"}, "c": {"content": "edited"}}}, {"weights": [(0, {"b": 1, "c": 1})]}],
)
def test_under_deduplicate_the_refusal_names_the_changed_source_and_the_one_whose_rows_moved(change):
    message = refusal({"deduplicate": "row"}, {"deduplicate": "row", **MOVED, **change})
    assert "source b moved because data.deduplicate compares them with those of source a, which changed" in message
    assert "upgrade" not in message


def test_a_source_whose_rows_differ_only_while_it_is_not_drawn_goes_on_from_its_count():
    first = state_of(SIZES, deduplicate="row")
    state = Timeline(first).skip(3)
    count = counts_of(state)["b"]
    aside = state_of(**MOVED, weights=[(0, {"a": 1, "c": 1})], deduplicate="row")
    state = Timeline(resumed(state, aside)).skip(3)
    assert counts_of(resumed(state, first))["b"] == count > 0
