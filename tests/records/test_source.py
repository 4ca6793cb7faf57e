import pickle
import subprocess
import sys

import pytest

from aligner_data.errors import BadRow, ConfigError, DataError, Dropped
from aligner_data.records.example import Plain
from aligner_data.records.source import Source
from aligner_data.tasks import TASKS
from tests.real_data import real_file
from tests.records.reading import example_of, examples, json_lines, saved, values


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(json_lines([{"text": name}]))
    return root


def names_read(path, **options):
    paths = [str(each) for each in path] if isinstance(path, list) else str(path)
    return [row["text"] for row in values(Source(name="train", path=paths, **options))]


def test_a_folder_gives_its_data_files_by_name_and_warns_of_others(tmp_path, caplog):
    folder_of(tmp_path, "b.jsonl", "a/z.json", "README.md", "._b.jsonl", ".cache/x.json", "_SUCCESS", "notes.txt")
    (tmp_path / "empty.jsonl").touch()
    assert names_read(tmp_path) == ["a/z.json", "b.jsonl"]
    assert [record.args[0].name for record in caplog.records] == ["._b.jsonl", ".cache", "notes.txt"]


def test_a_list_keeps_its_order_and_a_glob_is_sorted(tmp_path):
    folder_of(tmp_path, "z.jsonl", "part-2", "part-1", "deep/er/a.json")
    paths = [tmp_path / "z.jsonl", tmp_path / "part-*", tmp_path / "deep/**"]
    assert names_read(paths) == ["z.jsonl", "part-1", "part-2", "deep/er/a.json"]


def test_brackets_in_a_name_that_exists_are_no_glob(tmp_path):
    folder_of(tmp_path, "a[1].jsonl", "a1.jsonl", "run[2]/b.jsonl")
    assert names_read(tmp_path / "a[1].jsonl") == ["a[1].jsonl"]
    assert names_read(tmp_path / "run[2]/*.jsonl") == ["run[2]/b.jsonl"]


def test_a_folder_with_a_test_set_is_not_read_whole(tmp_path):
    train, test = "data/train_sft-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"
    folder_of(tmp_path, train, test)
    with pytest.raises(ConfigError, match="splits test, train_sft"):
        names_read(tmp_path)
    assert names_read(tmp_path, split="train_sft") == [train]
    assert names_read(tmp_path / "data/*.jsonl", split="test") == [test]


@pytest.mark.parametrize(
    ("names", "split"),
    [
        (["chats.jsonl", "test.jsonl"], None),
        (["testing.jsonl", "training.jsonl", "validation.jsonl"], None),
        (["train_test_split/test.jsonl", "train_test_split/train.jsonl"], None),
        (["dev_ops_train.jsonl", "train.jsonl"], "train"),
        (["train.jsonl", "unit_test_writing_train.jsonl"], "train"),
        (["more.jsonl", "test.jsonl", "train.jsonl"], "train"),
        (["train/a.jsonl", "train/test.jsonl"], "train"),
    ],
)
def test_an_ambiguous_folder_lists_its_files_and_a_glob_reads_them_all(tmp_path, caplog, names, split):
    with pytest.raises(ConfigError, match=f"holds {', '.join(names)}.*`split`"):
        names_read(folder_of(tmp_path, *names), split=split)
    assert names_read(tmp_path / "**/*.jsonl") == names
    assert "different splits" in caplog.text


@pytest.mark.parametrize(
    ("train", "test"),
    [("train_test_split/train.jsonl", "train_test_split/test.jsonl"), ("training.jsonl", "testing.jsonl")],
)
def test_a_split_reads_its_own_files_and_names_the_others(tmp_path, caplog, train, test):
    assert names_read(folder_of(tmp_path, train, test), split="train") == [train]
    assert f"leaves out {test}" in caplog.text


def test_a_glob_reads_every_data_file_that_it_matches_and_a_folder_names_those_it_leaves_out(tmp_path, caplog):
    folder_of(tmp_path, "_b.jsonl", "_old/c.jsonl", "license.jsonl", "LICENSE", "_SUCCESS")
    assert names_read(tmp_path / "*.jsonl") == ["_b.jsonl", "license.jsonl"]
    assert names_read(tmp_path / "**") == ["_b.jsonl", "_old/c.jsonl", "license.jsonl"]
    assert names_read(tmp_path) == ["license.jsonl"]
    assert [record.args[0].name for record in caplog.records] == ["_b.jsonl", "_old"]


def test_a_split_is_never_ignored(tmp_path):
    folder_of(tmp_path, "a.jsonl")
    assert names_read(tmp_path / "a.jsonl", split="train") == ["a.jsonl"]
    for place in ({"path": str(tmp_path / "a.jsonl")}, {"path": str(tmp_path)}, {"records": [{}]}):
        with pytest.raises(ConfigError, match="no splits"):
            Source(name="train", split="test", **place)


@pytest.mark.parametrize(
    ("name", "message"),
    [("chat.json", "Did you mean chat.jsonl"), ("*.csv", "matches no file"), ("empty", "holds no data file")],
)
def test_a_path_with_no_file_is_refused_at_once(tmp_path, name, message):
    (folder_of(tmp_path, "chat.jsonl") / "empty").mkdir()
    with pytest.raises(DataError, match=message):
        Source(name="train", path=str(tmp_path / name))


def test_a_shard_whose_link_is_broken_is_not_passed_over(tmp_path):
    (folder_of(tmp_path, "a.jsonl") / "b.jsonl").symlink_to("gone")
    for path in (tmp_path, tmp_path / "*.jsonl"):
        with pytest.raises(DataError, match=r"b\.jsonl is a link"):
            names_read(path)


def test_a_file_that_two_paths_give_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="2 times"):
        names_read([folder_of(tmp_path, "a.jsonl"), tmp_path / "a.jsonl"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": "sharegtp"}, "Did you mean sharegpt"),
        ({"columns": {"promt": "q"}}, "Did you mean prompt"),
        ({"columns": {"q": "prompt"}}, "Did you mean data.columns.prompt=q"),
        ({"columns": "q"}, "must be a mapping"),
        ({"transform": "f"}, "must be a function"),
        ({"path": "a.jsonl"}, "not both"),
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
    assert source.example(kept, TASKS["sft"].reading).sides == (Plain("", "hi!"),)
    with pytest.raises(Dropped, match="transform"):
        source.example(dropped, TASKS["sft"].reading)
    with pytest.raises(BadRow, match="the transform raised KeyError"):
        source.example(malformed, TASKS["sft"].reading)
    assert records == [{"words": [""]}, {"words": ["hi"]}, {}]


def test_a_transform_that_returns_no_record_is_refused():
    with pytest.raises(ConfigError, match="train, record 1: the transform returned True"):
        example_of({"text": "a"}, transform=bool)


def test_a_row_means_the_same_in_a_process_that_starts_with_it(tmp_path):
    rows = [{"note": "no data"}, {"prompt": "a", "completion": "b"}, {"text": "c"}, {"question": "d", "answer": "e"}]
    source = saved(tmp_path / "a.jsonl", json_lines(rows))
    for record in list(source.read())[2:]:
        with pytest.raises(BadRow, match='no "prompt"'):
            pickle.loads(pickle.dumps(source)).example(record, TASKS["sft"].reading)
    assert [isinstance(result, BadRow) for result in examples(source)] == [True, False, True, True]
    assert examples(pickle.loads(pickle.dumps(source)))[1].sides == (Plain("a", "b"),)


def test_each_file_has_a_schema_of_its_own(tmp_path):
    saved(tmp_path / "a.jsonl", '{"text": "a"}')
    saved(tmp_path / "b.csv", "prompt,completion\nb,c")
    found = examples(Source(name="train", path=str(tmp_path)))
    assert [example.sides for example in found] == [(Plain("", "a"),), (Plain("b", "c"),)]


def test_importing_the_records_layer_loads_no_reader_library():
    code = "import sys, aligner_data.records.source; print({'pyarrow', 'megatron', 'datasets'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("name", "tasks", "rows"),
    [
        ("aligner_dummy-dpo.jsonl", "dpo ppo", 100),
        ("aligner_dummy-sft.jsonl", "sft ppo", 30),
        ("aligner_synthetic-123.jsonl", "sft ppo", 50),
        ("azure_stock_function_call.jsonl", "sft ppo", 96),
        ("fastchat_dummy_conversation.json", "sft ppo", 500),
        ("gsm8k_test.jsonl", "sft ppo", 1319),
        ("lf_alpaca_en_demo.json", "sft ppo", 999),
        ("lf_dpo_en_demo.json", "dpo ppo", 300),
        ("lf_glaive_toolcall_en_demo.json", "sft ppo", 300),
        ("lf_kto_en_demo.json", "sft ppo", 300),
        ("lf_reason_tool_use_demo_50.jsonl", "sft ppo", 50),
        ("torchtune_hh_rlhf_tiny.json", "dpo ppo", 1),
        ("verl_arithmetic_train.parquet", "ppo", 800),
    ],
)
def test_a_real_file_loses_no_row(name, tasks, rows):
    source = Source(name="train", path=str(real_file(name)))
    for task in tasks.split():
        sides = [len(source.example(record, TASKS[task].reading).sides) for record in source.read()]
        assert sides == [2 if task == "dpo" else 1] * rows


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
