"""Several processes preparing one source, and what happens when some of them fail."""

import errno
import fcntl
import gzip
import io
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from aligner_data import DataError
from aligner_data.cache.encode import RowEncoder
from aligner_data.encoding.encoder import FastMismatch
from aligner_data.reading.records.source import Source
from tests.cache.sources import ROWS, encoder_for, exit_codes, forked, killed_after, opened, samples
from tests.modules import chat, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_units")]


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "a.jsonl", ROWS)


@pytest.fixture
def expected(tmp_path, path):
    return samples(opened(tmp_path / "undisturbed", path))


@pytest.fixture
def diary(tmp_path, monkeypatch):
    """Gives the (process, line) of each record that any process has encoded, or parsed. Encoding takes a while."""
    encode, read_piece = RowEncoder.encode, Source.read_piece

    def write(action, records):
        with (tmp_path / action).open("a") as file:
            file.write("".join(f"{os.getpid()} {record.line}\n" for record in records))

    def encoding(self, records, lines_before):
        write("encoded", records)
        time.sleep(0.03)
        return encode(self, records, lines_before)

    def parsing(*arguments):
        for record in read_piece(*arguments):
            write("parsed", [record])
            yield record

    monkeypatch.setattr(RowEncoder, "encode", encoding)
    monkeypatch.setattr(Source, "read_piece", parsing)
    return lambda action: [tuple(map(int, line.split())) for line in (tmp_path / action).read_text().splitlines()]


def test_ranks_share_the_work_and_each_parses_only_its_own_units(path, expected, cache, diary):
    assert exit_codes([forked(lambda: opened(cache, path)) for _ in range(3)]) == [0] * 3
    assert sorted(line for _, line in diary("encoded")) == list(range(1, len(ROWS) + 1))
    assert sorted(diary("parsed")) == sorted(diary("encoded"))
    assert len(dict(diary("encoded"))) > 1
    assert samples(opened(cache, path)) == expected


@pytest.mark.parametrize("kind", ["gzip", "array", "records"])
def test_a_source_that_cannot_be_cut_is_still_encoded_once_by_several_processes(tmp_path, expected, cache, diary, kind):
    (tmp_path / "gzip").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    (tmp_path / "array").write_text(json.dumps(ROWS, indent=0))
    source = opened(cache, ROWS if kind == "records" else tmp_path / kind, processes=3)
    assert len(dict(diary("encoded"))) > 1
    assert Counter(Counter(line for _, line in diary("encoded")).values()) == {1: len(ROWS)}
    assert samples(source) == expected


def test_the_fast_tokenizer_changes_no_sample(path, expected, cache):
    assert samples(opened(cache, path, fast=True, processes=2)) == expected


def test_eight_processes_make_one_whole_cache_though_one_is_killed_holding_a_unit(path, expected, cache):
    reader, writer = os.pipe()

    def victim():
        RowEncoder.encode = lambda *_: (os.write(writer, b"!"), signal.pause())
        opened(cache, path)

    def prepare():
        assert samples(opened(cache, path)) == expected

    processes = [forked(victim)]
    os.read(reader, 1)
    processes += [forked(prepare) for _ in range(7)]
    processes[0].kill()
    assert exit_codes(processes) == [-signal.SIGKILL] + [0] * 7
    assert list(cache.glob("*/staging/*")) == []


def test_five_kills_at_random_moments_each_end_in_the_same_samples(tmp_path, path, expected, diary):
    moments, interrupted = random.Random(0), 0
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    for kill in range(5):
        cache, data = tmp_path / f"cache{kill}", tmp_path / ("b.jsonl.gz" if kill % 2 else "a.jsonl")

        def prepare(cache=cache, data=data):
            return opened(cache, data, processes=3)

        interrupted += killed_after(moments.uniform(0.01, 0.15), prepare, with_children=kill > 1)
        assert samples(prepare()) == expected
    assert interrupted


def test_a_sibling_that_died_with_the_lock_of_tqdm_holds_nobody_up(path, cache, monkeypatch):
    from tqdm import tqdm

    monkeypatch.setattr(tqdm, "_lock", multiprocessing.get_context("fork").RLock(), raising=False)
    assert exit_codes([forked(lambda: tqdm.get_lock().acquire())]) == [0]
    assert exit_codes([forked(lambda: opened(cache, path))]) == [0]


def test_a_killed_preparation_keeps_its_finished_units(path, expected, cache, encoded):
    def die_at_row_300():
        encode = RowEncoder.encode
        RowEncoder.encode = lambda *given: os._exit(9) if given[1][0].line > 300 else encode(*given)
        opened(cache, path)

    assert exit_codes([forked(die_at_row_300)]) == [9]
    encoded.clear()
    assert samples(opened(cache, path)) == expected
    assert 300 < encoded[0][1] < 340


@pytest.mark.parametrize(("module", "function", "code"), [(fcntl, "flock", errno.ENOLCK), (os, "link", errno.EPERM)])
def test_a_file_system_without_locks_or_hard_links_works(path, expected, cache, monkeypatch, module, function, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(module, function, unsupported)
    assert exit_codes([forked(lambda: opened(cache, path, processes=2)) for _ in range(3)]) == [0] * 3
    assert samples(opened(cache, path)) == expected


def test_a_full_disk_is_a_clear_error_and_the_next_run_goes_on(tmp_path, cache):
    path = write_rows(tmp_path / "a.jsonl", [*ROWS, chat("long", 9000)])
    keys = {"limits": {"max_length": 10_000}}

    def prepare_with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))  # all units but the last fit
        with pytest.raises(DataError, match=r"cannot be written.*data.cache_dir"):
            opened(cache, path, **keys)

    assert exit_codes([forked(prepare_with_little_room)]) == [0]
    source = opened(cache, path, **keys)
    assert (source.kept_rows, source.reused_units) == (len(ROWS) + 1, source.units - 1)


def test_a_mismatch_in_one_unit_sends_the_whole_source_to_the_reference(path, expected, cache):
    class Faulty:
        lengths = encoder_for("sft", False).lengths

        def expect(self, size_in_bytes):
            assert size_in_bytes > 10_000

        def encode_parts(self, examples):
            if examples[-1].extras["id"] == len(ROWS) - 1:
                raise FastMismatch("They differ on 'q399'.")
            results = encoder_for("sft", False).encode_parts(examples)
            for (result,) in results:
                result.sides = tuple((np.zeros_like(ids), mask) for ids, mask in result.sides)
            return results

    for encoder in (lambda fast: Faulty() if fast else encoder_for("sft", False), None):
        source = opened(cache, path, fast=True, encoder=encoder, processes=2)
        assert samples(source) == expected
        assert source.warnings[0].endswith("the reference encoded every row. They differ on 'q399'.")


@pytest.mark.parametrize("indent", [None, 0], ids=["lines", "array"])
def test_the_first_bad_row_is_named_or_all_are_counted(tmp_path, cache, diary, indent):
    rows = [*ROWS]
    rows[7] = chat(7, 3000)
    for row in range(200, 400, 9):
        rows[row] = {"messages": [{"role": "bot2", "content": "hi"}]}
    path, lines = tmp_path / "chat.json", [json.dumps(row) for row in rows]
    path.write_text("\n".join(lines) if indent is None else "[" + ",\n".join(lines) + "]")
    with pytest.raises(DataError, match=r"chat\.json:201: .*bot2"):
        opened(cache, path, processes=4)
    with pytest.raises(DataError, match=r"chat\.json:8: "):
        opened(cache, path, skip_bad_rows=True, limits={"overlong": "error"})
    report = opened(cache, path, skip_bad_rows=True, limits={"overlong": "truncate"}, processes=4).report()
    assert (report["rows"], report["kept"], report["cut"], report["dropped"]) == (400, 377, 1, {"bad_row": 23})
    assert report["locations"]["cut"] == [f"{path}:8"]
    assert [place.split(": ")[0] for place in report["locations"]["bad_row"]] == [
        f"{path}:{line}" for line in range(201, 240, 9)
    ]


@pytest.mark.parametrize(("good", "bad", "is_advised"), [(40, 2, True), (10, 4, False), (0, 2, False), (0, 1, False)])
def test_skipping_is_advised_only_where_it_would_keep_most_rows(cache, good, bad, is_advised):
    rows = [{"messages": [{"role": f"bot{'x' * number}y", "content": "hi"}]} for number in range(bad)]
    with pytest.raises(DataError, match="boty") as refusal:
        opened(cache, [*rows, *[chat(1)] * good])
    assert ("bad_rows=skip" in str(refusal.value)) == is_advised


def test_memory_follows_the_size_of_a_unit_and_not_that_of_many_rows(tmp_path):
    def peak(rows):
        path = tmp_path / f"{rows}.jsonl.gz"
        path.write_bytes(gzip.compress((json.dumps({"input_ids": [7] * 20_000}) + "\n").encode() * rows))
        tracemalloc.start()
        assert opened(tmp_path / f"cache{rows}", path, limits={"max_length": 20_000}, source={"schema": "tokens"})
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(10) * 1.5 > peak(50)


def test_a_terminal_gets_a_bar_with_a_total_and_a_time_left_unless_the_cache_is_warm(path, cache, diary, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    opened(cache, path)
    shown = terminal.getvalue()
    assert "Tokenizing train: 100%" in shown
    assert "<00:00" in shown
    opened(cache, path)
    assert terminal.getvalue() == shown
