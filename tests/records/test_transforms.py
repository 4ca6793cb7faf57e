import random
import sys

import pytest

from aligner_data.errors import BadRow, ConfigError, DataError, Dropped
from aligner_data.reading.records.example import Plain
from tests.modules import module, rows_for
from tests.records.reading import parts_of


def test_each_record_of_a_list_is_a_part_and_keeps_its_number():
    def transform(row):
        return [None if reply is None else {"prompt": "p", "completion": reply} for reply in row["replies"]]

    first, left_out, blank, last = parts_of({"replies": ["a", None, " ", "b"]}, transform=transform)
    assert (first.sides, last.sides) == ((Plain("p", "a"),), (Plain("p", "b"),))
    assert [(type(each), str(each)) for each in (left_out, blank)] == [
        (Dropped, "transform"),
        (Dropped, "nothing_to_learn"),
    ]
    for replies, reason in (([], "transform"), ([None], "transform"), ([None, " "], "nothing_to_learn")):
        with pytest.raises(Dropped, match=reason):
            parts_of({"replies": replies}, transform=transform)
    with pytest.raises(BadRow, match="must be a string"):
        parts_of({"replies": ["a", 1.5]}, transform=transform)


def test_a_list_of_other_things_than_records_is_refused():
    with pytest.raises(ConfigError, match=r"record 1: the transform returned \['a'\].*a list of dicts"):
        parts_of({"text": "a"}, transform=lambda row: [row["text"]])


def exits_at_the_third_row(row):
    return sys.exit(0) if row["messages"][0]["content"] == "q2" else row


@pytest.mark.parametrize("bad_rows", ["error", "skip"])
def test_a_transform_that_exits_is_an_error_that_names_the_row(bad_rows):
    with pytest.raises(DataError, match=r"record 3: the transform called sys\.exit\(0\)"):
        module(transform=exits_at_the_third_row, bad_rows=bad_rows)


def reads_a_file(row):
    with open(row["file"]) as file:  # noqa: PTH123
        return {"text": file.read()}


def test_a_passing_fault_stops_preparation_and_is_not_stored_but_a_missing_file_is_a_bad_row(tmp_path):
    rows = [{"file": str(tmp_path / name)} for name in ("a", "b", "missing")]
    (tmp_path / "a").write_text("a")
    (tmp_path / "b").mkdir()
    keys = {"transform": reads_a_file, "bad_rows": "skip", "global_batch_size": 1}
    with pytest.raises(DataError, match="record 2: the transform raised IsADirectoryError"):
        module(rows, **keys)
    (tmp_path / "b").rmdir()
    (tmp_path / "b").write_text("b")
    report = module(rows, **keys).report()["train"]
    assert (report["kept"], report["dropped"]) == (2, {"bad_row": 1})


@pytest.mark.parametrize("count", [1, 12, 300])
def test_a_transform_that_remembers_rows_is_refused_and_pointed_to_deduplicate(count):
    seen = set()

    def first_of_each(row):
        is_new = str(row) not in seen
        seen.add(str(row))
        return row if is_new else None

    with pytest.raises((ConfigError, DataError), match=r"data\.deduplicate=row"):
        module(rows_for("sft", count), transform=first_of_each, global_batch_size=1)


def test_a_transform_that_drops_rows_by_chance_still_runs():
    generator = random.Random(0)
    data = module(100, transform=lambda row: row if generator.random() < 0.5 else None)
    assert 20 < data.report()["train"]["kept"] < 80
