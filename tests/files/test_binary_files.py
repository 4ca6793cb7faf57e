import gc
import json
import sys

import datasets
import numpy
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from aligner_data.errors import ConfigError, DataError
from aligner_data.reading.records.source import Source
from tests.records.reading import assistant, call, examples, user, values


def row_with_tool(parameter):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {parameter: {"type": "s"}}}}}
    return {"messages": [user("hi"), assistant("", tool_calls=[call("f", {parameter: "x"})])], "tools": [tool]}


TOOL_ROWS = [row_with_tool("city"), row_with_tool("zip")]
TEXTS = [{"text": str(number)} for number in range(600)]


def stored(way, rows, folder):
    table = pyarrow.Table.from_pylist(rows)
    if way == "dataset":
        return Source(name="train", records=datasets.Dataset(table))
    path = folder / f"rows.{way}"
    if way == "parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=250)
    elif way == "saved":
        datasets.Dataset(table).save_to_disk(path, num_shards=2)
    else:
        with (pyarrow.ipc.new_stream if way == "arrow" else pyarrow.ipc.new_file)(str(path), table.schema) as writer:
            writer.write_table(table)
    return Source(name="train", path=str(path))


WAYS = ["parquet", "arrow", "feather", "saved", "dataset"]


@pytest.mark.parametrize("way", WAYS)
def test_rows_come_in_order(tmp_path, way):
    assert values(stored(way, TEXTS, tmp_path)) == TEXTS


@pytest.mark.parametrize("way", WAYS)
def test_no_tool_gains_the_keys_of_another_rows(tmp_path, way):
    found = [example.sides[0] for example in examples(stored(way, TOOL_ROWS, tmp_path))]
    assert [{"messages": chat.messages, "tools": chat.tools} for chat in found] == TOOL_ROWS


def test_a_null_that_was_stored_as_json_stays(tmp_path):
    as_json = pyarrow.array([json.dumps([user("hi"), assistant("", tool_calls=[call("f", {"a": None})])])])
    pyarrow.parquet.write_table(pyarrow.table({"messages": as_json}), tmp_path / "a.parquet")
    (example,) = examples(Source(name="train", path=str(tmp_path / "a.parquet")))
    assert example.sides[0].messages[1]["tool_calls"] == [call("f", {"a": None})]


def test_values_of_mixed_types_that_datasets_stores_as_json_are_decoded(tmp_path):
    rows = [{"messages": [user("hi"), assistant([{"type": "text", "text": "yo"}])]}]
    message = {"role": datasets.Value("string"), "content": datasets.Json()}
    dataset = datasets.Dataset.from_list(rows, features=datasets.Features(messages=datasets.List(message)))
    dataset.to_parquet(tmp_path / "a.parquet")
    assert values(Source(name="train", path=str(tmp_path / "a.parquet"))) == rows
    assert values(Source(name="train", records=dataset)) == rows


def test_a_map_column_is_a_dict(tmp_path):
    column = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    pyarrow.parquet.write_table(pyarrow.table({"scores": column}), tmp_path / "a.parquet")
    assert values(Source(name="train", path=str(tmp_path / "a.parquet"))) == [{"scores": {"a": 1}}]


@pytest.mark.parametrize("way", ["parquet", "arrow", "feather"])
def test_a_file_that_was_cut_short_is_an_error(tmp_path, way):
    source = stored(way, TEXTS, tmp_path)
    (path := source.files[0].local_path).write_bytes(path.read_bytes()[:-900])
    with pytest.raises(DataError, match=f"rows.{way} cannot be read"):
        values(source)


def test_a_format_without_lines_is_placed_by_record(tmp_path):
    source = stored("parquet", TEXTS, tmp_path)
    assert source.where(*list(source.read())[299][:2]) == f"{tmp_path}/rows.parquet, record 300"
    assert Source(name="train", records=TEXTS).where(0, 7) == "train, record 7"


def test_a_dataset_is_read_as_the_user_sees_it():
    dataset = datasets.Dataset.from_list(TEXTS).select([5, 3])
    assert values(Source(name="train", records=dataset.with_format("numpy"))) == [TEXTS[5], TEXTS[3]]
    doubled = dataset.with_transform(lambda batch: {"text": [text * 2 for text in batch["text"]]})
    assert values(Source(name="train", records=doubled)) == [{"text": "55"}, {"text": "33"}]


def test_only_the_chosen_split_is_read_and_none_lists_them(tmp_path):
    both = datasets.DatasetDict(
        train=datasets.Dataset.from_list(TEXTS[:2]), test=datasets.Dataset.from_list(TEXTS[2:3])
    )
    both.save_to_disk(tmp_path)
    for place in ({"path": str(tmp_path)}, {"records": both}):
        assert values(Source(name="train", split="test", **place)) == TEXTS[2:3]
        with pytest.raises(ConfigError, match="splits train, test"):
            Source(name="train", **place)
        with pytest.raises(ConfigError, match="Did you mean train"):
            Source(name="train", split="trian", **place)


def test_a_streaming_dataset_is_refused():
    with pytest.raises(ConfigError, match="must be a sequence"):
        Source(name="train", records=datasets.Dataset.from_list(TEXTS).to_iterable_dataset())


def megatron_pair(prefix, sequences):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=numpy.uint16)
    for sequence in sequences:
        builder.add_document(sequence, [len(sequence)])
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize("name", ["a.v1", "a.v1.bin", "a.v1.idx", "a.*", "."])
@pytest.mark.slow
def test_megatron_tokens_outlive_their_reader(tmp_path, name):
    megatron_pair(tmp_path / "a.v1", [[1, 2, 65535], [4]])
    source = Source(name="train", path=str(tmp_path / name))
    found = examples(source)
    gc.collect()
    assert [file.base_name for file in source.files] == ["a.v1.bin", "a.v1.idx"]
    assert [example.sides[0].ids.tolist() for example in found] == [[1, 2, 65535], [4]]
    assert found[0].sides[0].ids.flags.owndata


@pytest.mark.slow
def test_an_empty_megatron_shard_has_no_rows(tmp_path):
    megatron_pair(tmp_path / "a", [])
    assert values(Source(name="train", path=str(tmp_path / "a"))) == []


@pytest.mark.parametrize(("half", "kept"), [("bin", 4), ("bin", 0), ("idx", 40), ("idx", 12), ("idx", 0)])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_a_megatron_pair_with_a_damaged_half_is_an_error(tmp_path, half, kept):
    megatron_pair(tmp_path / "a", [[1, 2, 3], [4]])
    path = tmp_path / f"a.{half}"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match="write the pair again"):
        values(Source(name="train", path=str(tmp_path / "a")))
    path.unlink()
    with pytest.raises(DataError, match=f"a.{half} does not exist"):
        Source(name="train", path=str(tmp_path))


def test_megatron_data_without_megatron_core_says_what_to_install(tmp_path, monkeypatch):
    for half in ("a.bin", "a.idx"):
        (tmp_path / half).touch()
    monkeypatch.setitem(sys.modules, "megatron.core.datasets.indexed_dataset", None)
    with pytest.raises(DataError, match="pip install megatron-core"):
        values(Source(name="train", path=str(tmp_path / "a")))


def test_a_megatron_pieces_name_covers_its_index(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"same")
    names = set()
    for index in (b"one", b"two"):
        (tmp_path / "a.idx").write_bytes(index)
        source = Source(name="train", path=str(tmp_path / "a"))
        names |= {source.cut_key(0), source.cut(0, 1).pieces[0].digest}
    assert len(names) == 4
