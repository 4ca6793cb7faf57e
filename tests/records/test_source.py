import pickle
import subprocess
import sys
from collections import Counter

import pytest

from aligner_data.errors import BadRow, ConfigError, DataError, Dropped
from aligner_data.reading.records.example import Plain
from aligner_data.reading.records.source import Source
from aligner_data.reading.records.unread.verdicts import refusal
from aligner_data.tasks import TASKS
from tests.real_data import real_file
from tests.records.reading import example_of, examples, json_lines, saved, values


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": "sharegtp"}, "Did you mean sharegpt"),
        ({"columns": {"promt": "q"}}, "Did you mean prompt"),
        ({"columns": {"q": "prompt"}}, "Did you mean data.columns.prompt=q"),
        ({"columns": "q"}, "must be a mapping"),
        ({"records": iter([])}, "must be a sequence"),
    ],
)
def test_a_wrong_argument_is_refused_with_a_fix(options, message):
    with pytest.raises(ConfigError, match=message):
        Source(name="train", **{"records": [], **options})


def test_making_a_source_reads_no_record(tmp_path):
    source = saved(tmp_path / "a.parquet", "no Parquet")
    with pytest.raises(DataError, match="cannot be read"):
        values(source)


def test_a_transform_reshapes_or_drops_and_leaves_the_records_alone():
    def transform(row):
        row["words"].append("!")
        return {"text": "".join(row["words"])} if row["words"][0] else None

    records = [{"words": [""]}, {"words": ["hi"]}, {}]
    source = Source(name="train", records=records, transform=transform)
    dropped, kept, malformed = source.read()
    assert source.examples(kept, TASKS["sft"].needs)[0].sides == (Plain("", "hi!"),)
    with pytest.raises(Dropped, match="transform"):
        source.examples(dropped, TASKS["sft"].needs)[0]
    with pytest.raises(BadRow, match="the transform raised KeyError"):
        source.examples(malformed, TASKS["sft"].needs)[0]
    assert records == [{"words": [""]}, {"words": ["hi"]}, {}]


def test_a_transform_that_returns_no_record_is_refused():
    with pytest.raises(ConfigError, match="train, record 1: the transform returned True"):
        example_of({"text": "a"}, transform=bool)


def test_a_row_means_the_same_in_a_process_that_starts_with_it(tmp_path):
    rows = [{"note": "no data"}, {"prompt": "a", "completion": "b"}, {"text": "c"}, {"question": "d", "answer": "e"}]
    source = saved(tmp_path / "a.jsonl", json_lines(rows))
    for record in list(source.read())[2:]:
        with pytest.raises(BadRow, match='no "prompt"'):
            pickle.loads(pickle.dumps(source)).examples(record, TASKS["sft"].needs)[0]
    assert [isinstance(result, BadRow) for result in examples(source)] == [True, False, True, True]
    assert examples(pickle.loads(pickle.dumps(source)))[1].sides == (Plain("a", "b"),)


def test_each_file_has_a_schema_of_its_own(tmp_path):
    saved(tmp_path / "a.jsonl", '{"text": "a"}')
    saved(tmp_path / "b.csv", "prompt,completion\nb,c")
    found = examples(Source(name="train", path=str(tmp_path)))
    assert [example.sides for example in found] == [(Plain("", "a"),), (Plain("b", "c"),)]


@pytest.mark.slow
def test_importing_the_records_layer_loads_no_reader_library():
    code = (
        "import sys, aligner_data.reading.records.source\nprint({'pyarrow', 'megatron', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "rows"),
    [
        ("aligner_dummy-dpo.jsonl", "dpo", 100),
        ("aligner_dummy-sft.jsonl", "sft", 30),
        ("aligner_synthetic-123.jsonl", "sft", 50),
        ("azure_stock_function_call.jsonl", "sft", 96),
        ("fastchat_dummy_conversation.json", "sft", 500),
        ("gsm8k_test.jsonl", "sft", 1319),
        ("lf_alpaca_en_demo.json", "sft", 999),
        ("lf_dpo_en_demo.json", "dpo", 300),
        ("lf_glaive_toolcall_en_demo.json", "sft", 300),
        ("lf_kto_en_demo.json", "kto", 300),
        ("lf_reason_tool_use_demo_50.jsonl", "sft", 50),
        ("torchtune_hh_rlhf_tiny.json", "dpo", 1),
        ("verl_arithmetic_train.parquet", "ppo", 800),
    ],
)
def test_a_real_file_loses_no_row_gives_no_note_and_is_not_refused(name, task, rows):
    source = Source(name="train", path=str(real_file(name)))
    for each in {task, "ppo"}:
        found = examples(source, each)
        assert [(len(example.sides), example.notes) for example in found] == [(2 if each == "dpo" else 1, ())] * rows
        assert refusal(sum((Counter(example.votes) for example in found), Counter()), ()) is None


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("azure_stock_function_call.jsonl", 41),
        ("lf_glaive_toolcall_en_demo.json", 211),
        ("lf_reason_tool_use_demo_50.jsonl", 68),
    ],
)
def test_a_real_file_loses_no_tool_call(name, calls):
    chats = [example.sides[0] for example in examples(Source(name="train", path=str(real_file(name))))]
    assert sum(len(message.get("tool_calls", ())) for chat in chats for message in chat.messages) == calls
