import gzip
import hashlib
import json
import os
import pickle
import random
import tracemalloc

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from aligner_data.errors import DataError
from aligner_data.reading.files import data_file, read_json
from aligner_data.reading.files.json_window import UnreadableJson, json_values
from aligner_data.reading.files.pieces import CutFile
from aligner_data.reading.files.record import as_row
from aligner_data.reading.records.source import Source
from tests.records.reading import json_lines, saved

ROWS = [{"text": f"row {number} " + "x" * (number % 50)} for number in range(300)]


@pytest.fixture(autouse=True)
def no_wait_for_the_clock(monkeypatch):
    monkeypatch.setattr(data_file.DataFile, "wait_for_stamp", lambda file: None)


def by_pieces(source, piece_bytes):
    return (record for piece in source.cut(0, piece_bytes).pieces for record in source.read_piece(0, piece))


def outcome(records):
    found = []
    try:
        found.extend((record.line, repr(record.value)) for record in records)
    except DataError as error:
        found.append(str(error))
    return found


def untidy_json(generator):
    rows = [{"text": 'é "one" \u2028'}, {"text": "}\n{", "n": [{"a": {}}, {}]}, {"id": 2**70}, {"x": float("nan")}, {}]
    parts = []
    for _ in range(generator.randint(1, 12)):
        text = json.dumps(generator.choice(rows), indent=generator.choice([None] * 5 + [0, 2]), ensure_ascii=False)
        broken = [text[: generator.randrange(len(text))], text[1:], "7", "[", f"\ufeff{text}", f"{text},", text * 2]
        text = generator.choice(broken) if generator.random() < 0.15 else text
        parts.append(text + generator.choice(["\n"] * 6 + ["\n\n", " \n", "\r\n", "\r", ""]))
    return "".join(parts)


def by_the_general_parser(path):
    found = []
    try:
        with path.open(encoding="utf-8-sig") as stream:
            found.extend((line, repr(as_row(value))) for line, value, _ in json_values(stream, 100, 1, True))
    except UnreadableJson as error:
        found.append(
            f"{path}:{error.line}: {error.problem} Fix the file: the records after this place cannot be found."
        )
    return found


@pytest.mark.slow
def test_untidy_json_gives_the_same_records_lines_and_errors_wherever_it_is_cut(tmp_path, monkeypatch):
    generator, path, pieces = random.Random(0), tmp_path / "a.jsonl", 0
    for _ in range(200):
        monkeypatch.setattr(data_file, "CHUNK_BYTES", generator.randint(32, 400))
        monkeypatch.setattr(read_json, "_SECTION_BYTES", generator.randint(1, 200))
        source, piece_bytes = saved(path, untidy_json(generator)), generator.randint(1, 80)
        assert outcome(by_pieces(source, piece_bytes)) == outcome(source.read()) == by_the_general_parser(path)
        pieces += len(source.cut(0, piece_bytes).pieces)
    assert pieces > 500


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (json_lines(ROWS), {}),
        ("\ufeff" + json_lines(ROWS).replace("\n", "\r\n\r\n"), {}),
        ("".join(json.dumps(row, indent=0) + "\n" for row in ROWS), {}),
        ("".join(row["text"] + "\r\n" for row in ROWS), {"format": "lines"}),
    ],
    ids=["lines", "windows", "indented", "text"],
)
def test_appending_keeps_every_piece_but_the_last(tmp_path, monkeypatch, content, options):
    before = saved(tmp_path / "a.jsonl", content, **options).cut(0, 1000)
    monkeypatch.setattr(data_file, "CHUNK_BYTES", 37)
    source = saved(tmp_path / "b.jsonl", content + json_lines(ROWS[:60]), **options)
    after = source.cut(0, 1000)
    kept = [piece.digest for piece in before.pieces[:-1]]
    assert len(set(kept)) > 5
    assert [piece.digest for piece in after.pieces[: len(kept)]] == kept
    assert before.digest == hashlib.sha256(content.encode()).hexdigest()[:32]
    assert outcome(by_pieces(source, 1000)) == outcome(source.read())
    assert CutFile.from_json(json.loads(json.dumps(after.to_json()))) == after


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.json", json.dumps(ROWS, indent=0), {}),
        ("a.jsonl.gz", gzip.compress(json_lines(ROWS).encode()), {}),
        ("a.jsonl", json_lines(ROWS).encode("utf-16"), {"encoding": "utf-16"}),
        ("a.csv", "text\n" + "\n".join(row["text"] for row in ROWS), {}),
    ],
    ids=["array", "gzip", "utf-16", "csv"],
)
def test_a_file_that_cannot_be_cut_is_one_piece(tmp_path, name, content, options):
    source = saved(tmp_path / name, content, **options)
    (piece,) = source.cut(0, 100).pieces
    records = list(source.read_piece(0, piece))
    assert [record.value for record in records] == ROWS
    assert all(len(record.value["text"]) <= record.size < 100 for record in records)


def test_a_pieces_name_covers_how_it_is_read_and_not_where_it_lies(tmp_path):
    def names(name, **options):
        source = saved(tmp_path / name, '{"text": "a"}\n', **options)
        return source.cut(0, 100).pieces[0].digest, source.cut_key(0)

    others = [{"format": "lines"}, {"format": "document"}, {"format": "line_pairs"}, {"encoding": "cp1252"}]
    found = [names("a.jsonl"), names("a.csv"), names("a.tsv"), *(names("a.jsonl", **options) for options in others)]
    assert len({digest for digest, _ in found}) == len({key for _, key in found}) == len(found)
    assert names("b.json", encoding="UTF8")[0] == found[0][0]


def parquet(path, rows, **options):
    table = pyarrow.Table.from_pylist(rows).replace_schema_metadata({"rows": str(len(rows))})
    pyarrow.parquet.write_table(table, path, **{"row_group_size": 25, **options})
    return Source(name="train", path=str(path))


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "compression": "zstd", "write_page_index": True}])
def test_parquet_is_cut_between_row_groups_and_keeps_them_when_it_grows(tmp_path, options):
    rows = [{**row, "messages": [{"role": "user", "n": number}]} for number, row in enumerate(ROWS)]
    before = parquet(tmp_path / "a.parquet", rows[:240], **options).cut(0, 2000)
    source = parquet(tmp_path / "b.parquet", rows, **options)
    after = source.cut(0, 2000)
    kept = [piece.digest for piece in before.pieces[:-1]]
    assert len(set(kept)) > 2
    assert [piece.digest for piece in after.pieces[: len(kept)]] == kept
    assert after.digest == hashlib.sha256((tmp_path / "b.parquet").read_bytes()).hexdigest()[:32]
    assert [(record.line, record.value) for record in by_pieces(source, 2000)] == list(enumerate(rows, 1))


def test_a_parquet_pieces_name_covers_its_values_and_its_columns_names_and_types(tmp_path):
    tables = [[{"a": "x"}], [{"a": "y"}], [{"b": "x"}], [{"a": b"x"}]]
    assert len({parquet(tmp_path / "a.parquet", rows).cut(0, 1).pieces[0].digest for rows in tables}) == 4


def test_a_parquet_file_with_no_rows_or_no_footer_is_one_piece(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": pyarrow.array([], pyarrow.string())}), path)
    assert list(by_pieces(Source(name="train", path=str(path)), 1)) == []
    with pytest.raises(DataError, match=r"a\.parquet cannot be read from record 1 on"):
        list(by_pieces(saved(path, path.read_bytes()[:-5]), 1))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_file_that_changes_after_it_was_listed_is_named(tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    source = parquet(path, ROWS) if kind == "parquet" else saved(path, json_lines(ROWS))
    pieces = source.cut(0, 1000).pieces
    path.write_bytes(b"")
    for read in (lambda: list(source.read_piece(0, pieces[1])), lambda: source.cut(0, 1000)):
        with pytest.raises(DataError, match="changed while it was read"):
            read()


def test_other_bytes_are_noticed_even_if_the_stamp_hides_them(tmp_path, monkeypatch):
    source = saved(tmp_path / "a.jsonl", '{"text": "a"}\n')
    (piece,) = source.cut(0, 100).pieces
    (tmp_path / "a.jsonl").write_text('{"text": "b"}\n')
    monkeypatch.setattr(data_file.LocalFile, "has_changed", lambda file: False)
    with pytest.raises(DataError, match="changed while it was read"):
        list(pickle.loads(pickle.dumps(source)).read_piece(0, piece))


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "csv", "txt", "parquet"])
@pytest.mark.slow
def test_large_records_are_held_a_few_at_a_time(tmp_path, kind):
    path, rows = tmp_path / f"a.{kind}", [{"text": os.urandom(50_000).hex()} for _ in range(120)]
    if kind == "parquet":
        parquet(path, rows, row_group_size=1000, write_batch_size=8)
    else:
        text = json_lines(rows) if "jsonl" in kind else "text\n" * (kind == "csv") + "\n".join(r["text"] for r in rows)
        path.write_bytes(gzip.compress(text.encode(), 0) if kind.endswith("gz") else text.encode())
    source = Source(name="train", path=str(path), format="lines" if kind == "txt" else None)
    tracemalloc.start()
    size = sum(record.size for record in by_pieces(source, 1 << 30))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == pytest.approx(12_000_000, rel=0.01)
    assert peak < 8_000_000


@pytest.mark.parametrize("kind", ["list", "dataset", "dataset with a transform"])
def test_a_slice_of_records_in_memory_keeps_their_numbers(kind):
    records = ROWS if kind == "list" else datasets.Dataset.from_list(ROWS)
    source = Source(name="train", records=records.with_transform(dict) if "transform" in kind else records)
    found = list(source.read_records(20, 290))
    assert [(record.line, record.value) for record in found] == list(enumerate(ROWS, 1))[20:290]
    assert all(record.size > 10 for record in found)
