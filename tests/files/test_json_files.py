import gzip
import json
import math
import random
import tracemalloc

import orjson
import pyarrow
import pyarrow.parquet
import pytest

from aligner_data.errors import BadRow, DataError
from aligner_data.reading.files import json_window, limits, read_json
from aligner_data.tasks import TASKS
from tests.records.reading import examples, json_lines, saved, values

ROWS = [{"text": 'é "one" \u2028 😀'}, {"text": "two\n{lines}]", "n": [1, -2.5e-3, None, True]}, {"text": "three"}]
LINES = json_lines(ROWS)
WAYS_TO_SAVE = {
    "lines": LINES,
    "byte-order mark": "\ufeff" + LINES,
    "joined files with marks": "".join("\ufeff" + json_lines([row]) for row in ROWS),
    "crlf": LINES.replace("\n", "\r\n"),
    "cr": LINES.replace("\n", "\r"),
    "blank lines": "\n \n" + LINES.replace("\n", " \n\t\n"),
    "no last newline": LINES.rstrip(),
    "array on one line": json.dumps(ROWS),
    "indented array": "\ufeff\n" + json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "objects on one line": "".join(map(json.dumps, ROWS)),
    "lines and an indented object": json_lines(ROWS[:1]) + json.dumps(ROWS[1], indent=0) + json_lines(ROWS[2:]),
    "gzip": gzip.compress(LINES.encode()),
    "gzip in two members": gzip.compress(LINES.encode()[:9]) + gzip.compress(LINES.encode()[9:]),
    "zstd": pyarrow.compress(json.dumps(ROWS).encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("chunk", [1, 7, 1 << 17])
def test_a_file_gives_the_clean_rows_however_it_was_saved(tmp_path, monkeypatch, way, chunk):
    monkeypatch.setattr(json_window, "_CHUNK_CHARACTERS", chunk)
    assert values(saved(tmp_path / "rows.txt", WAYS_TO_SAVE[way])) == ROWS


@pytest.mark.parametrize("content", ["", "\ufeff", "\n\n", "[]", " [\n]\n"])
def test_an_empty_shard_has_no_rows(tmp_path, content):
    assert values(saved(tmp_path / "a.json", content)) == []


def test_a_record_knows_the_line_that_it_starts_on(tmp_path):
    source = saved(tmp_path / "a.json", '[\n{"text":\n"a"},\n\n  {"text": "b"}, {"text": "c"}]')
    assert [record.line for record in source.read()] == [2, 5, 5]


def test_broken_json_after_a_blank_line_is_placed_on_line_3(tmp_path):
    source = saved(tmp_path / "a.jsonl", '{"text": "a"}\n\n{"text": oops}\n{"text": "b"}\n')
    first, broken, last = source.read()
    assert source.where(broken.file, broken.line) == f"{tmp_path}/a.jsonl:3"
    with pytest.raises(BadRow, match=r"not valid.*oops"):
        source.examples(broken, TASKS["sft"].needs)
    assert (first.value, last.value, last.line) == ({"text": "a"}, {"text": "b"}, 4)


BROKEN = ['{"text": "cut', '{"text":', '{"a": [', "{", 'ut", "b": 1}', '"a": 1}', '{"a": 1}}', "7", "null", "[1, 2]"]


@pytest.mark.parametrize("broken", BROKEN)
@pytest.mark.parametrize("place", [0, 1, 3])
def test_a_broken_line_is_one_bad_row_and_costs_no_neighbour(tmp_path, broken, place):
    lines = [json.dumps(row) for row in ROWS]
    lines.insert(place, broken)
    found = values(saved(tmp_path / "a.jsonl", "\n".join(lines) + "\n"))
    assert isinstance(found.pop(place), BadRow)
    assert found == ROWS


@pytest.mark.slow
def test_lines_cut_at_random_are_found_wherever_the_chunks_end(tmp_path, monkeypatch):
    generator = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(json_window, "_CHUNK_CHARACTERS", generator.randint(1, 200))
        lines, expected = [], []
        for number in range(1, 9):
            row = generator.choice(ROWS)
            line = json.dumps(row, ensure_ascii=generator.random() < 0.5)
            is_cut = number % 2 and generator.random() < 0.6
            lines.append(line[: generator.randrange(1, len(line))] if is_cut else line)
            expected.append((number, None if is_cut else row))
        records = saved(tmp_path / "a.jsonl", "\n".join(lines)).read()
        assert [(line, None if isinstance(value, BadRow) else value) for _, line, value, *_ in records] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"a": 1},\n{"a": oops}\n]', ":3: .*oops"),
        ('[\n{"a": 1}\n{"a": 2}]', ":3: .*comma"),
        ('[\n{"a": 1}', ":2: the file ends"),
        ('[\n{"a": 1},', ":2: .*still open"),
        ('[{"a": 1}]\n[{"a": 2}]', ":2: more follows"),
        ('{\n "a": 1,\n "b": oops\n}\n{\n "a": 2\n}', ":3: .*oops"),
        ('{\n "a": 1,\n "b": 2', ":3: .*still open"),
        (LINES.encode("utf-16"), ":1: the text is not UTF-8"),
        (gzip.compress(LINES.encode(), mtime=0)[:-12], " cannot be read: Truncated"),
        ("version https://git-lfs.github.com/spec/v1\n", " is a Git LFS pointer"),
    ],
)
def test_damage_that_cannot_be_stepped_over_names_its_place(tmp_path, content, message):
    with pytest.raises(DataError, match=rf"a\.json{message}"):
        values(saved(tmp_path / "a.json", content))


def test_a_row_that_is_not_utf8_is_bad_and_the_others_are_read(tmp_path):
    good, bad = examples(saved(tmp_path / "a.jsonl", '{"text": "tea"}\n{"text": "café"}\n'.encode("cp1252")))
    assert good.sides[0].completion == "tea"
    assert "0xe9, the text is not UTF-8" in str(bad)


def test_half_a_surrogate_pair_is_bad_and_a_whole_one_is_a_character(tmp_path):
    whole, half = examples(saved(tmp_path / "a.jsonl", '{"text": "\\ud83d\\ude00"}\n{"text": "\\ud83d"}\n'))
    assert whole.sides[0].completion == "😀"
    assert "lone surrogate" in str(half)


@pytest.mark.parametrize("number", [2**64 + 1, -(2**63) - 1, 10**40 + 1])
def test_a_long_integer_stays_exact(tmp_path, number):
    (example,) = examples(saved(tmp_path / "a.jsonl", json_lines([{"text": "a", "id": number}])))
    assert repr(example.extras["id"]) == repr(number)


def test_nan_as_python_writes_it_is_read(tmp_path):
    (example,) = examples(saved(tmp_path / "a.jsonl", '{"text": "a", "score": NaN}\n'))
    assert math.isnan(example.extras["score"])


@pytest.mark.parametrize("extra", ["0", str(2**70)])
def test_nesting_is_refused_just_past_the_limit(tmp_path, extra):
    depths = (limits.MAX_DEPTH, limits.MAX_DEPTH + 1, 100_000, 2)
    lines = [f'{{"text": "a", "n": {extra}, "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}\n' for depth in depths]
    results = examples(saved(tmp_path / "a.jsonl", "".join(lines), transform=dict))
    assert ["nested deeper" in str(result)[:50] for result in results] == [False, True, True, False]


def test_orjson_still_refuses_what_the_row_check_relies_on():
    for value in ("\ud800", {"\udce9": 1}, json.loads("[" * 255 + "]" * 255)):
        with pytest.raises(TypeError):
            orjson.dumps(value)


@pytest.mark.parametrize("length", [1100, 100_000])
def test_a_line_past_the_size_limit_is_one_bad_row(tmp_path, monkeypatch, length):
    monkeypatch.setattr(json_window, "_CHUNK_CHARACTERS", 512)
    for module in (read_json, json_window, limits):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 1000)
    large, small = examples(saved(tmp_path / "a.jsonl", json_lines([{"text": "x" * length}, {"text": "y"}])))
    assert "larger than the limit" in str(large)
    assert small.sides[0].completion == "y"


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_record_of_too_many_values_is_one_bad_row_and_text_does_not_count(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "_CHARACTERS_AT_A_TIME", 7)
    monkeypatch.setattr(json_window, "_CHUNK_CHARACTERS", 64)
    for module in (read_json, limits):
        monkeypatch.setattr(module, "MAX_VALUES", 100)
    rows = [{"text": '\\",[{\\' * 200, "x": [[0]]}, {"text": "a", "x": [[]] * 101}, {"text": "b", "x": [[]] * 40}]
    stream = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream)
    content = json_lines(rows) if name == "a.jsonl" else stream.getvalue().to_pybytes()
    first, bad, last = values(saved(tmp_path / name, content))
    assert [first, last] == rows[::2]
    assert "more values than the limit" in str(bad)
    assert values(saved(tmp_path / name, content, rules_version=1)) == rows


@pytest.mark.slow
def test_a_large_array_on_one_line_streams(tmp_path):
    source = saved(tmp_path / "a.json", json.dumps([{"text": "x" * 2000}] * 5000))
    tracemalloc.start()
    count = sum(1 for _ in source.read())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak < 2_000_000
