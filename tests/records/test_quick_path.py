"""The quick paths against the general reader, on common rows with small changes."""

import copy
import random

import pytest

from aligner_data.errors import AlignerDataError, BadRow, Dropped
from aligner_data.reading.records import source as source_module
from aligner_data.reading.records.chat import messages, tools
from aligner_data.reading.records.hashes import content_hash, details_hash
from aligner_data.reading.records.schemas import corrections
from aligner_data.reading.records.source import Source
from aligner_data.tasks import TASKS
from tests.records.reading import assistant, call, system, user

FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
CALLS = [call("f", {"a": 1}) | {"id": "c"}, call("f", '{"a": 2}')]
ROWS = [
    {"messages": [system("s"), user("q"), assistant("a")]},
    {"messages": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "id": 1},
    {
        "messages": [
            user("q"),
            assistant(None, tool_calls=CALLS, reasoning_content="r"),
            {"role": "tool", "content": "2", "name": "f", "tool_call_id": "c"},
            assistant("a"),
        ],
        "tools": [{"type": "function", "function": FUNCTION}, FUNCTION],
    },
]
VALUES = [
    None,
    "",
    "x",
    "é",
    "\ud800",
    "<think>",
    "<tool_response>",
    "tool",
    "User",
    "gpt",
    "function_call",
    "{}",
    '"{}"',
]
VALUES += [0, 1.5, float("nan"), 2**70, True, b"x", [], {}, (1,), {1: 2}, {"a": {1}}, [{"text": "t"}]]
KEYS = [
    "role",
    "from",
    "content",
    "value",
    "weight",
    "name",
    "id",
    "type",
    "call_id",
    "function",
    "input_schema",
    "Role",
]


def changed(row, generator):
    row = parent = copy.deepcopy(row)
    while True:
        key = generator.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not isinstance(parent[key], dict | list) or generator.random() < 0.1:
            break
        parent = parent[key]
    if parent is not row and isinstance(parent, dict) and generator.random() < 0.4:
        value = parent.pop(key) if generator.random() < 0.5 else generator.choice(VALUES)
        parent[generator.choice(KEYS)] = value
    else:
        parent[key] = generator.choice(VALUES)
    return row


def outcomes(rows):
    source, found = Source(name="train", records=rows), []
    for record in source.read():
        try:
            parts = source.examples(record, TASKS["sft"].reading)
            found.append((repr(parts), content_hash(parts), details_hash(parts)))
        except (BadRow, Dropped, AlignerDataError) as error:
            found.append(repr(error))
    return found


@pytest.mark.slow
def test_the_quick_paths_give_what_the_general_reader_gives(monkeypatch):
    generator = random.Random(0)
    rows = ROWS + [changed(generator.choice(ROWS), generator) for _ in range(3000)]
    taken, quick_example = [], source_module.quick_example
    monkeypatch.setattr(source_module, "quick_example", lambda *given: taken.append(quick_example(*given)) or taken[-1])
    quick = outcomes(rows)
    assert sum(map(bool, taken)) > 500
    for module, name in (
        (source_module, "quick_example"),
        (messages, "common_messages"),
        (tools, "common_tools"),
        (corrections, "common_function"),
    ):
        monkeypatch.setattr(module, name, lambda *_: None)
    for row, found, expected in zip(rows, quick, outcomes(rows), strict=True):
        assert found == expected, row
