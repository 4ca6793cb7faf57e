import errno
import fcntl
import importlib
import multiprocessing
import os
import resource
import signal

import numpy as np
import pytest

from aligner_data import DataError
from aligner_data.cache import merged as cache_module
from aligner_data.cache.arrays import open_arrays
from aligner_data.cache.build import SHARD_ROWS
from aligner_data.encoding.encoder import Encoder, FastMismatch
from tests.modules import chat, module, plain, rows_for, write_rows

ROWS = 3 * SHARD_ROWS + 5


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A file of four shards, and its cache as one undisturbed process makes it."""
    folder = tmp_path_factory.mktemp("large")
    path = write_rows(
        folder / "large.jsonl", [{**row, "id": number} for number, row in enumerate(rows_for("sft", ROWS))]
    )
    module(train=path, cache_dir=folder / "cache", prepare_processes=1, fast_tokenizer=False)
    return path, contents(folder / "cache")


@pytest.fixture
def encoded(monkeypatch):
    """The first row of each shard that this process encodes."""
    firsts, encode_shard = [], cache_module.encode_shard

    def counting(records, first_row, *arguments, **options):
        firsts.append(first_row)
        return encode_shard(records, first_row, *arguments, **options)

    monkeypatch.setattr(cache_module, "encode_shard", counting)
    return firsts


def contents(cache):
    (path,) = (each for each in cache.iterdir() if each.suffix == ".rows")
    return {name: array.tobytes() for name, array in open_arrays(path).arrays.items()}


def forked(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def exit_codes(processes):
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def die_at(row):
    encode_shard = cache_module.encode_shard

    def dying(records, first_row, *arguments, **options):
        if first_row >= row:
            os.kill(os.getpid(), signal.SIGKILL)
        return encode_shard(records, first_row, *arguments, **options)

    cache_module.encode_shard = dying


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("processes", [1, 3])
def test_processes_and_the_fast_tokenizer_change_no_byte(large, cache, processes, fast):
    module(train=large[0], cache_dir=cache, prepare_processes=processes, fast_tokenizer=fast)
    assert contents(cache) == large[1]


def test_rows_keep_their_numbers_and_extras_across_shards(large, cache):
    batch = module(train=large[0], cache_dir=cache).batch_of([("train", row) for row in (0, SHARD_ROWS, ROWS - 1)])
    assert batch.extras == [{"id": 0}, {"id": SHARD_ROWS}, {"id": ROWS - 1}]
    assert f"q{ROWS - 1}<" in module().tokenizer.decode(batch.micro_batches[2]["input_ids"][0])


def test_eight_processes_make_one_whole_cache_though_one_is_killed_holding_a_shard(large, cache):
    def prepare():
        assert module(train=large[0], cache_dir=cache, prepare_processes=1).report()["train"]["kept"] == ROWS

    reader, writer = os.pipe()

    def victim():
        cache_module.encode_shard = lambda *_, **__: (os.write(writer, b"!"), signal.pause())
        prepare()

    processes = [forked(victim)]
    os.read(reader, 1)
    processes += [forked(prepare) for _ in range(7)]
    processes[0].kill()
    assert exit_codes(processes) == [-signal.SIGKILL] + [0] * 7
    assert contents(cache) == large[1]


def test_a_killed_preparation_keeps_its_finished_shards_unless_they_are_damaged(large, cache, encoded):
    def prepare():
        return module(train=large[0], cache_dir=cache, prepare_processes=1)

    assert exit_codes([forked(lambda: (die_at(3 * SHARD_ROWS), prepare()))]) == [-signal.SIGKILL]
    os.truncate(next(cache.glob("*/1.shard")), 1000)
    prepare()
    assert encoded == [SHARD_ROWS, 3 * SHARD_ROWS]
    assert contents(cache) == large[1]


def test_a_file_system_without_locks_works(large, cache, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert exit_codes([forked(lambda: module(train=large[0], cache_dir=cache)) for _ in range(3)]) == [0] * 3
    assert open_arrays(next(cache.glob("*.rows"))).arrays["tokens"].tobytes() == large[1]["tokens"]


def test_a_full_disk_is_a_clear_error_and_the_next_run_goes_on(large, cache, encoded):
    def prepare_with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))  # a shard fits, and the merged file does not
        with pytest.raises(DataError, match=r"cannot be written.*data.cache_dir"):
            module(train=large[0], cache_dir=cache)

    assert exit_codes([forked(prepare_with_little_room)]) == [0]
    assert not list(cache.glob("*.rows"))
    module(train=large[0], cache_dir=cache)
    assert (encoded, contents(cache)) == ([], large[1])


@pytest.mark.parametrize(
    "damaged",
    [
        lambda whole: b"",
        lambda whole: whole[:10],
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:-1],
        lambda whole: bytes(32) + whole[32:],
        lambda whole: whole.replace(b"arrays", b"arrayz"),
    ],
)
def test_a_truncated_or_overwritten_cache_is_rebuilt(cache, damaged):
    def batches():
        data = module(cache_dir=cache, validation=4)
        return plain(list(data.train_dataloader(data.initial_state())))

    expected = batches()
    for path in [*cache.glob("*.rows"), *cache.glob("*.split")]:
        whole = path.read_bytes()
        path.unlink()
        path.write_bytes(damaged(whole))
    assert batches() == expected


def test_nothing_is_written_beside_the_data_and_a_node_may_have_its_own_cache(tmp_path):
    (tmp_path / "data").mkdir()
    path = write_rows(tmp_path / "data" / "a.jsonl", rows_for("sft", 8))
    (tmp_path / "data").chmod(0o555)
    first, second = (module(train=path, rank=rank, ranks=2, cache_dir=tmp_path / f"node{rank}") for rank in (0, 1))
    assert first.initial_state() == second.initial_state()
    assert [each.name for each in (tmp_path / "data").iterdir()] == ["a.jsonl"]


def test_a_warm_start_does_not_open_the_data(tmp_path, cache, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", rows_for("sft", 8))
    module(train=path, cache_dir=cache)
    monkeypatch.setattr("hashlib.file_digest", None)
    monkeypatch.setattr("aligner_data.records.source.Source.read", None)
    assert module(train=path, cache_dir=cache).steps_per_epoch == 2


def test_a_tokenizer_in_another_folder_hits_and_a_same_size_edit_misses(tmp_path, cache, encoded):
    path = tmp_path / "a.jsonl"
    write_rows(path, [chat("x")] * 4)
    tokenizer, times = module().tokenizer, path.stat()
    encoded.clear()
    for folder in ("one", "two"):
        tokenizer.save_pretrained(tmp_path / folder)
        module(train=path, tokenizer=str(tmp_path / folder), cache_dir=cache)
    assert encoded == [0]
    write_rows(path, [chat("y")] * 4)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    data = module(train=path, tokenizer=str(tmp_path / "one"), cache_dir=cache)
    assert "qy" in tokenizer.decode(data.batch_of([("train", 0)]).micro_batches[0]["input_ids"][0])


def test_a_transform_that_was_edited_or_bound_to_another_value_misses(tmp_path, monkeypatch):
    def kept(transform):
        return module([{**chat(row), "n": row} for row in range(12)], transform=transform).report()["train"]["kept"]

    monkeypatch.syspath_prepend(tmp_path)
    for limit in (5, 10):
        code = (
            f"def wanted(n):\n    return n < {limit}\n\ndef keep(row):\n    return row if wanted(row['n']) else None\n"
        )
        (tmp_path / "my_filter.py").write_text(code)
        importlib.reload(importlib.import_module("my_filter"))
        assert kept("my_filter.keep") == limit
        assert kept(lambda row, limit=limit: row if row["n"] < limit else None) == limit


def test_rows_of_a_transform_that_was_loaded_before_an_edit_are_not_kept_for_the_new_one(tmp_path, monkeypatch):
    def kept():
        return module([{**chat(row), "n": row} for row in range(12)], transform="stale.keep").report()["train"]["kept"]

    monkeypatch.syspath_prepend(tmp_path)
    code = (
        "import os\nLIMIT = int(os.environ['LIMIT'])\ndef keep(row):\n    return row if row['n'] {} LIMIT else None\n"
    )
    monkeypatch.setenv("LIMIT", "5")
    (tmp_path / "stale.py").write_text(code.format("<"))
    loaded = importlib.import_module("stale")
    (tmp_path / "stale.py").write_text(code.format("<="))
    assert kept() == 5
    importlib.reload(loaded)
    assert kept() == 6
    monkeypatch.setenv("LIMIT", "7")
    importlib.reload(loaded)
    assert kept() == 8


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, cache, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", rows_for("sft", 8))
    file_digest = cache_module.file_digest
    monkeypatch.setattr(
        cache_module, "file_digest", lambda *given: (file_digest(*given), write_rows(given[0], rows_for("sft", 9)))[0]
    )
    with pytest.raises(DataError, match="changed while it was read"):
        module(train=path, cache_dir=cache)


def test_a_mismatch_in_one_shard_sends_the_whole_source_to_the_reference(large, cache, monkeypatch):
    class Faulty(Encoder):
        def __init__(self, *, fast, **options):
            super().__init__(fast=False, **options)
            self.faulty = fast

        def encode(self, examples):
            if self.faulty and len(examples) < SHARD_ROWS:
                raise FastMismatch("They differ on 'q3076'.")
            results = super().encode(examples)
            for result in results if self.faulty else ():
                result.sides = tuple((np.zeros_like(ids), mask) for ids, mask in result.sides)
            return results

    monkeypatch.setattr("aligner_data.dataset.corpus.Encoder", Faulty)
    with pytest.warns(UserWarning, match="the reference encoded every row.*q3076"):
        module(train=large[0], cache_dir=cache, prepare_processes=2)
    assert contents(cache) == large[1]


def test_the_first_bad_row_is_named_or_all_are_counted(tmp_path):
    rows = rows_for("sft", ROWS)
    for row in (SHARD_ROWS + 900, 2 * SHARD_ROWS + 1):
        rows[row] = {"messages": [{"role": "bot2", "content": "hi"}]}
    rows[7] = chat(7, 3000)
    path = write_rows(tmp_path / "chat.jsonl", rows)
    with pytest.raises(DataError, match=rf"chat\.jsonl:{SHARD_ROWS + 901}: .*bot2.*data\.bad_rows=skip"):
        module(train=path, prepare_processes=3)
    with pytest.raises(DataError, match=r"chat\.jsonl:8: "):
        module(train=path, bad_rows="skip", overlong="error")
    report = module(train=path, bad_rows="skip", overlong="truncate").report()["train"]
    assert (report["rows"], report["kept"], report["cut"], report["dropped"]) == (ROWS, ROWS - 2, 1, {"bad_row": 2})
    assert report["locations"]["cut"] == [f"{path}:8"]
    assert report["locations"]["bad_row"][1].startswith(f"{path}:{2 * SHARD_ROWS + 2}: ")
