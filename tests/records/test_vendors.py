import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from aligner_data.errors import BadRow, ConfigError, DataError
from aligner_data.reading.records import notes
from aligner_data.reading.records.source import Source
from tests.records.reading import assistant, call, example_of, examples, parts_of, saved_as_csv, side_of, system, user

SCHEMA = {"type": "object", "properties": {"type": {"type": "string"}}}
TOOL = {"name": "f", "description": "d"}
TOOLS = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
# Reasoning, text and two calls in one reply, then both results, and the answer.
AGENT = [
    system("s"),
    user("q"),
    assistant("t", reasoning_content="r", tool_calls=[call("f", {"a": n}) | {"id": f"c{n}"} for n in (1, 2)]),
    *({"role": "tool", "content": f'{{"b": {n}}}', "tool_call_id": f"c{n}", "name": "f"} for n in (1, 2)),
    assistant("done"),
]
ANTHROPIC = {
    "system": [{"type": "text", "text": "s", "cache_control": {"type": "ephemeral"}}],
    "tools": [TOOL | {"type": "custom", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
    "messages": [
        user("q"),
        assistant(
            [{"type": "thinking", "thinking": "r", "signature": "x"}, {"type": "text", "text": "t"}]
            + [{"type": "tool_use", "id": f"c{n}", "name": "f", "input": {"a": n}} for n in (1, 2)]
        ),
        user([{"type": "tool_result", "tool_use_id": f"c{n}", "content": f'{{"b": {n}}}'} for n in (1, 2)]),
        assistant("done"),
    ],
}
BEDROCK = {
    "system": [{"text": "s"}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {
        "tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}, {"cachePoint": {"type": "default"}}]
    },
    "messages": [
        user([{"guardContent": {"text": {"text": "q"}}}]),
        assistant(
            [{"reasoningContent": {"reasoningText": {"text": "r"}}}, {"text": "t"}]
            + [{"toolUse": {"toolUseId": f"c{n}", "name": "f", "input": {"a": n}}} for n in (1, 2)]
        ),
        user([{"toolResult": {"toolUseId": f"c{n}", "content": [{"json": {"b": n}}]}} for n in (1, 2)]),
        assistant([{"text": "done"}]),
    ],
}
GEMINI = {
    "system_instruction": {"parts": [{"text": "s"}]},
    "tools": [
        {
            "function_declarations": [
                TOOL | {"parameters": {"type": "OBJECT", "properties": {"type": {"type": "STRING"}}}}
            ]
        }
    ],
    "contents": [
        {"parts": [{"text": "q"}]},
        {
            "role": "model",
            "parts": [{"text": "r", "thought": True}, {"text": "t", "thoughtSignature": "x"}]
            + [{"functionCall": {"id": f"c{n}", "name": "f", "args": {"a": n}}} for n in (1, 2)],
        },
        {
            "role": "user",
            "parts": [{"function_response": {"id": f"c{n}", "name": "f", "response": {"b": n}}} for n in (1, 2)],
        },
        {"role": "model", "parts": [{"text": "done"}]},
    ],
}
RESPONSES = {
    "instructions": "s",
    "tools": [{"type": "function", **TOOL, "parameters": SCHEMA}],
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "q"}]},
        {"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": "r"}]},
        {"type": "message", "id": "m", "status": "completed", "role": "assistant", "content": "t"},
        *(
            {"type": "function_call", "id": "fc", "call_id": f"c{n}", "name": "f", "arguments": f'{{"a": {n}}}'}
            for n in (1, 2)
        ),
        *({"type": "function_call_output", "call_id": f"c{n}", "output": f'{{"b": {n}}}'} for n in (1, 2)),
        assistant([{"type": "refusal", "refusal": "done"}]),
    ],
}
CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "cases" / "rows.jsonl").read_text().splitlines()]
FORMATS = [case for case in CASES if case["kind"] == "format not read" and not case.keys() & {"refused", "source_keys"}]


@pytest.mark.parametrize(
    "row", [ANTHROPIC, BEDROCK, GEMINI, RESPONSES], ids=["anthropic", "bedrock", "gemini", "responses"]
)
def test_each_vendors_agent_trace_is_the_same_chat_in_json_and_in_a_table(tmp_path, row):
    for example in (example_of(row), *examples(saved_as_csv(tmp_path / "a.csv", [row]))):
        assert (example.sides[0].messages, example.sides[0].tools) == (AGENT, TOOLS)
        assert (example.notes, example.unused_columns) == ((), ())
    prompt = example_of(row, "ppo", schema="openai_responses" if row is RESPONSES else None)
    assert (prompt.sides[0].messages, prompt.extras["answer"]) == (AGENT[:-1], "done")


@pytest.mark.parametrize("case", FORMATS, ids=lambda case: case["name"])
def test_a_vendors_rows_mean_the_same_in_a_table_and_in_parquet(tmp_path, case):
    task, (row,) = case["config"].get("task", "sft"), case["rows"]
    sources = [saved_as_csv(tmp_path / "a.csv", [row])]
    if case["name"] not in ("openai-responses-items", "anthropic-tool-blocks"):  # Arrow cannot mix strings and lists
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
        sources.append(Source(name="train", path=str(tmp_path / "a.parquet")))
    for source in sources:
        assert [example.sides for example in examples(source, task)] == [example_of(row, task).sides]


def test_a_harmony_conversation_gives_reasoning_calls_tools_and_template_arguments():
    functions = {"functions": {"name": "functions", "tools": [TOOLS[0]["function"]]}}
    messages = [
        system([{"type": "system_content", "reasoning_effort": "High", "knowledge_cutoff": "2024-06"}]),
        {"role": "developer", "content": [{"type": "developer_content", "instructions": "s", "tools": functions}]},
        {"author": {"role": "user"}, "content": "q"},
        assistant("r", channel="analysis"),
        assistant("more", channel="analysis"),
        assistant("t", channel="commentary"),
        assistant('{"a": 1}', channel="commentary", recipient="functions.f", content_type="<|constrain|>json"),
        {"role": "tool", "name": "functions.f", "content": "2", "channel": "commentary", "recipient": "assistant"},
        assistant("hm", channel="analysis"),
        assistant("done", channel="final", weight=0),
    ]
    example = example_of({"messages": messages})
    chat = example.sides[0]
    assert chat.messages == [
        {"role": "developer", "content": "s"},
        AGENT[1],
        assistant("t", reasoning_content="r\n\nmore", tool_calls=[call("f", {"a": 1})]),
        {"role": "tool", "name": "f", "content": "2"},
        assistant("done", reasoning_content="hm"),
    ]
    assert (chat.tools, chat.template_kwargs, chat.untrained, example.notes) == (
        TOOLS,
        {"reasoning_effort": "high"},
        {4},
        (),
    )


def test_a_channel_or_recipient_of_another_kind_is_only_counted():
    example = example_of({"messages": [user("q"), assistant("a", channel="email", recipient="Bo")]})
    assert (example.sides[0].messages[1], len(example.notes)) == (assistant("a"), 2)


def test_a_channel_of_another_kind_among_harmonys_makes_the_row_bad():
    row = {"messages": [user("q"), assistant("80%", channel="confidence"), assistant("a", channel="final")]}
    with pytest.raises(BadRow, match=r'the channel "confidence".*rules_version=1'):
        example_of(row)
    assert len(side_of(row, rules_version=1).messages) == 3


def test_analysis_beside_calls_is_their_reasoning():
    chat = side_of({"messages": [user("q"), assistant("hm", channel="analysis", tool_calls=[call("f", {})])]})
    assert chat.messages[1] == assistant("", reasoning_content="hm", tool_calls=[call("f", {})])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("q"), assistant("", function_calls="{}")]},
        {"prompt": json.dumps([system("a"), user("q")]), "completion": "a", "system": "b"},
    ],
)
def test_a_row_that_is_bad_only_once_it_is_translated_names_the_way_for_a_saved_run(row):
    with pytest.raises(BadRow, match=r"rules_version=1\.$"):
        example_of(row, string_prompts="chat")
    assert example_of(row, string_prompts="chat", rules_version=1)


def test_words_beside_a_tools_result_stay_the_users():
    blocks = [{"type": "tool_result", "tool_use_id": "c", "is_error": True}, {"type": "text", "text": "again"}]
    example = example_of({"messages": [user(blocks), assistant([{"type": "redacted_thinking"}, {"text": "a"}])]})
    assert example.sides[0].messages == [
        {"role": "tool", "content": "", "tool_call_id": "c"},
        user("again"),
        assistant("a"),
    ]
    assert example.notes == (f"{notes.IGNORED_KEY}: is_error", notes.HIDDEN_REASONING)


@pytest.mark.parametrize(
    "message",
    [
        user([{"type": "tool_result", "content": [{"type": "image", "source": {}}]}]),
        user([{"type": "tool_result", "content": [{"type": "document", "source": {}}]}]),
        user([{"text": "q"}, {"image": {"format": "png"}}]),
        user([{"toolResult": {"content": [{"document": {"name": "a"}}]}}]),
        {"role": "user", "parts": [{"fileData": {"fileUri": "a.png"}}]},
        {"type": "web_search_call", "id": "w"},
    ],
)
def test_what_is_not_text_makes_the_row_bad(message):
    with pytest.raises(BadRow, match=r"the type .*Only|is an image"):
        example_of({"messages": [message, assistant("a")]})


def ranked(*ranks):
    return {
        "context": [user("q")],
        "completions": [{"rank": rank, "completion": [assistant(f"r{rank}")]} for rank in ranks],
    }


def test_the_lowest_rank_is_paired_with_each_higher_one():
    def pairs(**options):
        parts = parts_of(ranked(2, 10, 1, 1), "dpo", **options)
        return [[side.messages[1]["content"] for side in part.sides] for part in parts]

    assert (pairs(), pairs(rules_version=1)) == ([["r1", "r2"], ["r1", "r10"]], [["r1", "r10"]])
    assert len(parts_of(ranked(2, 10, 1), schema="nemo_rl")) == 1
    for ranks, problem in (((1, 1), "same rank"), ((1,), "at least two"), ((1, "best"), "must have a number")):
        with pytest.raises(BadRow, match=problem):
            example_of(ranked(*ranks), "dpo")


def test_ms_swifts_rejected_response_replaces_all_after_the_last_user_turn():
    chosen, rejected = example_of({"messages": AGENT, "tools": TOOLS, "rejected_response": "no"}, "dpo").sides
    assert (chosen.messages, rejected.messages, rejected.tools) == (AGENT, [*AGENT[:2], assistant("no")], TOOLS)
    whole = example_of({"messages": AGENT, "tools": TOOLS, "rejected_messages": rejected.messages}, "dpo")
    assert whole.sides == (chosen, rejected)


def test_a_vendors_pair_gives_its_prompt_to_ppo_and_its_chosen_side_only_on_request():
    outputs = {"preferred_output": [assistant("a")], "non_preferred_output": [assistant("b")]}
    row = {"input": {"messages": [user("q")], "tools": TOOLS}, **outputs}
    prompt = example_of(row, "ppo")
    assert (prompt.sides[0].messages, prompt.sides[0].tools, prompt.extras) == ([user("q")], TOOLS, outputs)
    with pytest.raises(DataError, match=r"data\.task=dpo, or data\.schema=openai_preference"):
        example_of(row)
    assert side_of(row, schema="openai_preference").messages == [user("q"), assistant("a")]


def test_a_vendors_schema_is_tried_only_where_no_usual_one_fits():
    gemini = {"contents": [{"parts": [{"text": "q"}]}]}
    *others, usual = examples(Source(name="train", records=[gemini] * 150 + [{"prompt": "p"}]), "ppo")
    assert ({type(each) for each in others}, usual.sides[0].prompt) == ({BadRow}, "p")


def test_a_vendors_schema_wins_over_a_general_one_unless_the_user_chose_that():
    row = {"responses_create_params": {"input": "q"}, "question": "other"}
    example = example_of(row, "ppo")
    assert (example.sides[0].messages, example.extras) == ([user("q")], {"question": "other"})
    for keys in ({"schema": "prompt"}, {"ignore": ["responses_create_params"]}, {"rules_version": 1}):
        assert side_of(row, "ppo", **keys).messages == [user("other")]
    with pytest.raises(ConfigError, match=r"data\.schema=nemo_gym"):
        example_of(row, "ppo", columns={"question": "question"})
    assert side_of(row | {"question": "q"}, "ppo", columns={"question": "question"}).messages == [user("q")]


@pytest.mark.parametrize(
    "other",
    [{"contents": [{"title": "Chapter 1"}]}, {"query": "q", "answers": ["a", "b"], "tools": "[]"}, {"turns": ["t"]}],
)
def test_metadata_under_a_vendors_column_names_changes_nothing(other):
    assert side_of({"question": "q", "answer": "a", **other}).messages == [user("q"), assistant("a")]


def test_a_vendors_schema_that_does_not_suit_the_task_or_the_rows_is_refused():
    with pytest.raises(ConfigError, match=r"data\.schema=mt_bench does not hold what data\.task=sft needs"):
        example_of({"turns": ["q"]}, schema="mt_bench")
    with pytest.raises(DataError, match=r"the columns text do not hold what data\.schema=xlam reads: query, answers"):
        example_of({"text": "t"}, schema="xlam")


def test_a_row_that_cannot_be_translated_is_bad_and_under_rules_version_1_keeps_its_loss_flags():
    code = assistant("print(1)", channel="analysis", recipient="python", trainable=False)
    row = {"messages": [user("q"), code, assistant("1")]}
    with pytest.raises(BadRow, match='recipient "python"'):
        example_of(row)
    chat = side_of(row, rules_version=1)
    assert (chat.messages[1], chat.untrained) == (assistant("print(1)"), {1})


@pytest.mark.parametrize(
    "reply",
    [
        {"role": "model", "parts": [{"functionCall": {"name": "f"}, "weight": 0}]},
        assistant([{"toolUse": {"name": "f"}, "weight": 0}]),
        assistant([{"type": "refusal", "refusal": "No.", "weight": 0}]),
    ],
)
def test_a_flag_on_a_vendors_part_is_followed(reply):
    assert side_of({"messages": [user("q"), reply, user("r"), assistant("a")]}).untrained == {1}


@pytest.mark.parametrize(
    "reasoning",
    [
        assistant([{"type": "text", "text": "hm", "weight": 0}], channel="analysis"),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm", "weight": 0}]},
    ],
)
def test_a_flag_on_a_part_of_a_vendors_reasoning_is_refused(reasoning):
    with pytest.raises(BadRow, match='"weight" takes the loss from a part of the reasoning'):
        example_of({"messages": [user("q"), reasoning, assistant("a")]})


@pytest.mark.parametrize("flag", [{"weight": 0}, {"trainable": False}])
def test_an_analysis_message_that_is_switched_off_is_bad_and_under_rules_version_1_a_turn_without_loss(flag):
    row = {"messages": [user("q"), assistant("hm", channel="analysis", **flag), assistant("a", channel="final")]}
    with pytest.raises(BadRow, match="takes the loss from the reasoning in message 2"):
        example_of(row)
    chat = side_of(row, rules_version=1)
    assert (chat.messages, chat.untrained) == ([user("q"), assistant("hm"), assistant("a")], {1})


def test_olmos_calls_are_read_as_python_and_never_run():
    text = 'a.b(x="1)\\n", y=[true, None])\nget-tide(\n  bay={"n": -2.5}\n)'
    reply = side_of({"messages": [user("q"), assistant(None, function_calls=text)]}).messages[1]
    assert reply["tool_calls"] == [
        call("a.b", {"x": "1)\n", "y": [True, None]}),
        call("get-tide", {"bay": {"n": -2.5}}),
    ]
    for text in ("f(1)", "f(x=open('a'))", "f(x=1", "words"):
        with pytest.raises(BadRow, match="function_calls of message 2"):
            example_of({"messages": [user("q"), assistant("", function_calls=text)]})


@pytest.mark.parametrize(
    "entry", [["q", "a"], {"Question": "q", "Answer": "a"}, {"user": "q", "bot": "a", "system": ""}]
)
def test_an_entry_may_be_a_whole_exchange(entry):
    assert side_of({"conversation": [entry, entry]}).messages == [user("q"), assistant("a")] * 2
    with pytest.raises(BadRow):
        example_of({"conversation": [entry]}, rules_version=1)
