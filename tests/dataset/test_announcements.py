"""Which losses of rows are errors, which are warned of, and which are only counted."""

import logging

import pytest

from aligner_data import ConfigError, DataError
from tests.modules import chat, module, rows_for


def warned(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def test_one_overlong_row_in_a_hundred_is_dropped_with_a_warning(caplog):
    data = module([*rows_for("sft", 99), chat("long", 500)], max_length=100)
    assert data.report()["train"]["dropped"] == {"too_long": 1}
    assert ["99 of 100 rows kept" in text for text in warned(caplog)] == [True]


def test_more_are_an_error_that_gives_the_length_that_fits_unless_a_key_asks_for_it(caplog):
    rows = [*rows_for("sft", 98), chat("long", 500), chat("longer", 300)]
    needed = module(rows).batch_of([("train", 98)]).micro_batches[0]["input_ids"].shape[1]
    with pytest.raises(DataError, match=rf"2 of 100 rows .* data.max_length={needed}\..*overlong.*rules_version=1"):
        module(rows, max_length=100)
    assert module(rows, max_length=needed).report()["train"]["kept"] == 100
    assert module(rows, max_length=100, overlong="drop").report()["train"]["kept"] == 98
    assert module(rows, max_length=100, overlong="truncate").report()["train"]["cut"] == 2
    assert not warned(caplog)


def test_drops_that_a_key_asks_for_and_equal_rows_are_only_counted(caplog):
    rows = [*rows_for("sft", 6) * 2, {"messages": 3}]
    report = module(rows, bad_rows="skip", deduplicate="row").report()["train"]
    assert (report["dropped"], report["equal_rows"], warned(caplog)) == ({"bad_row": 1, "duplicate": 6}, 6, [])


@pytest.mark.parametrize(("bad", "advises_skipping"), [(2, True), (20, False)])
def test_skipping_is_no_advice_where_many_rows_share_a_fault(bad, advises_skipping):
    rows = rows_for("sft", 30) + [{"messages": [{"role": f"robot{n}", "content": "x"}]} for n in range(bad)]
    with pytest.raises(DataError, match="record 31") as error:
        module(rows)
    assert ("bad_rows=skip" in str(error.value)) == advises_skipping


def test_ignore_takes_one_name_or_a_list_of_them():
    assert module(ignore="image").config.ignore == module(ignore=("image",)).config.ignore == ["image"]
    for keys in ({"ignore": True}, {"train": {"records": rows_for("sft", 4), "ignore": {"image": 1}}}):
        with pytest.raises(ConfigError, match=r"ignore=.* is not a list of names"):
            module(**keys)


@pytest.mark.parametrize(
    "keys", [{"global_batch_size": 1e9}, {"pad_to_multiple_of": 1e10}, {"batch_size_schedule": [[8, 1e9]]}]
)
def test_a_size_that_no_machine_could_hold_is_refused(keys):
    with pytest.raises(ConfigError, match=rf"{next(iter(keys))}.* The limit is 1,048,576"):
        module(**keys)
