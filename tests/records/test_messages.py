import datetime
import json

import numpy
import pytest

from aligner_data.errors import BadRow
from aligner_data.reading.records.example import Chat
from tests.records.reading import assistant, call, example_of, side_of, system, user

CHAT = [user("hi"), assistant("yo")]
CALL = call("f", {"city": "Oslo", "zip": None})
ARGUMENTS = json.dumps(CALL["function"]["arguments"])
TOOL = {"name": "f", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
        {"Conversation": [{"From": "User", "Value": "hi"}, {"ROLE": " Assistant", "Content": "yo"}]},
        {"messages": json.dumps(CHAT), "tools": "[]", "system": ""},
        {"messages": numpy.array(CHAT), "system": float("nan")},
        {"messages": [user([{"type": "text", "text": ""}, {"type": "text", "value": "hi"}]), CHAT[1]]},
        {
            "messages": [
                CHAT[0],
                assistant("yo", tool_calls=None, reasoning_content="", weight=1, images=[], tools="[]"),
            ]
        },
    ],
)
def test_every_spelling_gives_the_same_chat(row):
    assert side_of(row) == Chat(CHAT)


@pytest.mark.parametrize(
    "message",
    [
        assistant(None, tool_calls=[CALL]),
        assistant("", tool_calls=[call("f", ARGUMENTS)]),
        assistant("", tool_calls=json.dumps([call("f", json.dumps(ARGUMENTS))])),
        assistant("", tool_calls=[CALL["function"]]),
        {"role": "assistant", "function_call": {"name": "f", "arguments": ARGUMENTS}},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        assistant([{"type": "tool_call", "value": json.dumps(CALL["function"])}]),
    ],
)
def test_every_form_of_a_tool_call_gives_arguments_as_an_object_with_its_nulls(message):
    assert side_of({"messages": [user("hi"), message]}).messages[1] == assistant("", tool_calls=[CALL])


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": [{"type": "function", "function": TOOL}]},
        {"tools": json.dumps([TOOL])},
        {"tools": [{"type": "function", **TOOL}]},
        {"tools": [json.dumps({**TOOL, "parameters": json.dumps(TOOL["parameters"])})]},
        {"tools": None, "functions": [TOOL]},
    ],
)
def test_every_form_of_tools_gives_the_modern_one(columns):
    assert side_of({"messages": CHAT, **columns}).tools == [{"type": "function", "function": TOOL}]


def test_a_call_keeps_its_id_and_a_result_its_name_and_data():
    result = {"role": "function", "name": "f", "tool_call_id": "c1", "content": [{"type": "rain", "à": None}]}
    messages = side_of({"messages": [user("hi"), assistant("", tool_calls=[{**CALL, "id": "c1"}]), result]}).messages
    assert messages[1]["tool_calls"] == [{**CALL, "id": "c1"}]
    assert messages[2] == {**result, "role": "tool", "content": '[{"type": "rain", "à": null}]'}


def test_call_turns_join_the_reply_before_them():
    turn = {"from": "function_call", "value": json.dumps(CALL["function"])}
    assert side_of({"messages": [*CHAT, turn, turn]}).messages == [CHAT[0], assistant("yo", tool_calls=[CALL, CALL])]


@pytest.mark.parametrize(
    "message",
    [
        assistant("yo", reasoning="hm"),
        assistant("yo", thinking="hm"),
        assistant([{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "yo"}]),
        assistant([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "yo"}]),
    ],
)
def test_reasoning_is_kept_apart_from_the_reply(message):
    assert side_of({"messages": [user("hi"), message]}).messages[1] == assistant("yo", reasoning_content="hm")


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": "0"}, {"loss_weight": 0.0}, {"masked": True}])
def test_a_message_of_weight_zero_is_untrained_also_after_a_system_column(mark):
    chat = side_of({"system": "be kind", "messages": [user("a"), assistant("b", **mark), *CHAT]})
    assert chat == Chat([system("be kind"), user("a"), assistant("b"), *CHAT], None, frozenset({2}), frozenset({2}))


def test_nemo_aligners_mask_names_the_untrained_speaker():
    turns = [{"from": "User", "value": "hi", "label": None}, {"from": "Assistant", "value": "yo"}]
    assert side_of({"system": "", "mask": "User", "conversations": turns}) == Chat(CHAT, untrained=frozenset({0}))
    assert side_of({"mask": "Assistant", "conversations": turns}).untrained == {1}


def test_a_system_prompt_given_twice_counts_once_or_must_agree():
    assert side_of({"system": "a", "messages": [system("a"), *CHAT]}).messages == [system("a"), *CHAT]
    with pytest.raises(BadRow, match="two different system prompts"):
        side_of({"system": "b", "messages": [system("a"), *CHAT]})


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "bot2", "content": "a"}, 'message 3 has the role "bot2". Known roles: system, user, assistant, tool'),
        ({"role": "\x1b[31m", "content": "a"}, r'role "\\x1b'),
        ({"role": ["user"], "content": "a"}, "has the role"),
        ({"content": "a"}, 'message 3 has no "role"'),
        (assistant(None), 'message 3 has no "content"'),
        ("hello", "must be an object"),
        (None, "must be an object"),
        ({**user("a"), "images": ["a.png"]}, '"images" of message 3 is an image'),
        (assistant(1.50), "must be a string"),
        (assistant({"answer": 4}), "is missing"),
        (assistant("a", weight=0.5), "use 1 or 0"),
        (user([{"type": "image_url", "image_url": {}}]), "is an image, and the run has no processor"),
        ({"role": "tool", "content": [{"type": "image"}]}, "is an image"),
        (assistant("", tool_calls=[call("f", "{broken")]), "must be JSON"),
        (assistant("", tool_calls=[call("f", "[1]")]), "must be an object"),
        (assistant("", tool_calls=[call("f", '{"a": "\\ud800"}')]), "lone surrogate"),
        (assistant("", tool_calls=[call("f", {"day": datetime.date(2025, 1, 1)})]), "JSON cannot hold"),
        (assistant("", tool_calls=[{"name": "f", "params": {"a": 1}}]), 'no "arguments"'),
        (assistant("", tool_calls=[{"arguments": {}}]), 'no "name"'),
        ({**user("a"), "tool_calls": [CALL]}, "only an assistant"),
    ],
)
def test_a_malformed_message_is_named(message, problem):
    with pytest.raises(BadRow, match=problem):
        side_of({"messages": [*CHAT, message]})


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("reply", [assistant("yo"), assistant("<think>"), assistant("", reasoning_content="hm")])
@pytest.mark.parametrize("tools", [[], [{"type": "function", "function": TOOL}]])
def test_a_chat_in_the_usual_form_is_read_as_if_it_took_every_step(version, reply, tools):
    calls = [call("f", ARGUMENTS) | {"id": "a"}, CALL]
    results = [{"role": "tool", "content": "2", "name": ""}, {"role": "tool", "content": "1", "tool_call_id": "a"}]
    messages = [{"role": "developer", "content": "d"}, user("q"), assistant(None, tool_calls=calls), *results, reply]
    unusual = [message | {"weight": 1} for message in messages]
    usual, other = (
        example_of({"messages": each, "tools": tools, "id": 1}, rules_version=version) for each in (messages, unusual)
    )
    assert (usual.sides, usual.notes, usual.extras) == (other.sides, other.notes, other.extras)


def test_an_ignored_key_is_left_out_of_a_message_in_the_usual_form():
    row = {"messages": [user("hi"), assistant("yo", reasoning_content="hm")]}
    assert side_of(row, ignore=["reasoning_content"]) == Chat(CHAT)


def test_a_tools_column_of_names_is_pointed_to_ignore():
    row = {"messages": CHAT, "tools": ["saw"]}
    with pytest.raises(BadRow, match=r'tool 1 is "saw".*data\.ignore'):
        side_of(row)
    assert side_of(row, ignore=["tools"]) == Chat(CHAT)
