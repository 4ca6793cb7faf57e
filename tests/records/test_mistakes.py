import pytest

from aligner_data.reading.records import notes
from aligner_data.reading.records.source import Source
from tests.real_data import real_file
from tests.records.reading import assistant, call, example_of, examples, system, user

CALLS = [user("q"), assistant("", tool_calls=[call("tide", {})]), {"role": "tool", "content": "2"}, assistant("a")]
TOOLS = [{"name": "tide"}]


@pytest.mark.parametrize(
    ("row", "task", "note"),
    [
        ({"messages": [user("q"), assistant("<think>\nso")]}, "sft", notes.UNCLOSED_THINK),
        ({"messages": [user("q"), assistant("<think>a</think>b<think>so")]}, "sft", notes.UNCLOSED_THINK),
        ({"prompt": "q", "chosen": "a", "rejected": "<think>so"}, "dpo", notes.UNCLOSED_THINK),
        ({"messages": [user("<think>"), assistant("<think>so</think>a")]}, "sft", None),
        ({"text": "on <think> tags"}, "sft", None),
        ({"messages": CALLS}, "sft", notes.CALLS_WITHOUT_TOOLS),
        ({"messages": CALLS, "tools": "[]"}, "ppo", notes.CALLS_WITHOUT_TOOLS),
        ({"messages": CALLS, "system": "You can call tide()."}, "sft", None),
        ({"messages": CALLS, "system": "You can call tide().", "tools": TOOLS}, "sft", None),
        ({"messages": [system('<tools>[{"name": "tide"}]</tools>'), *CALLS], "tools": TOOLS}, "sft", notes.TOOLS_TWICE),
        ({"prompt": [user("q"), assistant("It is")], "completion": " 7"}, "sft", notes.PREFILL_CLOSED),
        ({"prompt": [user("q"), assistant("It is")], "chosen": " 7", "rejected": " 8"}, "dpo", notes.PREFILL_CLOSED),
        ({"prompt": [user("q"), assistant("a")], "completion": [user("r"), assistant("b")]}, "sft", None),
        ({"prompt": [user("q"), assistant("It is")]}, "ppo", notes.PREFILL_REMOVED),
        ({"messages": [user("q"), assistant("<think>\n")]}, "ppo", notes.PREFILL_REMOVED),
        ({"messages": [user("q"), assistant("It is 7.")], "answer": 7}, "ppo", None),
        ({"text": "t", "label": [0.0, 1, -100]}, "sft", notes.SCORED),
        ({"prompt": "p", "completion": "c", "label": "3.5"}, "sft", notes.SCORED),
        ({"text": "t", "label": ["news"]}, "sft", None),
        ({"prompt": "p", "response": "c", "preference": "Rejected"}, "sft", notes.FALSE_LABEL),
    ],
)
def test_what_is_probably_a_mistake_is_noted_with_advice_and_its_harmless_twin_is_not(row, task, note):
    assert example_of(row, task).notes == ((note,) if note else ())
    assert note is None or "data." in notes.advice_for(note) or "source" in notes.advice_for(note)


def test_a_sources_tools_are_the_list_for_its_calls():
    assert example_of({"messages": CALLS}, tools=TOOLS).notes == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tasks"),
    [
        ("aligner_dummy-dpo.jsonl", "dpo ppo"),
        ("aligner_dummy-sft.jsonl", "sft ppo"),
        ("azure_stock_function_call.jsonl", "sft ppo"),
        ("fastchat_dummy_conversation.json", "sft ppo"),
        ("gsm8k_test.jsonl", "sft ppo"),
        ("lf_alpaca_en_demo.json", "sft ppo"),
        ("lf_dpo_en_demo.json", "dpo ppo"),
        ("lf_glaive_toolcall_en_demo.json", "sft ppo"),
        ("lf_kto_en_demo.json", "kto ppo"),
        ("lf_reason_tool_use_demo_50.jsonl", "sft ppo"),
        ("verl_arithmetic_train.parquet", "ppo"),
    ],
)
def test_a_clean_real_file_gives_no_note(name, tasks):
    source = Source(name="train", path=str(real_file(name)))
    assert {note for task in tasks.split() for example in examples(source, task) for note in example.notes} == set()
