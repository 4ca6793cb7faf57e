"""The row rules that act on one row: on its prompt, its replies and its tools."""

import json
import random

import numpy
import pytest

from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.reading.records import notes
from aligner_data.reading.records.example import Chat, Plain
from aligner_data.reading.records.rules import ModelFormat
from tests.records.reading import (
    BASE_MODEL,
    CHAT_MODEL,
    assistant,
    call,
    example_of,
    examples,
    refusal_of,
    saved_as_csv,
    side_of,
    system,
    user,
)

CHAT = [user("hi"), assistant("yo")]
CALLS = [user("q"), assistant("", tool_calls=[call("tide", {})]), {"role": "tool", "content": "2"}, assistant("a")]
TOOLS = [{"name": "tide"}]
CUT = " <think>\nso"


@pytest.mark.parametrize(
    ("prompt", "is_turn"),
    [
        ("<b>Sky?</b> <s>a|b</s>", True),
        ("### Task\nWrite a response: now", True),
        ("\n\nHuman: hi\n\nAssistant:", True),
        ("<bos>hi", False),
        ("<|user|>hi<|assistant|>", False),
        ("<extra_id_0>System", False),
        ("[INST] hi [/INST]", False),
        ("hi\n\n### Response:\n", False),
        ("USER: hi ASSISTANT:", False),
    ],
)
def test_under_a_chat_model_a_string_is_a_turn_unless_it_is_templated(prompt, is_turn):
    rows = {"sft": {"prompt": prompt, "completion": "a"}, "dpo": {"prompt": prompt, "chosen": "a", "rejected": "b"}}
    for task, row in (rows | {"ppo": {"text": prompt}}).items():
        assert isinstance(example_of(row, task, model=CHAT_MODEL).sides[0], Chat) == is_turn
        for keys in ({"model": BASE_MODEL}, {}, {"model": CHAT_MODEL, "string_prompts": "auto"}):
            assert isinstance(example_of(row, task, **keys).sides[0], Plain)


def test_a_base_model_leaves_out_a_system_prompt_only_if_asked():
    row = {"system": "s", "question": "hi", "answer": "yo"}
    with pytest.raises(ConfigError, match=r"chat_template.*string_prompts=plain"):
        example_of(row, model=BASE_MODEL)
    assert side_of(row, model=BASE_MODEL, string_prompts="plain") == side_of(row, model=BASE_MODEL, rules_version=1)


def test_completions_that_mostly_start_with_white_space_ask_for_a_choice():
    spaced, other = {"prompt": "It is", "completion": " so"}, {"prompt": "Is it?", "completion": "Yes"}
    assert "data.string_prompts=plain" in refusal_of([other, spaced, spaced], model=CHAT_MODEL)
    assert refusal_of([spaced, other, other], model=CHAT_MODEL) is None
    assert refusal_of([spaced], model=CHAT_MODEL, string_prompts="chat") is None
    assert refusal_of([{"prompt": "Human: hi\n\nAssistant:", "completion": " yo"}], model=CHAT_MODEL) is None


@pytest.mark.parametrize("write", [json.dumps, str, lambda messages: str(numpy.array(messages))])
def test_a_cell_that_is_wholly_messages_is_read_as_them(tmp_path, write):
    turns = [user("it's {a}\n " * 9), assistant("yo")]
    rows = [
        {"text": write(turns)},
        {"messages": write(turns)},
        {"prompt": write(turns[:1]), "completion": write(turns[1:])},
    ]
    for row in rows:
        for example in (example_of(row), *examples(saved_as_csv(tmp_path / "a.csv", [row]))):
            assert example.sides[0].messages == turns


@pytest.mark.parametrize(
    "text",
    [f"{json.dumps(CHAT[:1])} What is this?", '[{"role": "admin", "content": "x"}]', "[{'a': __import__('os')}]"],
)
def test_any_other_cell_is_text(text):
    assert side_of({"prompt": text, "completion": "c"}) == Plain(text, "c")


def test_a_conversation_that_the_prompt_asks_for_stays_the_replys_text():
    for column in ("question", "instruction"):
        assert side_of({column: "Write a chat.", "answer": json.dumps(CHAT)}).messages[1] == assistant(json.dumps(CHAT))


def test_a_prompt_is_taken_off_the_sides_only_if_both_repeat_it_as_whole_words():
    def replies(chosen, rejected):
        return [
            side.completion
            for side in example_of({"prompt": "Hi", "chosen": chosen, "rejected": rejected}, "dpo").sides
        ]

    assert replies("Hi there", "Hi!") == [" there", "!"]
    for sides in (["Hi there", "History"], ["Hi there", "No"], ["Hi there", "Hi"]):
        assert replies(*sides) == sides


def test_a_transcript_that_stays_plain_is_taken_off_the_sides_that_repeat_it():
    prompt = "\n\nHuman: hi\n\nAssistant:"
    row = {"prompt": prompt, "chosen": f"{prompt} a", "rejected": f"{prompt} b"}
    assert example_of(row, "dpo", model=BASE_MODEL).sides == (Plain(prompt, " a"), Plain(prompt, " b"))


def test_a_completion_goes_on_in_the_turn_that_its_prompt_began():
    prompt = [user("q"), assistant("It is")]
    sides = example_of({"system": "s", "prompt": prompt, "chosen": " 7", "rejected": [assistant(" 8")]}, "dpo").sides
    assert [side.messages[2:] for side in sides] == [[assistant("It is 7")], [assistant("It is 8")]]
    assert [(side.untrained, side.untrained_ranges) for side in sides] == [({0, 1}, {2: [(0, 5)]})] * 2
    for row in (
        {"prompt": CALLS[:2], "completion": "a"},
        {"prompt": prompt, "completion": [user("r"), assistant("b")]},
    ):
        assert side_of(row).untrained_ranges is None
    with pytest.raises(BadRow, match="has reasoning"):
        example_of({"prompt": prompt, "completion": assistant("7", reasoning_content="hm")})


@pytest.mark.parametrize(
    ("row", "ends_open"),
    [
        ({"prompt": [user("q"), assistant("It is")], "reward_model": {"ground_truth": 7}}, True),
        ({"messages": [user("q"), assistant("<think>\n")], "answer": 7}, True),
        ({"prompt": [user("q"), assistant("7")], "answer": 7}, False),
        ({"messages": [user("q"), assistant("It is 7.")], "answer": 7}, False),
        ({"messages": [user("q"), assistant("Step one:")]}, False),
    ],
)
def test_a_prompt_for_rl_stays_open_only_in_a_beginning_whose_answer_is_elsewhere(row, ends_open):
    chat = side_of(row, "ppo")
    assert (chat.ends_open, len(chat.messages)) == (ends_open, 1 + ends_open)


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"messages": [user("q"), assistant(CUT)]}, "sft"),
        ({"prompt": "q", "completion": CUT}, "sft"),
        ({"question": "q", "chosen": CUT, "rejected": "b"}, "dpo"),
        ({"messages": [*CHAT, user("q"), assistant(CUT)], "label": True}, "kto"),
    ],
)
def test_a_row_whose_replies_were_all_cut_short_is_dropped(row, task):
    with pytest.raises(Dropped, match="cut_short"):
        example_of(row, task)
    assert example_of(row, task, rules_version=1)


def test_a_cut_reply_among_others_has_no_loss_and_one_that_is_judged_bad_keeps_it():
    assert side_of({"messages": [user("q"), assistant(CUT), *CHAT]}).weightless == {1}
    assert side_of({"messages": [user("q"), assistant(CUT)], "label": False}, "kto").untrained == set()
    assert side_of({"text": CUT}) == Plain("", CUT)


@pytest.mark.parametrize(
    ("row", "is_noted"),
    [
        ({"messages": CALLS}, True),
        ({"messages": CALLS, "tools": "[]"}, True),
        ({"messages": CALLS, "system": "You can call tide()."}, False),
        ({"messages": CALLS, "available_tools": [{"name": "tide", "parameters": {}}]}, False),
    ],
)
def test_calls_with_no_tool_list_are_noted(row, is_noted):
    assert example_of(row).notes == (notes.CALLS_WITHOUT_TOOLS,) * is_noted
    assert example_of(row, tools=TOOLS).notes == ()


def test_the_template_gets_no_tools_that_the_system_prompt_spells_out():
    assert side_of({"messages": [system('<tools>[{"name": "tide"}]</tools>'), *CALLS], "tools": TOOLS}).tools is None
    assert side_of({"messages": [system("You can call tide()."), *CALLS], "tools": TOOLS}).tools


@pytest.mark.parametrize("keys", [("tool_call_id",), ("name",), ("tool_call_id", "name"), ()])
@pytest.mark.parametrize("ids", ["distinct", "equal", "none"])
def test_results_stand_in_the_order_of_their_calls_and_share_their_ids(keys, ids):
    calls = [call(f"f{n}", {}) | {"distinct": {"id": f"c{n}"}, "equal": {"id": "c"}, "none": {}}[ids] for n in range(4)]
    results = []
    for n, each in enumerate(calls):
        known = {"tool_call_id": each.get("id"), "name": f"f{n}"}
        results.append({"role": "tool", "content": str(n), "weight": int(n != 2)} | {key: known[key] for key in keys})
    if "name" in keys or (keys and ids == "distinct"):
        random.Random(0).shuffle(results)
    chat = side_of({"messages": [user("q"), assistant("", tool_calls=calls), *results, assistant("a")]})
    own_ids = [each["id"] for each in chat.messages[1]["tool_calls"]]
    assert [(each["content"], each["tool_call_id"]) for each in chat.messages[2:6]] == list(
        zip("0123", own_ids, strict=True)
    )
    assert (len(set(own_ids)), chat.weightless) == (4, {4})


@pytest.mark.parametrize("key", ["call_id", "tool_use_id", "id", "tool_name"])
def test_a_result_may_name_its_call_under_another_key(key):
    results = [{"role": "tool", "content": name, key: name} for name in "ba"]
    row = {"messages": [user("q"), assistant("", tool_calls=[call(n, {}) | {"id": n} for n in "ab"]), *results]}
    for version, order in ((2, ["a", "b"]), (1, ["b", "a"])):
        assert [each["content"] for each in side_of(row, rules_version=version).messages[2:]] == order


def test_a_result_that_answers_no_call_is_kept_after_the_others():
    results = [{"role": "tool", "content": name, "tool_call_id": name} for name in ("old", "c")]
    chat = side_of({"messages": [user("q"), assistant("", tool_calls=[call("f", {}) | {"id": "c"}]), *results]})
    assert chat.messages[2:] == results[::-1]


@pytest.mark.parametrize(
    ("keys", "text"), [({}, "a\nb"), ({"model": ModelFormat(takes_parts=True)}, "ab"), ({"rules_version": 1}, "ab")]
)
def test_text_parts_are_joined_as_a_server_would(keys, text):
    assert side_of({"messages": [user([{"text": "a"}, {"text": "b"}]), CHAT[1]]}, **keys).messages[0] == user(text)
