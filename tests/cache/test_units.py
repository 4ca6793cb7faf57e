"""What the cache makes again and what it keeps, and that no cut changes a sample."""

import gzip
import importlib
import json
import os
import shutil
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from aligner_data import DataError
from aligner_data.reading.files.data_file import LocalFile
from aligner_data.reading.records.source import Source
from tests.cache.sources import ROWS, opened, samples, units_in
from tests.modules import chat, module, rows_for, write_rows

pytestmark = pytest.mark.slow


def some_split_some_dropped(row):
    return [{**chat(f"{row['id']}.{part}"), "id": part} for part in range(row["id"] % 4)]


def written(folder, kind):
    path = folder / f"rows.{kind}"
    if kind == "records":
        return ROWS
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path, row_group_size=150)
    elif kind == "json":
        path.write_text(json.dumps(ROWS, indent=1))
    else:
        write_rows(path, ROWS)
        if kind == "jsonl.gz":
            path.write_bytes(gzip.compress(path.read_bytes()))
    return path


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "json", "parquet", "records"])
@pytest.mark.parametrize("transform", [None, some_split_some_dropped])
def test_many_units_give_the_samples_fingerprint_and_places_of_one(tmp_path, request, kind, transform):
    def everything(source):
        places = [source.where(index) for index in range(len(source))]
        rows = [(source.samples_of(row), source.why_dropped(row)) for row in range(-1, len(ROWS) + 1)]
        return samples(source), source.fingerprint, source.report(), source.row_starts().tolist(), places, rows

    data, keys = written(tmp_path, kind), {"transform": transform, "limits": {"max_length": 45}}
    whole = opened(tmp_path / "one", data, **keys)
    request.getfixturevalue("small_units")
    cut = opened(tmp_path / "many", data, processes=2, **keys)
    assert (whole.units, cut.units > 4, bool(whole.report()["dropped"])) == (1, True, True)
    assert everything(cut) == everything(whole)


def test_an_edit_to_one_file_costs_only_its_units_and_moves_the_later_rows(tmp_path, cache, small_units, encoded):
    for number in range(5):
        write_rows(tmp_path / f"{number}.jsonl", ROWS[80 * number : 80 * number + 80])
    first = opened(cache, tmp_path / "*.jsonl", transform=some_split_some_dropped)
    write_rows(tmp_path / "1.jsonl", ROWS[83:160])
    encoded.clear()
    second = opened(cache, tmp_path / "*.jsonl", transform=some_split_some_dropped)
    assert {file for file, _ in encoded} == {1}
    assert (first.reused_units, second.units - second.reused_units) == (0, len(units_in(cache)) - first.units)
    cold = opened(tmp_path / "cold", tmp_path / "*.jsonl", transform=some_split_some_dropped)
    assert (samples(second), second.fingerprint, second.report()) == (samples(cold), cold.fingerprint, cold.report())


def test_an_append_costs_only_the_last_unit_and_the_new_rows(tmp_path, cache, small_units, encoded):
    path = write_rows(tmp_path / "a.jsonl", ROWS[:390])
    before = opened(cache, path)
    write_rows(tmp_path / "a.jsonl", ROWS)
    encoded.clear()
    after = opened(cache, path)
    assert after.reused_units == before.units - 1
    assert len(encoded) < 45
    assert samples(after) == samples(opened(tmp_path / "cold", path))
    assert (
        after.index.metadata["size"]
        < sum(unit.stat().st_size for unit in units_in(cache))
        < 1.2 * after.index.metadata["size"]
    )


def test_a_file_that_moved_or_is_there_twice_is_stored_once_and_named_where_it_lies(tmp_path, cache, encoded):
    opened(cache, write_rows(tmp_path / "old.json", ROWS[:9]))
    for name in ("a.jsonl", "b.jsonl"):
        shutil.copy(tmp_path / "old.json", tmp_path / name)
    both = opened(cache, tmp_path / "*.jsonl")
    assert (len(encoded), len(units_in(cache)), len(both)) == (9, 1, 18)
    assert both.location(10) == (str(tmp_path / "b.jsonl"), 2)


def test_a_piece_is_not_reused_after_the_head_of_its_file_gave_another_schema(tmp_path, cache, small_units):
    tail = [{"text": f"document {number:040}"} for number in range(200)]
    texts, prompts = [{"text": "x" * 32}] * 150, [{"prompt": "x" * 10, "completion": "yy"}] * 150
    assert len(json.dumps(texts)) == len(json.dumps(prompts))  # so the later pieces keep their bytes
    kept = [
        opened(cache, write_rows(tmp_path / "a.jsonl", head + tail), skip_bad_rows=True).kept_rows
        for head in (texts, prompts)
    ]
    assert kept == [350, 150]


def test_a_warm_start_reads_no_data_and_looks_at_a_bounded_number_of_units(tmp_path, cache, small_units, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", ROWS)
    units = opened(cache, path).units
    for name in ("cut", "read_file", "read_piece"):
        monkeypatch.setattr(Source, name, None)
    monkeypatch.setattr("aligner_data.cache.index._CHECKED_AT_START", 1)
    units_in_order = [opened(cache, path).index.path_of(unit) for unit in range(units)]
    units_in_order[-1].unlink()
    warm = opened(cache, path, encoder=None)
    assert (len(warm), warm.reused_units) == (len(ROWS), units)


def test_a_cache_that_cannot_be_written_still_serves_what_it_has(tmp_path, cache, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", ROWS[:9])
    expected = samples(opened(cache, path))
    for folder in ("remembered", "units/staging", "sources/staging"):
        shutil.rmtree(cache / folder)
        (cache / folder).touch()  # Unlike a folder's mode, this stops root too.
    assert samples(opened(cache, path)) == expected
    with pytest.raises(DataError, match=r"cannot be written.*data\.cache_dir"):
        opened(cache, ROWS[:3])


def test_nothing_is_written_beside_the_data_and_a_node_may_have_its_own_cache(tmp_path):
    (tmp_path / "data").mkdir()
    path = write_rows(tmp_path / "data" / "a.jsonl", rows_for("sft", 8))
    first, second = (module(train=path, rank=rank, ranks=2, cache_dir=tmp_path / f"node{rank}") for rank in (0, 1))
    assert first.initial_state() == second.initial_state()
    assert [each.name for each in (tmp_path / "data").iterdir()] == ["a.jsonl"]


def test_a_tokenizer_in_another_folder_hits_and_a_same_size_edit_misses(tmp_path, cache, encoded):
    path = tmp_path / "a.jsonl"
    write_rows(path, [chat("x")] * 4)
    tokenizer, times = module().tokenizer, path.stat()
    encoded.clear()
    for folder in ("one", "two"):
        tokenizer.save_pretrained(tmp_path / folder)
        module(train=path, tokenizer=str(tmp_path / folder), cache_dir=cache)
    assert len(encoded) == 4
    write_rows(path, [chat("y")] * 4)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    data = module(train=path, tokenizer=str(tmp_path / "one"), cache_dir=cache)
    assert "qy" in tokenizer.decode(data.batch_of([("train", 0)]).micro_batches[0]["input_ids"][0])


@pytest.mark.parametrize("meanwhile", [[], ROWS[20:29]], ids=["emptied", "rewritten"])
@pytest.mark.parametrize("put_back_at_once", [False, True])
def test_nothing_is_stored_of_a_file_that_changes_after_it_was_hashed(tmp_path, cache, meanwhile, put_back_at_once):
    path, read_piece = tmp_path / "a.jsonl", Source.read_piece
    write_rows(path, ROWS[:9])

    def disturbed(*arguments):
        write_rows(path, meanwhile)
        yield from read_piece(*arguments)
        write_rows(path, ROWS[:9] if put_back_at_once else meanwhile)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(DataError, match="changed while it was read"):
        patch.setattr(Source, "read_piece", disturbed)
        opened(cache, path)
    assert units_in(cache) == []
    assert samples(opened(cache, write_rows(path, ROWS[:9]))) == samples(opened(tmp_path / "cold", path))


def test_nothing_is_kept_of_a_large_file_whose_change_shows_only_at_its_end(tmp_path, cache, small_units, monkeypatch):
    path, read_piece = tmp_path / "a.json", Source.read_piece
    path.write_text(json.dumps(ROWS))

    def disturbed(*arguments):
        path.write_text(json.dumps(ROWS[::-1]))
        yield from read_piece(*arguments)

    # As with a web server that sends neither an ETag nor a date.
    monkeypatch.setattr(Source, "cut_key", lambda *_: None)
    monkeypatch.setattr(LocalFile, "has_changed", lambda _: False)
    monkeypatch.setattr(Source, "read_piece", disturbed)
    with pytest.raises(DataError, match="changed while it was read"):
        opened(cache, path)
    assert units_in(cache) == []


def test_an_os_error_in_a_transform_stops_the_preparation_and_is_not_stored(tmp_path, cache, small_units):
    outage = tmp_path / "outage"

    def fetching(row):
        if row["id"] == 300 and outage.exists():
            raise ConnectionResetError("the server went away")
        return row

    outage.touch()
    with pytest.raises(DataError, match=r"record 301.*ConnectionResetError"):
        opened(cache, ROWS, transform=fetching, skip_bad_rows=True, processes=2)
    outage.unlink()
    source = opened(cache, ROWS, transform=fetching, skip_bad_rows=True)
    assert (source.kept_rows, source.reused_units > 5) == (len(ROWS), True)


def test_records_with_a_set_of_strings_are_the_same_data_in_every_process():
    code = (
        "from aligner_data.cache.pieces import MemoryContent, Source\n"
        "from aligner_data.reading.records.hashes import Example, Plain, details_hash\n"
        "extras = {'tags': set('abcdef'), 'deep': [frozenset({('x', 1), ('y', 2)})]}\n"
        "print(MemoryContent(Source(name='train', records=[{'text': 'a', **extras}])).digest)\n"
        "print(details_hash([Example((Plain('a'),), extras)]))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second


def test_a_column_of_objects_that_only_their_address_describes_is_named(cache):
    rows = [{**row, "code": "fails at 0x7f00", "image": [object()]} for row in ROWS[:3]]
    with pytest.raises(DataError, match=r'column "image" holds objects.*ignore'):
        opened(cache, rows)


def test_a_transform_that_was_edited_or_bound_to_another_value_misses(tmp_path, monkeypatch):
    def kept(transform):
        return module(ROWS[:12], transform=transform).report()["train"]["kept"]

    monkeypatch.syspath_prepend(tmp_path)
    for limit in (5, 10):
        code = (
            f"def wanted(n):\n    return n < {limit}\n\ndef keep(row):\n    return row if wanted(row['id']) else None"
        )
        (tmp_path / "my_filter.py").write_text(code)
        importlib.reload(importlib.import_module("my_filter"))
        assert kept("my_filter.keep") == limit
        assert kept(lambda row, limit=limit: row if row["id"] < limit else None) == limit


def test_rows_of_a_transform_that_was_loaded_before_an_edit_are_not_kept_for_the_new_one(tmp_path, monkeypatch):
    def kept():
        return module(ROWS[:12], transform="stale.keep").report()["train"]["kept"]

    monkeypatch.syspath_prepend(tmp_path)
    code = "import os\nEND = int(os.environ['END'])\ndef keep(row):\n    return row if row['id'] {} END else None\n"
    monkeypatch.setenv("END", "5")
    (tmp_path / "stale.py").write_text(code.format("<"))
    loaded = importlib.import_module("stale")
    (tmp_path / "stale.py").write_text(code.format("<="))
    assert kept() == 5
    importlib.reload(loaded)
    assert kept() == 6
    monkeypatch.setenv("END", "7")
    importlib.reload(loaded)
    assert kept() == 8
