"""Dotted names, what a source or a row adds to a chat, and the advice on columns."""

import re

import pytest

from aligner_data.errors import BadRow, ConfigError, DataError
from aligner_data.reading.records.example import Plain
from aligner_data.reading.records.source import Source
from tests.records.reading import CHAT_MODEL, assistant, example_of, examples, saved_as_csv, side_of, system, user

CHAT = [user("hi"), assistant("yo")]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


def overrides(text):
    """The keys of a source that a piece of advice sets."""
    return {"columns": dict(re.findall(r"data\.columns\.(\w+)=(\w+)", text))}


def test_a_dotted_name_reaches_into_objects_lists_and_cells(tmp_path):
    rows = [{"Context": {"q.text": "hi"}, "answers": [{"text": "no"}, {"text": "yo"}], "id": "1"}, {"id": "2"}]
    columns = {"prompt": "context.q.text", "completion": "answers.-1.text"}
    for source in (
        Source(name="t", records=rows, columns=columns),
        saved_as_csv(tmp_path / "a.csv", rows, columns=columns),
    ):
        good, bad = examples(source)
        assert (good.sides, good.notes, good.unused_columns) == ((Plain("hi", "yo"),), (), ("id",))
        assert 'the row has no "context.q.text"' in str(bad)


def test_a_column_whose_own_name_has_the_dot_wins():
    assert side_of({"a.b": "own", "a": {"b": "nested"}}, columns={"text": "a.b"}) == Plain("", "own")
    with pytest.raises(DataError, match=r"data\.columns\.text=a\.c names no column"):
        side_of({"a": {"b": "nested"}}, columns={"text": "a.c"})


def test_a_sources_system_prompt_and_tools_go_only_to_rows_that_have_none():
    keys = {"system": "ours", "tools": [{"name": "f", "input_schema": {}}]}
    for task, row in (("sft", {"messages": CHAT}), ("ppo", {"question": "hi"})):
        assert example_of(row, task, **keys) == example_of(row | {"system": "ours", "tools": TOOLS}, task)
    pair = {"prompt": CHAT[:1], "chosen": "a", "rejected": "b"}
    assert example_of(pair, "dpo", **keys) == example_of(pair | {"system": "ours", "tools": TOOLS}, "dpo")
    own = {"messages": [system("own"), *CHAT], "tools": [{"name": "g"}]}
    assert example_of(own, **keys) == example_of(own)


@pytest.mark.parametrize(
    ("row", "keys", "problem"),
    [
        ({"prompt": "hi", "completion": "yo"}, {"system": "s"}, "string_prompts=chat"),
        ({"text": "yo"}, {"tools": TOOLS}, "Remove these keys"),
        ({"messages": CHAT}, {"system": ["s"]}, "must be a string"),
        ({"messages": CHAT}, {"tools": [{"description": "d"}]}, 'has no "name"'),
    ],
)
def test_a_sources_system_prompt_or_tools_are_never_lost_silently(row, keys, problem):
    with pytest.raises(ConfigError, match=problem):
        example_of(row, **keys)


def test_a_rows_template_arguments_are_read_and_still_reach_the_extras():
    columns = {"chat_template_kwargs": '{"effort": "high", "other": null}', "enable_thinking": "False"}
    example = example_of({"prompt": CHAT[:1], "chosen": "a", "rejected": "b", **columns}, "dpo")
    assert [side.template_kwargs for side in example.sides] == [{"effort": "high", "enable_thinking": False}] * 2
    assert (example.extras, example.unused_columns, example.notes) == (columns, (), ())


@pytest.mark.parametrize("kwargs", ["words", {"enable_thinking": "auto"}, {"messages": CHAT}])
def test_template_arguments_that_cannot_be_followed_make_the_row_bad(kwargs):
    row = {"messages": CHAT, "chat_template_kwargs": kwargs}
    with pytest.raises(BadRow, match=r"data\.ignore=\[chat_template_kwargs\]"):
        example_of(row)
    assert side_of(row, ignore=["Chat_Template_Kwargs"]).template_kwargs is None


def test_an_ignored_column_is_metadata_even_if_a_schema_would_read_it():
    example = example_of({"messages": CHAT, "text": "t", "system": "macOS"}, ignore=["text", "system"])
    assert (example.sides[0].messages, example.extras) == (CHAT, {"text": "t", "system": "macOS"})


def test_a_prompt_that_was_added_beside_a_question_is_the_prompt_for_rl():
    example = example_of({"question": "2+2?", "answer": "4", "prompt": CHAT[:1]}, "ppo")
    assert (example.sides[0].messages, example.extras) == (CHAT[:1], {"question": "2+2?", "answer": "4"})


def test_reasoning_from_a_column_needs_a_reply_in_a_chat():
    columns = {"reasoning": "why"}
    with pytest.raises(ConfigError, match="string_prompts=chat"):
        example_of({"prompt": "p", "completion": "c", "why": "w"}, columns=columns)
    with pytest.raises(BadRow, match="last message is no reply"):
        example_of({"messages": CHAT[:1], "why": "w"}, columns=columns)


def refusal(row, task="sft"):
    with pytest.raises(DataError) as error:
        example_of(row, task)
    return str(error.value)


@pytest.mark.parametrize(
    ("row", "task"),
    [({"q": "hi", "a": "yo"}, "sft"), ({"q": "hi"}, "ppo"), ({"q": "hi", "good": "yo", "bad": "no"}, "dpo")],
)
def test_following_the_advice_for_unknown_columns_gives_a_chat(row, task):
    advice, names = refusal(row, task), iter(row)
    keys = overrides(re.sub("COLUMN", lambda _: next(names), advice))
    assert example_of(row, task, model=CHAT_MODEL, **keys).sides[0].messages == CHAT[: 1 if task == "ppo" else 2]


def test_a_conversation_under_another_name_is_named_in_the_advice():
    row = {"id": "1", "turns": CHAT}
    assert side_of(row, **overrides(refusal(row))).messages == CHAT


@pytest.mark.parametrize("task", ["sft", "dpo", "ppo", "kto"])
@pytest.mark.parametrize(
    "row",
    [{"id": "1", "dialog": ["hi", "yo"]}, {"log": [{"speaker": "A", "said": "hi"}]}, {"data": {"q": "hi", "a": "yo"}}],
)
def test_a_shape_that_no_column_map_fixes_is_first_pointed_to_a_transform(row, task):
    assert re.search(r"data\.(transform|columns)", refusal(row, task))[1] == "transform"
    assert "def convert(row): return {" in refusal(row, task)


@pytest.mark.parametrize(
    ("row", "task", "fix"),
    [
        ({"prompt": "p", "completion": "c", "label": True}, "dpo", "data.task=kto"),
        ({"prompt": "p", "response": "c", "preference": "rejected"}, "dpo", "data.task=kto"),
        ({"messages": CHAT, "label": 0.5}, "dpo", "data.task=regression"),
        ({"text": "t"}, "dpo", "format: line_pairs"),
        ({"prompt": "p", "chosen": "a", "rejected": "b"}, "kto", "data.task=dpo"),
        ({"turns": ["q"]}, "sft", "data.task=ppo"),
        (CHAT[0], "sft", "Each row is one message"),
        ({"prompt": "p"}, "sft", "data.task=ppo"),
    ],
)
def test_rows_of_another_task_are_pointed_to_it(row, task, fix):
    assert fix in refusal(row, task)
