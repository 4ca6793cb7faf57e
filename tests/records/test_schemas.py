import copy
import random
import re

import pytest

from aligner_data.errors import AlignerDataError, BadRow, ConfigError, DataError, Dropped
from aligner_data.reading.records.example import Chat, Example, Plain
from aligner_data.reading.records.source import Source
from tests.records.reading import BASE_MODEL, assistant, call, example_of, examples, side_of, system, user

CHAT = [user("hi"), assistant("yo")]
TURNS = Chat(CHAT, untrained=frozenset({0}))


@pytest.mark.parametrize(
    ("row", "string_prompts", "expected"),
    [
        ({"prompt": "hi", "completion": "yo"}, "auto", Plain("hi", "yo")),
        ({"input": "hi", "output": "yo"}, "auto", Plain("hi", "yo")),
        ({"text": "yo"}, "auto", Plain("", "yo")),
        ({"question": "hi", "answer": "yo"}, "auto", TURNS),
        ({"question": "hi", "answer": 4}, "plain", Plain("hi", "4")),
        ({"prompt": "hi", "completion": "yo"}, "chat", TURNS),
        ({"prompt": "\n\nHuman: hi\n\nAssistant:", "completion": " yo"}, "chat", TURNS),
        ({"instruction": "hi", "input": "", "output": "yo"}, "plain", TURNS),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, "auto", TURNS),
        ({"prompt": CHAT[:1], "completion": "yo"}, "auto", TURNS),
        ({"prompt": "hi", "completion": CHAT[1]}, "auto", TURNS),
        ({"prompt": CHAT[:1], "completion": CHAT}, "auto", TURNS),
    ],
)
def test_strings_are_plain_or_turns_as_documented(row, string_prompts, expected):
    assert example_of(row, string_prompts=string_prompts) == Example((expected,))


def test_alpaca_puts_system_history_and_input_before_the_reply():
    row = {"system": "s", "history": [["a", "b"]], "instruction": "do", "input": "this", "output": "done"}
    messages = [system("s"), user("a"), assistant("b"), user("do\n\nthis"), assistant("done")]
    assert side_of(row) == Chat(messages, untrained=frozenset({3}))
    assert side_of(row, rules_version=1) == Chat(messages, untrained=frozenset(range(4)))


def test_replies_inside_a_given_prompt_are_untrained():
    assert side_of({"prompt": [*CHAT, user("more")], "completion": "no"}).untrained == {0, 1, 2}


def test_a_system_prompt_is_not_lost_silently_beside_a_plain_prompt():
    row = {"system": "s", "prompt": "hi", "completion": "yo"}
    with pytest.raises(ConfigError, match=r"train, record 1: .*data\.string_prompts=chat"):
        example_of(row)
    assert side_of(row, string_prompts="chat").messages == [system("s"), *CHAT]
    plain = example_of(row, string_prompts="plain")
    assert (plain.extras, len(plain.notes)) == ({"system": "s"}, 1)


def test_columns_name_the_users_own_and_the_rest_are_extras():
    row = {"Q": "hi", "prompt": "old", "completion": "yo", "answer": "4", "Score": 1.5}
    example = example_of(row, columns={"prompt": "Q"})
    assert example == Example((Plain("hi", "yo"),), {"prompt": "old", "answer": "4", "Score": 1.5})


def test_a_mistyped_column_does_not_fall_back_on_the_usual_one():
    with pytest.raises(DataError, match=r"data\.columns\.prompt=qeury names no column.*Did you mean query"):
        example_of({"query": "a", "prompt": "b", "completion": "c"}, columns={"prompt": "qeury"})


def test_a_named_column_is_not_passed_over_for_another_schema():
    with pytest.raises(DataError, match=r"data\.columns\.completion=COLUMN"):
        example_of({"q": "a", "a": "b", "text": "c"}, columns={"prompt": "q"})


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"messages": CHAT, "text": "a"}, "sft"),
        ({"instruction": "a", "input": "", "output": "b", "text": "c"}, "sft"),
        ({"prompt": "a", "question": "b", "completion": "c"}, "sft"),
        ({"question": "a", "answer": "b", "response": "c"}, "sft"),
        ({"conversations": CHAT[:1], "chosen": "a", "rejected": "b"}, "sft"),
        ({"prompt": "a", "text": "b"}, "ppo"),
        ({"messages": CHAT, "question": CHAT[0]["content"], "answer": "other"}, "sft"),
        ({"messages": CHAT, "instruction": CHAT[0]["content"], "input": "x", "output": CHAT[1]["content"]}, "sft"),
        ({"prompt": "a", "instruction": "b", "chosen": "c", "rejected": "d"}, "dpo"),
    ],
)
def test_an_ambiguous_file_lists_its_columns_and_overrides_that_work(row, task):
    with pytest.raises(DataError, match=f"record 1: the columns {', '.join(row)} ") as error:
        example_of(row, task)
    results = []
    for key, name, value in re.findall(r"data\.(schema|columns)\.?(\w*)=(\w+)", str(error.value)):
        results.append(example_of(row, task, **{key: {name: value} if name else value}))
    assert len(results) == 2
    assert results[0] != results[1]


@pytest.mark.parametrize("task", ["sft", "ppo"])
@pytest.mark.parametrize("names", [("Instruction", "response"), ("question", "answer"), ("input", "output")])
def test_columns_that_only_repeat_the_conversation_are_no_second_reading(names, task):
    row = {"conversations": CHAT} | {name: message["content"] for name, message in zip(names, CHAT, strict=True)}
    assert example_of(row, task).sides == example_of({"messages": CHAT}, task).sides
    with pytest.raises(DataError, match=r"record 201: .*more than one way"):
        examples(Source(name="train", records=[row] * 200 + [row | {names[0]: "other"}]), task)
    with pytest.raises(DataError, match="more than one way"):
        example_of(row, task, rules_version=1)


def test_a_file_of_no_known_schema_lists_its_columns_and_the_override():
    with pytest.raises(DataError, match=r"columns q, a do not fit.*data\.columns\.prompt=COLUMN"):
        example_of({"q": "a", "a": "b"})
    with pytest.raises(DataError, match=r"do not fit data\.schema=messages, which needs: messages"):
        example_of({"text": "a"}, schema="messages")
    with pytest.raises(ConfigError, match="Use one of: preference"):
        example_of({"text": "a"}, "dpo", schema="text")


def test_a_first_row_that_lacks_its_instruction_does_not_hide_the_others():
    rows = [{"input": "a", "output": "b"}, {"instruction": "c", "input": "a", "output": "b"}]
    assert "data.schema=alpaca" in str(examples(Source(name="train", records=rows))[1])


@pytest.mark.parametrize("row", [{"prompt": "a", "completion": ""}, {"instruction": "a", "output": " "}])
def test_an_empty_completion_has_nothing_to_learn(row):
    with pytest.raises(Dropped, match="nothing_to_learn"):
        example_of(row)


def test_a_null_in_a_needed_column_is_a_bad_row():
    rows = [{"prompt": "a", "completion": None}, {"prompt": "a", "completion": "b"}]
    bad, good = examples(Source(name="train", records=rows))
    assert (str(bad), good.sides) == ('"completion" is null.', (Plain("a", "b"),))


PROMPT = Chat(CHAT[:1], untrained=frozenset({0}))


@pytest.mark.parametrize(
    ("row", "prompt", "extras"),
    [
        ({"text": "hi"}, Plain("hi"), {}),
        ({"prompt": "hi", "completion": "yo"}, Plain("hi"), {"completion": "yo"}),
        ({"question": "hi", "answer": 4.5}, PROMPT, {"answer": 4.5}),
        ({"instruction": "hi", "output": "yo"}, PROMPT, {"output": "yo"}),
        ({"prompt": CHAT[:1], "reward_model": {"truth": 1}}, PROMPT, {"reward_model": {"truth": 1}}),
        ({"messages": CHAT}, PROMPT, {"answer": "yo"}),
        ({"messages": CHAT, "answer": "4"}, PROMPT, {"answer": "4", "final_reply": "yo"}),
        ({"prompt": "hi", "chosen": "a", "rejected": "b"}, Plain("hi"), {"chosen": "a", "rejected": "b"}),
        ({"chosen": CHAT, "rejected": CHAT}, PROMPT, {"chosen": CHAT, "rejected": CHAT}),
    ],
)
def test_an_answer_reaches_the_extras_and_never_the_prompt(row, prompt, extras):
    assert example_of(row, "ppo") == Example((prompt,), extras)


@pytest.mark.parametrize("row", [{"text": " "}, {"question": ""}, {"messages": CHAT[1:]}, {"input_ids": []}])
def test_an_empty_prompt_is_a_bad_row(row):
    with pytest.raises(BadRow, match="prompt is empty"):
        example_of(row, "ppo")


@pytest.mark.parametrize(
    ("columns", "ids", "loss_mask"),
    [
        ({}, [5, 6, 0], None),
        ({"mask": [0, 1, 1]}, [5, 6, 0], [False, True, True]),
        ({"assistant_mask": [0, 0, 1]}, [5, 6, 0], [False, False, True]),
        ({"labels": [-100, 6, 0]}, [5, 6, 0], [False, True, True]),
        ({"completion_mask": "[0, 1, 1]", "assistant_masks": [True, True, False]}, [5, 6, 0], [False, True, False]),
        ({"loss_mask": [0.0, 1.0, 1.0], "attention_mask": [1, 1, 0]}, [5, 6], [False, True]),
    ],
)
def test_tokens_keep_their_mask_and_lose_their_padding(columns, ids, loss_mask):
    tokens = side_of({"input_ids": [5, 6, 0], **columns})
    assert (tokens.ids.tolist(), None if tokens.loss_mask is None else tokens.loss_mask.tolist()) == (ids, loss_mask)


def test_the_tokens_that_carry_loss_are_no_part_of_a_prompt():
    example = example_of({"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, "ppo")
    assert (example.sides[0].ids.tolist(), example.extras) == ([5], {"answer": [6, 7]})


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"input_ids": [1.5, 2]}, "list of integers"),
        ({"input_ids": [[1], [2, 3]]}, "list of integers"),
        ({"input_ids": [1, 2**70]}, "list of integers"),
        ({"input_ids": [1, -100]}, "not negative"),
        ({"labels": [6, -100]}, "without a shift"),
        ({"loss_mask": [1]}, "equally long"),
        ({"loss_mask": [1, 0.5]}, "only 0 and 1"),
        ({"seq_lengths": [1, 1]}, "packs several samples"),
    ],
)
def test_malformed_tokens_are_a_bad_row(columns, problem):
    with pytest.raises(BadRow, match=problem):
        example_of({"input_ids": [5, 6], **columns})


@pytest.mark.slow
def test_a_value_of_any_type_in_any_place_gives_an_example_or_a_message():
    reply = assistant([{"type": "text", "text": "a"}], tool_calls=[call("f", {"a": 1})], weight=1, reasoning="r")
    chat = [user("hi"), reply, {"role": "tool", "content": [{"type": "text", "text": "a"}], "name": "f"}, CHAT[1]]
    rows = [
        {"messages": chat, "tools": [{"type": "function", "function": {"name": "f"}}], "system": "s", "mask": "User"},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "label": True},
        {"prompt": [user("hi")], "chosen": chat, "rejected": assistant("no")},
        {"prompt": "a", "chosen": "Human: a\n\nAssistant: b", "rejected": "c", "history": [user("a")]},
        {"prompt": "a", "completion": "b"},
        {"input_ids": [1, 2], "labels": [1, 2], "loss_mask": [0, 1], "attention_mask": [1, 1], "seq_lengths": [2]},
    ]
    odd_values = [None, "", " ", "x", "[]", "{}", "null", 0, 1.5, True, [], {}, [None], [[]], [{}], {"a": 1}, b"x"]
    generator, outcomes = random.Random(0), set()
    for _ in range(2000):
        row = parent = copy.deepcopy(generator.choice(rows))
        while True:
            key = generator.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not isinstance(parent[key], dict | list) or generator.random() < 0.3:
                break
            parent = parent[key]
        parent[key] = generator.choice(odd_values)
        for task in ("sft", "dpo", "ppo"):
            try:
                example = example_of(row, task)
            except (BadRow, Dropped, AlignerDataError):
                outcomes.add("refused")
                continue
            outcomes.add("read")
            for message in (message for side in example.sides for message in getattr(side, "messages", ())):
                assert isinstance(message["content"], str)
                assert None not in message.values()
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("column", ["response", "completion", "Output"])
def test_a_reply_column_beside_an_unanswered_chat_is_refused_with_overrides_that_work(column):
    row = {"messages": [*CHAT, user("more")], column: "real"}
    with pytest.raises(BadRow, match="would not be trained on") as error:
        example_of(row)
    columns = dict(re.findall(r"data\.columns\.(\w+)=(\w+)", str(error.value)))
    assert side_of(row, columns=columns).messages == [*row["messages"], assistant("real")]
    assert example_of(row, "ppo").extras == {column: "real"}
    assert example_of(row | {"messages": CHAT}) == Example((Chat(CHAT),), {column: "real"})


@pytest.mark.parametrize("rows_with_a_null", [1, 1001])
def test_nulls_in_the_first_rows_do_not_hide_that_a_file_is_ambiguous(rows_with_a_null):
    full = {"prompt": "p", "completion": "c", "text": "pc"}
    source = Source(name="train", records=[full | {"completion": None}] * rows_with_a_null + [full])
    with pytest.raises(DataError, match=rf"record {rows_with_a_null + 1}: .*data\.schema=prompt_completion or"):
        examples(source)


def test_a_leading_row_of_another_schema_is_the_bad_one():
    meta, *rest = examples(Source(name="train", records=[{"text": "meta"}, {"messages": CHAT}, {"messages": CHAT}]))
    assert isinstance(meta, BadRow)
    assert rest == [Example((Chat(CHAT),))] * 2


@pytest.mark.parametrize("column", ["prompt", "text"])
def test_the_answer_in_a_closed_transcript_stays_out_of_the_prompt(column):
    row = {column: "\n\nHuman: hi\n\nAssistant: yo"}
    assert example_of(row, "ppo", string_prompts="chat") == Example((PROMPT,), {"answer": "yo"})
    assert example_of(row, "ppo") == Example((PROMPT,), {"answer": "yo"})
    assert example_of(row, "ppo", model=BASE_MODEL) == Example(
        (Plain("\n\nHuman: hi\n\nAssistant:"),), {"answer": "yo"}
    )
    assert side_of(row, "ppo", rules_version=1) == Plain(row[column])
    opened = {column: "\n\nHuman: hi\n\nAssistant:"}
    assert example_of(opened, "ppo", string_prompts="chat") == Example((PROMPT,))


def test_history_follows_the_system_message_of_the_prompt():
    row = {"prompt": [system("s"), user("hi")], "history": [["a", "b"]], "completion": "yo"}
    expected = Chat([system("s"), user("a"), assistant("b"), *CHAT], untrained=frozenset(range(4)))
    assert side_of(row) == side_of(row | {"system": "s"}) == expected


def test_an_instruction_that_is_wholly_a_list_of_messages_is_those_messages():
    row = {"instruction": str(CHAT[:1]), "input": "", "output": CHAT[1]["content"]}
    assert example_of(row).sides[0].messages == CHAT
    assert example_of(row, rules_version=1).sides[0].messages[0]["content"] == row["instruction"]
    assert example_of(row | {"input": "Mend it."}).sides[0].messages[0]["content"].startswith(row["instruction"])
