"""Columns that no schema reads: those that are taken in, those that stop the run, and their harmless look-alikes."""

import json
import re
import shlex

import pytest

from aligner_data import DataError, DataModule, Topology
from aligner_data.errors import BadRow, Dropped
from tests.records.reading import assistant, example_of, refusal_of, side_of, system, user

CHAT = [user("hi"), assistant("yo")]
QUESTION, MESSAGES, DOCUMENT = {"question": "hi", "answer": "yo"}, {"messages": CHAT}, {"text": "t"}
SHAREGPT = {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]}
IDS = {"input_ids": [5, 6, 7, 8]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
PASSAGE = "The boat is red."


@pytest.mark.parametrize(
    ("column", "value", "messages", "tools"),
    [
        ("System_Message", "Be kind.", [system("Be kind."), *CHAT], None),
        ("systemInstruction", {"parts": [{"text": "Be kind."}]}, [system("Be kind."), *CHAT], None),
        ("available_tools", json.dumps(TOOLS), CHAT, TOOLS),
        ("toolset", TOOLS, CHAT, TOOLS),
        ("tool_list", [{"name": "f", "input_schema": {}}], CHAT, TOOLS),
        ("reasoning_content", "Hm.", [CHAT[0], assistant("yo", reasoning_content="Hm.")], None),
    ],
)
@pytest.mark.parametrize("row", [QUESTION, MESSAGES, MESSAGES | {"tools": "[]"}])
def test_a_column_whose_meaning_is_plain_is_read(row, column, value, messages, tools):
    example = example_of(row | {column: value})
    assert (example.sides[0].messages, example.sides[0].tools, example.unused_columns) == (messages, tools, ())
    for keys in ({"ignore": [column]}, {"rules_version": 1}):
        assert side_of(row | {column: value}, **keys) == side_of(row)


@pytest.mark.parametrize(
    ("row", "columns", "key"),
    [
        (QUESTION, {"Passage": PASSAGE}, "data.columns.passage=Passage"),
        (QUESTION, {"ctxs": [{"title": "Boat", "text": PASSAGE}]}, "data.columns.passage=ctxs"),
        (QUESTION, {"context": "港里的那条船是红色的"}, "data.columns.passage"),
        (MESSAGES, {"documents": [{"text": PASSAGE}]}, "data.columns.passage"),
        (MESSAGES, {"instructions": "Be brief."}, "data.columns.system"),
        (MESSAGES | {"system": "Be long."}, {"sys_prompt": "Be brief."}, "data.columns.system"),
        (QUESTION, {"Complex_CoT": "Think first."}, "data.columns.reasoning"),
        (QUESTION, {"image": "https://example.com/a.JPG?size=2"}, "images"),
        (QUESTION, {"audio": {"bytes": b"RIFF", "path": None}}, "audio"),
        ({"text": "<image> A cat."}, {"images": ["17"]}, "images"),
        (DOCUMENT, {"role": "prompter"}, "one message"),
        (DOCUMENT, {"label": "[0.5, -100]"}, "data.task=regression"),
        (MESSAGES, {"loss_mask": [0, 0]}, "data.transform"),
        (MESSAGES, {"trainable": False}, "data.transform"),
        (IDS, {"prompt_len": 2}, "data.transform"),
        (IDS, {"target_mask": [0, 0, 1, 1]}, "data.transform"),
        (IDS | {"loss_mask": [0, 1, 0, 1]}, {"position_ids": [0, 1, 0, 1]}, "packs several"),
        (IDS, {"cu_seqlens": [0, 2, 4]}, "packs several"),
        (IDS, {"document_ids": [0, 0, 1, 1]}, "packs several"),
        (QUESTION, {"rationale": ["Look up.", "Say it."]}, "data.columns.reasoning"),
    ],
)
def test_a_column_that_the_model_may_need_stops_the_run_unless_it_is_ignored(row, columns, key):
    message = refusal_of([row | columns])
    assert key in message
    assert message.endswith(f"'data.ignore=[{next(iter(columns))}]'. For a saved run, set data.rules_version=1.")
    assert refusal_of([row | columns], ignore=[*columns]) is refusal_of([row | columns], rules_version=1) is None


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Owl or cod?", "choices": ["Owl", "Cod"], "answer": "Cod"},
        {"question": "The boat\nis red. Is it?", "context": PASSAGE, "answer": "No"},
        {"question": "q", "answer": "<think>Look up.</think>a", "reasoning": "Look up."},
        QUESTION
        | {"options": {"model": "m", "stop": ["a", "b"]}, "choices": [{"message": CHAT[1]}], "a": 1, "b": 2, "c": 3},
        QUESTION | {"available_tools": ["search", "python"], "developer": "Acme Labs", "system_message": True},
        QUESTION | {"video": "dQw4w9WgXcQ", "image": False, "thinking": "enabled", "role": "user"},
        MESSAGES | {"reasoning": "off", "passage": PASSAGE, "choices": "[]", "loss_mask": [0, 1], "trainable": True},
        {"messages": [system("Be brief."), *CHAT], "system_message": "Be brief. "},
        DOCUMENT | {"article": PASSAGE, "reasoning": PASSAGE, "label": 0, "role": "engineer", "author": "human"},
        IDS | {"position_ids": [0, 1, 2, 3], "label": 0, "loss": 1.5, "response_id": 7, "seq_lens": [4]},
        IDS | {"position_ids": [1, 1, 0, 1], "attention_mask": [0, 0, 1, 1]},
        IDS | {"position_ids": [0, 1, 2, 0], "segment_ids": [1, 1, 1, 0], "cu_seqlens": [0, 4], "prompt_id": 1},
        DOCUMENT | {"system_message": "Be kind.", "choices": ["Owl", "Cod"], "enable_thinking": "maybe"},
        MESSAGES | {"sys_prompt": {"version": 2}},
    ],
)
def test_a_harmless_look_alike_is_metadata(row):
    assert refusal_of([row]) is None


def test_a_system_prompt_is_read_beside_written_out_messages_and_if_a_reply_quotes_it():
    assert side_of({"text": json.dumps(CHAT), "system": "s"}).messages == [system("s"), *CHAT]
    assert side_of(MESSAGES | {"system_message": "yo"}).messages == [system("yo"), *CHAT]


def test_a_passage_is_metadata_beside_sides_that_are_whole_conversations():
    sides = {"chosen": CHAT, "rejected": [CHAT[0], assistant("no")], "context": PASSAGE}
    assert refusal_of([sides], "dpo") is None
    assert "columns.passage" in refusal_of([sides | {"question": "hi", "chosen": "a", "rejected": "b"}], "dpo")


def test_lettered_columns_of_numbers_are_choices():
    assert '"A", "B", "C" holds choices' in refusal_of([QUESTION | {"A": 3, "B": 4, "C": 5}])


def test_reasoning_may_be_a_list_of_steps():
    chat = side_of(QUESTION | {"steps": ["a", "b"]}, columns={"reasoning": "steps"})
    assert chat.messages[1] == assistant("yo", reasoning_content="a\n\nb")


def test_most_of_the_rows_that_fill_a_column_decide():
    harmful, harmless, empty = (QUESTION | {"context": value} for value in (PASSAGE, "weather", ""))
    assert refusal_of([harmful, harmless, harmless]) is None
    assert "In 2 of 3 rows" in refusal_of([harmless, *[empty] * 9, harmful, harmful])


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["Owl", "Cod"]},
        {"choices": ["Owl", "Cod", None]},
        {"choices": '["Owl", "Cod"]'},
        {"choices": {"text": ["Owl", "Cod"], "label": ["A", "B"]}},
        {"options": {"A": "Owl", "B": "Cod"}},
        {"options": [{"label": "A", "text": "Owl"}, {"label": "B", "text": "Cod"}]},
        {"option_a": "Owl", "option_b": "Cod"},
        {"A": "Owl", "B": "Cod", "C": ""},
    ],
)
@pytest.mark.parametrize("row", [QUESTION, MESSAGES, SHAREGPT])
def test_the_transform_that_a_refusal_prints_writes_the_choices_into_the_prompt(row, columns):
    transform = printed_transform([row | columns])
    assert side_of(row | columns, transform=transform).messages[0] == user("hi\nA. Owl\nB. Cod")
    assert refusal_of([row | columns], transform=transform) is None
    for without in (row, row | dict.fromkeys(columns), row | dict.fromkeys(columns, "")):
        assert side_of(without, transform=transform).messages == CHAT


def printed_transform(rows, task="sft"):
    module = {}
    exec(re.search(r"(?s)my_data\.py:\n(.*return row\n)", refusal_of(rows, task))[1], module)
    return module["with_choices"]


@pytest.mark.parametrize("spelled", [list, json.dumps, repr])
@pytest.mark.parametrize(("task", "keys"), [("sft", ["messages"]), ("dpo", ["chosen", "rejected"])])
def test_the_printed_transform_finds_each_rows_own_question(spelled, task, keys):
    rows = [
        {key: spelled([*start, user("hi"), assistant(key)]) for key in keys} | {"choices": ["Owl", "Cod"]}
        for start in ([], [], [system("Be kind.")], CHAT)
    ]
    transform = printed_transform(rows, task)
    for row in rows:
        sides = example_of(row, task, transform=transform).sides
        assert [side.messages[-2] for side in sides] == [user("hi\nA. Owl\nB. Cod")] * len(keys)


def test_one_transform_serves_rows_with_unequal_numbers_of_lettered_columns():
    two, three = (QUESTION | {"option_a": "Owl", "option_b": "Cod"} | more for more in ({}, {"option_c": "Elk"}))
    transform = printed_transform([two, two, three])
    assert side_of(two, transform=transform).messages[0] == user("hi\nA. Owl\nB. Cod")
    assert side_of(three, transform=transform).messages[0] == user("hi\nA. Owl\nB. Cod\nC. Elk")


@pytest.mark.parametrize(
    ("labelled", "is_refused"),
    [
        ([("a", True), ("b", True), ("c", True), ("d", "FALSE")], True),
        ([("a", 1), ("b", 0)], True),
        ([("a", 1), ("a", 0), ("a", 1), ("a", 0)], True),
        ([("a", 1), ("b", 0), ("a", 1), ("c", 0)], True),
        ([("a", 1), ("a", 1), ("a", 1), ("b", 0)], True),
        ([("a", 1), ("b", 0), ("a", 1), ("b", 0)], False),
        ([("a", 1), ("b", 0), ("c", 2)], False),
    ],
)
def test_one_false_label_is_enough_unless_the_labels_are_classes(labelled, is_refused):
    message = refusal_of([{"question": "q", "answer": reply, "label": label} for reply, label in labelled])
    assert ("data.task=kto" in (message or "")) == is_refused


def test_a_named_label_keeps_the_good_rows():
    keys = {"columns": {"label": "good"}}
    assert side_of(MESSAGES | {"good": 1}, **keys).messages == CHAT
    with pytest.raises(Dropped, match="false_label"):
        example_of(MESSAGES | {"good": False}, **keys)
    with pytest.raises(BadRow, match="true or false"):
        example_of(MESSAGES | {"good": 0.5}, **keys)


def test_advice_is_one_word_for_a_shell_whatever_the_column_is_named():
    with pytest.raises(DataError) as error:
        example_of({"$(touch x)": CHAT})
    advice = re.search(r"set (.*)\.$", str(error.value))[1]
    assert (advice[0], shlex.split(advice)) == ("'", ['data.columns.messages="$(touch x)"'])


def opened(rows, **keys):
    keys |= {"train": {"records": rows}, "tokenizer": "builtin", "global_batch_size": 1, "micro_batch_size": 1}
    return DataModule.from_config(keys, topology=Topology())


def test_a_false_label_far_down_stops_a_cold_and_a_warm_start():
    rows = [{"question": "q", "answer": str(number), "label": number < 3000} for number in range(3001)]
    for _ in range(2):
        with pytest.raises(DataError, match='"label" has a false label in 1 of'):
            opened(rows)


def test_objects_that_are_known_only_by_their_address_are_refused_and_can_be_ignored():
    first, second = ([MESSAGES | {"handle": object()}] for _ in range(2))
    with pytest.raises(DataError, match=r"data\.ignore=\[handle\]"):
        opened(first)
    for keys in ({}, {"transform": dict}):
        saved = opened(first, ignore=["handle"], **keys).initial_state()
        assert opened(second, ignore=["handle"], **keys).restore(saved.to_dict()) == saved


@pytest.mark.parametrize(
    ("column", "clash"),
    [
        ("system_message", [system("Be long."), *CHAT]),
        ("reasoning_content", [CHAT[0], assistant("yo", reasoning_content="Other thoughts.")]),
    ],
)
def test_rows_in_which_a_column_is_read_count_among_those_that_fill_it(column, clash):
    read, unread = ({"messages": messages, column: "Two words."} for messages in (CHAT, clash))
    assert refusal_of([read, read, unread]) is None
    assert "In 2 of 3 rows" in refusal_of([read, unread, unread])


@pytest.mark.parametrize(
    ("own", "advice", "followed"),
    [
        ({"ignore": ["id"]}, "'data.blend.a.ignore=[id,context]'", {"ignore": ["id", "context"]}),
        ({"columns": {}}, " data.blend.a.columns.passage=context.", {"columns": {"passage": "context"}}),
    ],
)
def test_advice_names_a_sources_own_key_since_it_shadows_the_general_one(own, advice, followed, tmp_path):
    def opened(keys):
        source = {"records": [QUESTION | {"context": PASSAGE}], **keys}
        return DataModule.from_config({"blend": {"a": source}, "tokenizer": "builtin", "cache_dir": str(tmp_path)})

    with pytest.raises(DataError, match=re.escape(advice)):
        opened(own)
    assert opened(followed).report()["a"]["kept"] == 1


@pytest.mark.parametrize(
    "columns",
    [
        {"tokens": 55},
        {"Tokens": "55"},
        {"tools": "null"},
        {"chat_template_kwargs": "null"},
        {"thinking": '{"type": "enabled", "budget_tokens": 1024}'},
    ],
)
@pytest.mark.parametrize("row", [QUESTION, MESSAGES])
def test_a_count_of_tokens_and_a_null_or_settings_in_a_json_cell_change_nothing(row, columns):
    assert side_of(row | columns) == side_of(row)
    assert refusal_of([row | columns]) is None
