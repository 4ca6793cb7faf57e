import hashlib
import json
import random
from pathlib import Path

import pytest

from aligner_data.errors import BadRow
from aligner_data.reading.records.hashes import content_hash, details_hash, group_hash, prompt_hash, turns_hash
from aligner_data.reading.records.rules import ModelFormat
from aligner_data.reading.records.source import Source
from aligner_data.tasks import TASKS
from tests.records.reading import assistant, call, parts_of, saved_as_csv, source_of, system, user

CASES = Path(__file__).parents[1] / "cases"
CHAT = [user("hi"), assistant("yo")]


def first_64_bits(text):
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def test_under_rules_version_1_every_row_keeps_its_stored_hashes():
    cases = {case["name"]: case for case in map(json.loads, (CASES / "rows.jsonl").read_text().splitlines())}
    stored = json.loads((CASES / "rules_version_1_hashes.json").read_text())
    found = {}
    for key in stored:
        name, task = key.split()
        options = {
            option: value for option, value in cases[name]["config"].items() if option in ("columns", "string_prompts")
        }
        source = source_of(cases[name]["rows"], rules_version=1, **options)
        parts = source.examples(next(source.read()), TASKS[task].needs)
        found[key] = f"{source.content_hash(parts):016x} {source.details_hash(parts):016x}"
    assert found == stored
    assert "harmony-analysis-channel sft" in stored


VARIANTS = [
    ({"messages": CHAT}, "sft"),
    ({"messages": [CHAT[0], assistant("yo", weight=0)]}, "sft"),
    ({"messages": [CHAT[0], assistant([{"text": "y", "train": False}, {"text": "o"}])]}, "sft"),
    ({"messages": [CHAT[0], assistant("yo", reasoning_content="hm")]}, "sft"),
    ({"messages": [CHAT[0], assistant("yo", tool_calls=[call("f", {"a": 1e20})])]}, "sft"),
    ({"messages": CHAT, "tools": [{"name": "f"}]}, "sft"),
    ({"messages": CHAT, "enable_thinking": True}, "sft"),
    ({"messages": CHAT, "label": True}, "kto"),
    ({"messages": CHAT, "label": False}, "kto"),
    ({"input_ids": [5, 6]}, "sft"),
    ({"input_ids": [5, 6], "loss_mask": [0, 1]}, "sft"),
]


def test_the_content_hash_covers_all_that_is_read_and_is_a_stored_format():
    hashes = [content_hash(parts_of(*variant)) for variant in VARIANTS]
    assert len(set(hashes)) == len(VARIANTS)
    assert f"{sum(hashes) % 2**64:016x}" == "159882817b1b8dd9"


@pytest.mark.parametrize(
    "row",
    [
        {"contents": [{"parts": [{"text": "hi"}]}, {"role": "model", "parts": [{"text": "yo"}]}], "id": 1},
        {"prompt": "hi", "completion": "yo"},
        {"question": "hi", "answer": "yo"},
    ],
)
def test_the_content_hash_does_not_depend_on_a_rows_spelling(row):
    assert content_hash(parts_of(row)) == content_hash(parts_of({"messages": CHAT}))


def test_the_prompt_hash_of_text_parts_is_the_same_under_every_template_and_version():
    row = {"messages": [user([{"text": "Why"}, {"text": "?"}]), CHAT[1]]}
    for keys in ({}, {"rules_version": 1}, {"model": ModelFormat(takes_parts=True)}):
        assert prompt_hash(parts_of(row, **keys)) == first_64_bits("why?")


def test_a_sources_system_prompt_and_tools_move_no_row_across_the_hold_out():
    plain, given = parts_of({"messages": CHAT}), parts_of({"messages": CHAT}, system="s", tools=[{"name": "f"}])
    for kind in (content_hash, details_hash, prompt_hash):
        assert kind(given) == kind(plain)
    assert turns_hash(given) == turns_hash(parts_of({"messages": [system("S "), *CHAT]})) != turns_hash(plain)


def test_a_list_of_one_record_hashes_as_the_record_and_a_longer_one_by_all_in_order():
    first, second = {"messages": CHAT, "id": 1}, {"messages": [user("hi"), assistant("no")]}
    lists = ([first], [None, first], [first, second], [second, first])
    one, with_a_gap, both, reversed_ = (parts_of(first, transform=lambda _, each=each: each) for each in lists)
    for kind in (content_hash, details_hash):
        assert kind(one) == kind(with_a_gap) == kind(parts_of(first))
        assert len({kind(one), kind(both), kind(reversed_)}) == 3


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"messages": [system("s"), user(" WHY  is\nit? "), assistant("a"), user("more"), assistant("b")]}, "sft"),
        ({"question": "Why is it?", "answer": "a"}, "sft"),
        ({"question": "Why is it?", "answer": "a"}, "ppo"),
        ({"prompt": "why is it?\n", "completion": "a", "label": False}, "kto"),
        ({"prompt": "Why is it?", "chosen": "a", "rejected": "b"}, "dpo"),
        ({"chosen": "Human: Why is it?\n\nAssistant: a", "rejected": "Human: Why is it?\n\nAssistant: b"}, "dpo"),
        ({"prompt": "\n\nHuman: Why is it?\n\nAssistant:", "completion": " a"}, "sft"),
        ({"text": "Why is it?"}, "sft"),
        ({"text": "\n\nHuman: Why is it?\n\nAssistant: a"}, "ppo"),
        ({"text": "Why is it?", "label": 1}, "regression"),
    ],
)
@pytest.mark.parametrize("string_prompts", ["auto", "chat", "plain"])
def test_one_question_has_one_prompt_hash_under_every_task(row, task, string_prompts):
    assert prompt_hash(parts_of(row, task, string_prompts=string_prompts)) == first_64_bits("why is it?")


def test_a_prompt_is_compared_case_folded_and_with_single_spaces_in_any_script():
    generator = random.Random(0)
    for _ in range(300):
        alphabet = generator.sample("aZ.  \n\t\r\x0b\x1c\x00\x85\xa0\u3000\u200bßİΣéÉ’中😀", 6)
        text = "x" + "".join(generator.choices(alphabet, k=12))
        assert prompt_hash(parts_of({"text": text})) == first_64_bits(" ".join(text.casefold().split()))


def test_ids_have_the_same_prompt_with_and_without_their_answer():
    row = {"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}
    assert (
        prompt_hash(parts_of(row)) == prompt_hash(parts_of(row, "ppo")) == prompt_hash(parts_of({"input_ids": [5, 6]}))
    )


def test_the_turns_hash_tells_later_user_turns_apart_but_no_replies():
    chats = [[*CHAT, user(more), assistant(reply)] for more, reply in ("ab", "Ac", "bb")]
    same, also_same, other = (turns_hash(parts_of({"messages": chat})) for chat in chats)
    assert same == also_same != other


def test_a_group_is_the_same_in_json_and_in_a_table(tmp_path):
    values = [7, 8.0, 1.5, True, "Doc 7", "007", [1, "a"], {"b": 1, "a": 2}]
    rows = [{"messages": CHAT, "Doc": value} for value in values]
    table = saved_as_csv(tmp_path / "a.csv", rows, hold_out_by="doc")
    from_table = [group_hash(table.examples(record, TASKS["sft"].needs)) for record in table.read()]
    typed = Source(name="train", records=rows, hold_out_by="doc")
    assert from_table == [group_hash(typed.examples(record, TASKS["sft"].needs)) for record in typed.read()]
    assert len(set(from_table)) == len(values)
    assert from_table[1] == group_hash(parts_of({"text": "t", "a": {"b": 8}}, hold_out_by="a.b")) == first_64_bits("8")


@pytest.mark.parametrize("row", [{"text": "t"}, {"text": "t", "doc": None}, {"text": "t", "doc": " "}])
def test_a_row_without_its_group_is_bad(row):
    with pytest.raises(BadRow, match=r'no value for "doc", which data\.hold_out_by names'):
        parts_of(row, hold_out_by="doc")


@pytest.mark.parametrize("hold_out_by", ["doc", "prompt"])
def test_a_row_whose_parts_would_fall_on_two_sides_is_bad(hold_out_by):
    def transform(row):
        return [{"prompt": each, "completion": "c", "doc": each} for each in row["names"]]

    assert len(parts_of({"names": ["a", "a"]}, transform=transform, hold_out_by=hold_out_by)) == 2
    with pytest.raises(BadRow, match=f'records differ in "{hold_out_by}"'):
        parts_of({"names": ["a", "b"]}, transform=transform, hold_out_by=hold_out_by)
