"""Remote files and readers' notes, as a user of `DataModule` meets them."""

import json
import logging
import warnings
from itertools import islice

import pytest

from aligner_data.errors import DataError
from tests.files.servers import SECRET
from tests.files.test_pieces import parquet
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


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.tsv", 'prompt\tcompletion\na\t"Hi"\nb\tc\nd\t"Ho"\ne\tf\n', "quotation marks that it does not need"),
        ("a.csv", "text\na\nText\nb\nc\nd\ntext\n", "repeats the name of the table's only column"),
    ],
)
def test_what_a_table_may_have_lost_is_counted_in_the_report(tmp_path, name, content, note):
    (tmp_path / name).write_text(content)
    with pytest.warns(UserWarning, match=note):
        notes = module(train=str(tmp_path / name)).report()["train"]["notes"]
    assert [count for text, count in notes.items() if note in text] == [2]
