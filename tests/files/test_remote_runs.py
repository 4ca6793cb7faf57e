"""Remote files and readers' warnings, as a user of `DataModule` meets them."""

import json
import logging
import os
import random
import warnings
from itertools import islice

import pytest

from aligner_data.errors import DataError
from aligner_data.reading.records.source import Source
from tests.files.servers import SECRET, web_server
from tests.files.test_pieces import by_pieces, parquet
from tests.files.test_urls import signed
from tests.modules import module, plain, rows_for, saved, train, walk, write_rows

pytestmark = pytest.mark.slow


def steps(data, state, count=8):
    return [plain(batch) for batch, _ in islice(walk(data, state), count)]


def all_written(folder):
    return b"".join(bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in folder.rglob("*"))


@pytest.fixture
def shards(folder):
    write_rows(folder / "a.jsonl", rows_for("sft", 12, "a"))
    parquet(folder / "b.parquet", rows_for("sft", 12, "b"))
    return folder


def test_a_run_that_began_on_a_disk_resumes_from_a_bucket_with_no_change(tmp_path, shards, s3, caplog):
    local = module(train=str(shards), validation=4, cache_dir=str(tmp_path / "first"))
    state = train(local, 3)[1]
    source, cache = {"path": s3.upload(shards), "storage_options": s3.options}, tmp_path / "second"
    caplog.clear()  # of the upload, which does not go through our code
    with warnings.catch_warnings(), caplog.at_level(logging.DEBUG):
        warnings.simplefilter("error", UserWarning)
        remote = module(train=source, validation=4, cache_dir=str(cache))
        restored = remote.restore(saved(state))
    assert restored.to_dict() == state.to_dict() == train(remote, 3)[1].to_dict()
    assert steps(remote, restored) == steps(local, state)
    assert SECRET not in json.dumps([saved(restored), remote.report()]) + repr(remote) + caplog.text
    assert SECRET.encode() not in all_written(cache)


def test_a_warm_start_downloads_nothing_and_an_edit_downloads_only_its_file(tmp_path, shards, s3):
    def start():
        s3.downloads.clear()
        data = module(train={"path": url, "storage_options": s3.options}, cache_dir=str(tmp_path / "cache"))
        return steps(data, data.initial_state()), {name.rpartition("/")[2] for name in s3.downloads}

    url = s3.upload(shards)
    cold, downloaded = start()
    assert downloaded == {"a.jsonl", "b.parquet"}
    assert start() == (cold, set())
    write_rows(shards / "a.jsonl", rows_for("sft", 12, "c"))
    s3.upload(shards)
    local = module(train=str(shards))
    assert start() == (steps(local, local.initial_state()), {"a.jsonl"})


def test_a_dropped_connection_stores_nothing_wrong_and_a_signed_url_leaves_no_trace(tmp_path, shards, web):
    local, cache = module(train=str(shards / "a.jsonl")), tmp_path / "cache"
    for whole_downloads in (0, 2):
        web.downloads, web.whole_downloads = [], whole_downloads
        with pytest.raises(DataError, match="the connection broke off"):
            module(train=signed(web, "a.jsonl"), cache_dir=str(cache))
    web.whole_downloads = float("inf")
    for _ in ("cold", "warm"):
        web.downloads.clear()
        remote = module(train=signed(web, "a.jsonl"), cache_dir=str(cache))
        assert steps(remote, remote.initial_state()) == steps(local, local.initial_state())
    assert web.downloads == []
    assert SECRET.encode() not in all_written(cache)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_several_processes_prepare_the_pieces_of_one_object(tmp_path, folder, s3):
    write_rows(folder / "a.jsonl", [{"text": str(number), "padding": "x" * 40_000} for number in range(80)])
    source = {"path": s3.upload(folder), "storage_options": s3.options}
    remote = module(train=source, prepare_processes=2, cache_dir=str(tmp_path / "first"))
    local = module(train=str(folder), prepare_processes=1, cache_dir=str(tmp_path / "second"))
    assert steps(remote, remote.initial_state(), 20) == steps(local, local.initial_state(), 20)


@pytest.fixture
def hub(folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with web_server(folder, as_hub=True) as server:
        server.source = {
            "path": "hf://datasets/owner/name",
            "storage_options": {"endpoint": server.url, "token": False},
        }
        yield server


def test_the_hub_is_listed_a_few_times_whatever_the_number_of_files(tmp_path, folder, hub):
    for shard in range(40):
        write_rows(folder / f"{shard}.jsonl", rows_for("sft", 2, str(shard)))
    assert module(train=hub.source, cache_dir=str(tmp_path), prepare_processes=1).report()["train"]["kept"] == 80
    assert hub.listings <= 3
    write_rows(folder / "0.jsonl", rows_for("sft", 3))
    assert module(train=hub.source, cache_dir=str(tmp_path)).report()["train"]["kept"] == 81


def test_a_parquet_file_in_small_row_groups_is_downloaded_about_twice(folder, hub):
    generator = random.Random(0)
    parquet(folder / "a.parquet", [{"text": generator.randbytes(500).hex()} for _ in range(3000)], row_group_size=10)
    assert sum(1 for _ in by_pieces(Source(name="train", **hub.source), 200_000)) == 3000
    assert hub.sent_bytes < 2.1 * (folder / "a.parquet").stat().st_size


@pytest.mark.parametrize("moment", ["cut", "read_piece"])
def test_a_file_that_changes_on_the_hub_meanwhile_leaves_nothing_wrong(tmp_path, folder, hub, monkeypatch, moment):
    def write(letter, time):
        parquet(folder / "a.parquet", [{"text": letter * 9}] * 4, compression="none")
        os.utime(folder / "a.parquet", (time, time))

    write("a", 1)
    with monkeypatch.context() as patch, pytest.raises(DataError, match="changed while it was read"):
        real = getattr(Source, moment)
        patch.setattr(Source, moment, lambda *arguments: write("b", 2) or real(*arguments))
        module(train=hub.source, cache_dir=str(tmp_path))
    write("a", 1)
    remote, local = module(train=hub.source, cache_dir=str(tmp_path)), module(train=str(folder))
    assert steps(remote, remote.initial_state(), 1) == steps(local, local.initial_state(), 1)


def test_a_second_header_is_named_by_its_line_at_every_start_and_the_report_lists_what_was_left_out(folder):
    (folder / "a.csv").write_text("input,output\na,b\nc,d\noutput,input\nf,e\nh,g\n")
    (folder / "run.log").touch()
    for _ in ("cold", "warm"):
        with pytest.warns(UserWarning, match=r"a\.csv:4: this line was taken for the header"):
            report = module(train=str(folder)).report()["train"]
    assert report["files_left_out"] == {str(folder / "run.log"): "its extension is not that of a data file"}
