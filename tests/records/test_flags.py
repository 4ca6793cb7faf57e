import pytest

from aligner_data.errors import BadRow
from aligner_data.reading.records import notes
from tests.records.reading import assistant, call, example_of, side_of, user


def text(words, **more):
    return {"type": "text", "text": words, **more}


def span(first, last, train):
    return {"begin_offset": first, "end_offset": last, "train": train}


def read(reply, **columns):
    return example_of({"messages": [user("q"), reply], **columns})


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("trainable", False, True),
        ("Loss_Mask", 0, 1),
        ("loss_scale", 0.0, 1.0),
        ("step_loss_mask", "0", "1"),
        ("compute_loss", "False", "TRUE"),
        ("no_loss", True, False),
    ],
)
def test_a_flag_on_a_message_or_on_all_its_parts_is_a_weight(key, off, on):
    for value, weight in ((off, 0), (on, 1)):
        expected = read(assistant("ab", weight=weight))
        assert read(assistant("ab", **{key: value})) == expected
        assert read(assistant([text("a", **{key: value}), text("b", **{key: value})])) == expected


@pytest.mark.parametrize(
    "reply",
    [
        assistant([text("né", train=False), text("😀b", train=True), text("c", weight=0), text("d", masked=True)]),
        assistant("né😀bcd", train_detail=[span(0, 1, False), span(2, 3, True), span(4, 9, False)]),
        assistant("né😀bcd", training_detail='[{"begin_offset": 2, "end_offset": 3, "train": true}]'),
    ],
)
def test_flags_on_parts_and_on_ranges_give_the_characters_without_loss(reply):
    example = read(reply)
    assert (example.sides[0].untrained_ranges, example.notes) == ({1: [(0, 2), (4, 6)]}, ())


def test_ranges_follow_their_message_behind_a_system_prompt_a_history_and_a_prompt():
    reply = assistant([text("a", train=False), text("b")])
    row = {"system": "s", "history": [["h", "i"]], "prompt": [user("q")]}
    assert side_of(row | {"completion": reply}).untrained_ranges == {4: [(0, 1)]}
    assert side_of({"messages": [user("q"), reply]}, system="s").untrained_ranges == {2: [(0, 1)]}
    chosen, rejected = example_of(row | {"chosen": [user("q"), reply], "rejected": "no"}, "dpo").sides
    assert (chosen.untrained_ranges, rejected.untrained_ranges) == ({4: [(0, 1)]}, None)


def test_text_without_loss_leaves_the_calls_beside_it_trained():
    chat = read(assistant([text("a", train=False), {"type": "tool_call", "value": call("f", {})}])).sides[0]
    assert (chat.untrained, chat.untrained_ranges) == (frozenset(), {1: [(0, 1)]})


@pytest.mark.parametrize(
    ("reply", "key"),
    [
        (assistant("a", loss_scale=2.0), "loss_scale"),
        (assistant("a", loss_mask=[0, 1]), "loss_mask"),
        (assistant([text("a", weight=0.5)]), "weight"),
        (assistant([{"type": "reasoning", "text": "r", "train": False}, text("a")]), "train"),
        (assistant("a", train_detail=[span(5, 9, False)]), "train_detail"),
        (assistant("a", tool_calls=[call("f", {}) | {"weight": 0}]), "weight"),
        (assistant("a", train_detail="first word"), "train_detail"),
        (assistant("abc", train_detail=[span(0, 0, False)]), "train_detail"),
        (assistant("a", mask=0), "mask"),
        (assistant("a", is_masked=True), "is_masked"),
        (assistant("a", excludeFromLoss=True), "excludeFromLoss"),
        (assistant([text("a", sample_weight=2)]), "sample_weight"),
        (assistant("a", label="quality:0,toxicity:4"), "label"),
        (assistant("a", label={"quality": 0}), "label"),
        (assistant("a", label=False), "label"),
    ],
)
def test_a_flag_that_cannot_be_followed_is_refused_unless_it_is_ignored_or_there_is_no_loss(reply, key):
    row = {"messages": [user("q"), reply]}
    with pytest.raises(BadRow, match=rf"data\.ignore=\[{key}\]'\. For a saved run"):
        example_of(row)
    chat = side_of(row, ignore=[key])
    assert (chat.untrained, chat.untrained_ranges) == (frozenset(), None)
    assert side_of(row, rules_version=1).messages == chat.messages
    assert side_of(row, "ppo").messages == [user("q")]


def test_a_flag_asks_for_loss_on_a_user_turn_but_a_default_weight_does_not():
    for flag in ({"train": True}, {"train_detail": [span(0, 0, True)]}):
        assert side_of({"messages": [user("q") | flag, assistant("a")]}).asks_loss_on_prompt
    torchtunes = {"masked": False, "eot": True, "ipython": False, "weight": 1}
    example = example_of({"messages": [user("q") | torchtunes, assistant("a", **torchtunes)]})
    assert (example.notes, example.sides[0].asks_loss_on_prompt) == ((), False)


def test_each_key_that_is_not_read_is_counted_and_stays_plain_text():
    others = {"name": "Bo", "label": "greeting", "constraint": 1, "empty": "", "\x1b[2J": 1}
    example = read(assistant([text("a", skip=1)], **others))
    keys = ("name", "label", "constraint", '"\\x1b[2j"', "skip")
    assert example.notes == tuple(f"{notes.IGNORED_KEY}: {key}" for key in keys)
