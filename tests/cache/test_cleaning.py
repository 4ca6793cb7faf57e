"""`aligner-data cache`: what it lists, what it removes, and what it leaves to a job."""

import gc
import json
import multiprocessing
import os
import time

import pytest
from rich.filesize import decimal

from aligner_data import DataError
from aligner_data.cache.cleaning import clean, entries, size_in_bytes
from aligner_data.cache.encode import RowEncoder
from tests.cache.sources import ROWS, exit_codes, forked, opened, samples, units_in
from tests.modules import module, rows_for, write_rows
from tests.training.launching import command

pytestmark = pytest.mark.slow


def prepared(tmp_path, cache, *, days_ago):
    """A file for each age, prepared by a job that has ended."""
    paths = []
    for days in days_ago:
        before = set(cache.rglob("*"))
        paths.append(write_rows(tmp_path / f"{days}.jsonl", rows_for("sft", 40, str(days))))
        module(train=paths[-1], cache_dir=str(cache))
        for path in set(cache.rglob("*")) - before:
            os.utime(path, (time.time() - days * 86_400,) * 2)
    gc.collect()
    return paths


def listed(capsys, cache, *keys):
    capsys.readouterr()
    command("cache", f"data.cache_dir={cache}", "format=json", *keys)
    return json.loads(capsys.readouterr().out)


def test_entries_are_listed_and_those_used_longest_ago_are_removed(tmp_path, cache, capsys):
    assert listed(capsys, cache, "keep_gb=0") == []
    old, used_again, middle, new = prepared(tmp_path, cache, days_ago=[40, 30, 3, 1])
    module(train=used_again, cache_dir=str(cache))
    gc.collect()
    found = listed(capsys, cache)
    assert [(each["source"], each["tokenizer"]) for each in found] == [
        (path, "builtin") for path in (used_again, new, middle, old)
    ]
    assert sum(each["bytes"] for each in found) == sum(p.stat().st_size for p in cache.glob("[su]*/*.*"))
    assert listed(capsys, cache, "keep_days=7") == found[:3]
    budget = found[0]["bytes"] + found[1]["bytes"] + 1
    assert listed(capsys, cache, f"keep_gb={budget / 1e9:.9f}") == found[:2]
    assert (len(units_in(cache)), size_in_bytes(cache) <= budget) == (2, True)
    command("cache", f"data.cache_dir={cache}")
    assert f"{new}  " in capsys.readouterr().out
    command("prepare", f"data.train={new}", "data.tokenizer=builtin", f"data.cache_dir={cache}")
    assert f"and {decimal(size_in_bytes(cache))} in all" in " ".join(capsys.readouterr().out.split())
    with pytest.raises(SystemExit):
        command("cache", f"data.cache_dir={cache}", "keep_gb=-1")
    assert "0 or more" in capsys.readouterr().err


def test_only_the_caches_own_files_go_and_the_lists_of_row_hashes_stay(tmp_path, cache):
    prepared(tmp_path, cache, days_ago=[1])
    name = "0" * 32
    for path in ("notes.txt", "units/mine.unit", "sources/a.jsonl", f"row-hashes/{name}.arrays", "tokenizers/m/a.json"):
        (cache / path).parent.mkdir(parents=True, exist_ok=True)
        (cache / path).write_text("mine")
    (cache / f"units/{name}.unit").symlink_to(cache / "notes.txt")
    (cache / f"sources/{name}.index").write_text("damaged")
    stay = {
        path for path in cache.rglob("*") if path.is_file() and (path.read_bytes() == b"mine" or "row-" in str(path))
    }
    clean(cache, keep_gb=0)
    assert {path for path in cache.rglob("*") if path.is_file()} == stay


def test_units_that_a_kept_entry_shares_stay(tmp_path, cache, small_units, encoded):
    path = tmp_path / "rows.jsonl"
    for count in (310, 400):
        write_rows(path, ROWS[:count])
        opened(cache, path)
    gc.collect()
    os.utime(entries(cache)[1].path, (0, 0))
    before = len(units_in(cache))
    clean(cache, keep_days=1)
    encoded.clear()
    assert (len(units_in(cache)), len(opened(cache, path)), encoded) == (before - 1, 400, [])


@pytest.mark.parametrize("moment", ["running", "preparing"])
def test_a_job_is_unharmed_and_its_units_go_once_it_has_ended(tmp_path, cache, small_units, monkeypatch, moment):
    path, context = write_rows(tmp_path / "rows.jsonl", ROWS), multiprocessing.get_context("fork")
    expected, waits, cleaned = samples(opened(tmp_path / "other", path)), context.Event(), context.Event()
    (unused,) = prepared(tmp_path, cache, days_ago=[0])
    calls, encode = [], RowEncoder.encode

    def pausing(*arguments):
        calls.append(1)
        if moment == "preparing" and len(calls) == 10:
            waits.set()
            assert cleaned.wait(60)
        return encode(*arguments)

    def job():
        monkeypatch.setattr(RowEncoder, "encode", pausing)
        source = opened(cache, path)
        waits.set()
        assert cleaned.wait(60)
        assert (samples(source), len(calls)) == (expected, source.units)

    process = forked(job)
    assert waits.wait(60)
    clean(cache, keep_days=0, keep_gb=0)
    (entry,) = entries(cache)
    assert (entry.source != unused, entry.is_in_use(), entry.is_finished) == (True, True, moment == "running")
    cleaned.set()
    assert exit_codes([process]) == [0]
    clean(cache, keep_gb=0)
    assert size_in_bytes(cache) == 0
    again = opened(cache, path)
    assert (samples(again), again.reused_units) == (expected, 0)


def test_a_preparation_that_stopped_is_listed_if_it_left_units(tmp_path, cache, small_units, capsys):
    for name, rows in {"early": [{"messages": 7}], "late": [*ROWS, {"messages": 7}]}.items():
        with pytest.raises(DataError):
            module(train=write_rows(tmp_path / f"{name}.jsonl", rows), cache_dir=str(cache))
    gc.collect()
    assert [(each["source"], each["finished"]) for each in listed(capsys, cache)] == [
        (str(tmp_path / "late.jsonl"), False)
    ]
