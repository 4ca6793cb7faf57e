"""A damaged cache is made again, never misread, and a whole file is never replaced."""

import random
import shutil

import numpy as np
import pytest

from aligner_data import DataError
from aligner_data.cache.array_file import Arrays, read_array_file, write_array_file
from aligner_data.cache.remember import remembered
from tests.cache.sources import ROWS, opened, samples, units_in
from tests.modules import chat, module, plain, write_rows

pytestmark = pytest.mark.slow

DAMAGE = {
    "emptied": lambda whole: b"",
    "ten bytes left": lambda whole: whole[:10],
    "half left": lambda whole: whole[: len(whole) // 2],
    "one byte lost": lambda whole: whole[:-1],
    "head overwritten": lambda whole: b"?" * 32 + whole[32:],
    "table edited": lambda whole: whole.replace(b"arrays", b"arrayz"),
}


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("folder", ["units", "sources", "remembered", "*"])
def test_a_truncated_or_overwritten_cache_is_rebuilt(tmp_path, cache, damage, folder):
    def batches():
        data = module(train=path, cache_dir=cache, validation=4)
        return plain(list(data.train_dataloader(data.initial_state())))

    path = write_rows(tmp_path / "a.jsonl", ROWS[:12])
    expected, files = batches(), list(cache.glob(f"{folder}/*.*"))
    for file in files:
        whole = file.read_bytes()
        file.unlink()
        file.write_bytes(DAMAGE[damage](whole))
    assert batches() == expected
    assert files
    assert all(read_array_file(file) for file in files if file.parent.name in ("units", "sources"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_verify_finds_a_flipped_byte_deep_in_a_unit_and_makes_only_that_unit_again(tmp_path, cache, small_units, name):
    path, keys = tmp_path / name, {"limits": {"max_length": 50_000}}
    write_rows(path, [*ROWS[:200], chat("long", 40_000), *ROWS[200:]])
    if name == "a.json":
        path.write_text("[" + ",".join(path.read_text().splitlines()) + "]")
    expected = samples(opened(cache, path, **keys))
    largest = max(units_in(cache), key=lambda unit: unit.stat().st_size)
    others = {unit: unit.stat().st_ino for unit in units_in(cache) if unit != largest}
    flip(largest, 100_000)
    assert samples(opened(cache, path, **keys)) != expected
    repaired = opened(cache, path, verify=True, **keys)
    assert (repaired.repaired_units, repaired.reused_units) == (1, repaired.units - 1)
    assert samples(repaired) == samples(opened(cache, path, **keys)) == expected
    assert others == {unit: unit.stat().st_ino for unit in others}
    assert opened(cache, path, verify=True, encoder=None, **keys).repaired_units == 0


def test_verify_leaves_no_byte_of_a_file_unchecked(tmp_path):
    path = tmp_path / "file"
    write_array_file(path, {"a": np.arange(9001), "b": np.ones((3, 5), bool), "c": np.zeros(0)}, {"n": 1})
    size = path.stat().st_size
    for offset in [*random.Random(0).sample(range(size), 50), *range(size - 400, size)]:
        flip(path, offset)
        assert read_array_file(path, verify=True) is None
        flip(path, offset)
    assert read_array_file(path, verify=True).arrays["b"].shape == (3, 5)


def test_verify_repairs_a_remembered_result(cache):
    def recalled(**keys):
        return remembered(cache, "key", lambda: Arrays({"a": np.arange(20_000)}, {}), **keys).arrays["a"].tolist()

    expected = recalled()
    flip(next(cache.glob("remembered/*.arrays")), 100_000)
    assert recalled() != expected
    assert recalled(verify=True) == recalled() == expected


def test_publishing_keeps_the_first_whole_file_and_replaces_a_damaged_one(tmp_path):
    path = tmp_path / "file"
    write_array_file(path, {}, {"writer": 1})
    write_array_file(path, {}, {"writer": 2})
    assert read_array_file(path).metadata == {"writer": 1}
    flip(path, 3)
    write_array_file(path, {}, {"writer": 3})
    assert read_array_file(path).metadata == {"writer": 3}
    assert list((tmp_path / "staging").iterdir()) == []


def test_a_unit_that_vanishes_during_a_run_is_an_error_and_the_next_start_makes_it(cache, small_units, monkeypatch):
    monkeypatch.setattr("aligner_data.cache.index._CHECKED_AT_START", 1)
    expected, running = samples(opened(cache, ROWS)), opened(cache, ROWS)
    running.index.path_of(running.units - 1).unlink()
    with pytest.raises(DataError, match=r"\.unit was removed or damaged while in use\. Start again"):
        samples(running)
    assert samples(opened(cache, ROWS)) == expected


def test_an_index_is_not_used_with_a_unit_that_was_made_again_with_other_rows(tmp_path, cache, small_units):
    def unless_listed(row):
        return None if (tmp_path / f"{row['id']}").exists() else row

    first = opened(cache, ROWS, transform=unless_listed)
    (tmp_path / "0").touch()
    first.index.path_of(0).unlink()
    second = opened(cache, ROWS, transform=unless_listed)
    assert second.describe(np.arange(len(second))).rows.tolist() == list(range(1, len(ROWS)))
    assert second.key != first.key


def test_a_copied_cache_is_used_as_it_is_and_a_small_source_outlives_its_folder(tmp_path, cache, small_units):
    expected = samples(opened(cache, ROWS))
    shutil.copytree(cache, tmp_path / "copy", copy_function=shutil.copy)
    assert samples(opened(tmp_path / "copy", ROWS, encoder=None)) == expected
    small = opened(cache, ROWS[:100])
    shutil.rmtree(cache)
    assert samples(small)["rows"] == list(range(100))
