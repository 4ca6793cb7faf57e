import gzip
import itertools
import logging
import multiprocessing
import pickle
import sys
import traceback
import zipfile

import datasets
import fsspec
import pyarrow.feather
import pytest

from aligner_data.errors import AlignerDataError, ConfigError, DataError
from aligner_data.reading.files import remote_store
from aligner_data.reading.files.urls import is_url, public_url
from aligner_data.reading.records.source import Source
from tests.files.servers import SECRET
from tests.files.test_paths import folder_of
from tests.files.test_pieces import ROWS, by_pieces, parquet
from tests.files.test_xlsx_files import workbook
from tests.records.reading import json_lines, values

pytestmark = pytest.mark.slow


@pytest.fixture(params=["web", "s3"])
def published(request, folder):
    """A function that publishes `folder`, and gives its URL and the options that open it."""
    server = request.getfixturevalue(request.param)
    return lambda: (server.url, None) if request.param == "web" else (server.upload(folder), server.options)


def source_at(path, storage_options=None, **options):
    return Source(name="train", path=str(path), storage_options=storage_options, **options)


def every_format(folder):
    (folder / "a.jsonl").write_text(json_lines(ROWS))
    (folder / "b é.jsonl.gz").write_bytes(gzip.compress(json_lines(ROWS).encode()))
    (folder / "c.csv").write_text("text\n" + "\n".join(row["text"] for row in ROWS))
    parquet(folder / "d.parquet", ROWS)
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS), folder / "e.feather")
    workbook(folder / "f.xlsx", data=[["text"], *([row["text"]] for row in ROWS)])
    (folder / "g.jsonl").touch()


def test_every_format_gives_the_pieces_and_records_of_the_local_file(folder, published):
    every_format(folder)
    url, options = published()
    local, remote = source_at(folder / "*"), pickle.loads(pickle.dumps(source_at(f"{url}/*", options)))
    assert len(local.files) == len(remote.files) == 7
    for file in range(7):
        cut = remote.cut(file, 5000)
        assert cut == local.cut(file, 5000)
        assert [record for piece in cut.pieces for record in remote.read_piece(file, piece)] == [*local.read_file(file)]
    assert remote.where(0, 3) == f"{url}/a.jsonl:3"


@pytest.mark.parametrize("tells_size", [True, False])
def test_a_server_without_ranges_gives_each_file_as_one_piece(folder, web, tells_size):
    every_format(folder)
    web.ranges, web.tells_size = False, tells_size
    for name in ("a.jsonl", "d.parquet", "f.xlsx"):
        source = source_at(f"{web.url}/{name}")
        cut = source.cut(0, 1000)
        assert (cut.digest, len(cut.pieces)) == (source_at(folder / name).cut(0, 1000).digest, 1)
        assert [record.value for record in source.read_piece(0, cut.pieces[0])] == ROWS


def test_globs_folders_and_splits_find_what_they_find_on_a_disk(folder, published):
    names = ["a/1.jsonl", "a/b/2.jsonl", "a-3.jsonl", "a/.4.jsonl", "a/_old/5.jsonl", "a/README.md", "a/6.txt"]
    folder_of(folder, *names, "c[1].jsonl", "c1.jsonl", "hub/train-0.jsonl", "hub/test-0.jsonl")
    datasets.DatasetDict(dev=datasets.Dataset.from_list(ROWS[:2])).save_to_disk(folder / "saved")
    url, options = published()

    def found(root, pattern, split):
        try:
            return values(source_at(f"{root}/{pattern}", options, split=split))
        except AlignerDataError as error:
            return str(error).replace(str(root), "")

    patterns = [
        "a",
        "a/",
        "a*",
        "a/**",
        "**/[12].jsonl",
        "*/*.jsonl",
        "a/.*",
        "c[1].jsonl",
        "hub",
        "*.csv",
        "x/*",
        "saved",
    ]
    splits = [("hub", "train"), ("hub/*", "test"), ("hub/test-0.jsonl", "train"), ("saved", "dev")]
    for case in [*((pattern, None) for pattern in [*patterns, "c1.json"]), *splits]:
        assert found(url, *case) == found(folder, *case), case
    assert found(url, "a", None) == [{"text": "a/1.jsonl"}, {"text": "a/b/2.jsonl"}]
    assert found(url, "c1.json", None) == "/c1.json does not exist. Did you mean c1.jsonl?"


def test_the_listing_shows_an_edit_that_keeps_the_size(folder, published):
    sources = []
    for text in "ab":
        (folder / "a.jsonl").write_text(json_lines([{"text": text}]))
        url, options = published()
        sources.append(source_at(url, options))
    before, after = sources
    assert before.cut_key(0) != after.cut_key(0) == source_at(f"{url}/a.jsonl", options).cut_key(0)
    with pytest.raises(DataError, match="changed while it was read"):
        before.cut(0, 100)


def test_a_file_without_a_stamp_is_never_remembered(folder, web):
    folder_of(folder, "a.jsonl")
    web.tells_stamp = False
    assert source_at(f"{web.url}/a.jsonl").cut_key(0) is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_on_a_connection_of_its_own(folder, published):
    (folder / "a.jsonl").write_text(json_lines(ROWS))
    source = source_at(*published())

    def read():
        assert [record.value for record in by_pieces(source, 5000)] == ROWS

    read()
    child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    read()


def test_a_driver_that_stamps_files_only_by_time_shows_an_edit(folder):
    memory, url, keys = fsspec.filesystem("memory"), f"memory://{folder.name}", set()
    for text in "ab":
        memory.pipe_file(f"{url}/a.jsonl", json_lines([{"text": text}]).encode())
        source = source_at(url)
        assert [record.value for record in by_pieces(source, 100)] == [{"text": text}]
        keys.add(source.cut_key(0))
    memory.rm(url, recursive=True)
    assert len(keys) == 2


def test_a_file_inside_a_zip_archive_is_read_through_a_chained_url(folder, web):
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr("b.jsonl", json_lines(ROWS))
    for inner in ("b.jsonl", "*.jsonl"):
        source = source_at(f"zip://{inner}::{web.url}/a.zip?sig={SECRET}")
        assert [record.value for record in by_pieces(source, 5000)] == ROWS
        assert source.files[0].name == f"zip://b.jsonl::{web.url}/a.zip"


def refusal(caplog, path, options=None):
    """The message for a source that cannot be read, once neither its traceback nor any log shows the secret."""
    with caplog.at_level(logging.DEBUG), pytest.raises(AlignerDataError) as raised:
        list(by_pieces(source_at(path, options), 5000))
    assert SECRET not in "".join(traceback.format_exception(raised.value)) + caplog.text
    return str(raised.value)


def signed(web, name):
    return f"{web.url.replace('://', f'://ann:{SECRET}@')}/{name}?signature={SECRET}"


def test_a_login_and_a_query_reach_the_server_and_no_name(folder, web):
    folder_of(folder, "a.jsonl")
    source = source_at(signed(web, "a.jsonl"))
    assert values(source) == [{"text": "a.jsonl"}]
    assert web.downloads == [f"/a.jsonl?signature={SECRET}"]
    assert web.authorization.startswith("Basic ")
    assert source.where(0, 1) == f"{web.url}/a.jsonl:1"


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "access was denied (HTTP 401)"), (403, "denied (HTTP 403)"), (404, "does not exist"), (500, "(HTTP 500)")],
)
@pytest.mark.parametrize("name", ["a.jsonl", "*.jsonl"])
def test_a_web_servers_refusal_is_named(web, caplog, monkeypatch, name, status, message):
    monkeypatch.setattr(remote_store, "_RETRY_SECONDS", (0,))
    web.status = status
    expected = "matches no file" if (name, status) == ("*.jsonl", 404) else message
    assert expected in refusal(caplog, signed(web, name))


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_web_server_is_asked_again_at_each_kind_of_request(folder, web, status):
    (folder / "a.jsonl").write_text(json_lines(ROWS))
    web.statuses = itertools.cycle([status, status, None])
    assert [record.value for record in by_pieces(source_at(f"{web.url}/*.jsonl"), 5000)] == ROWS


def test_a_driver_that_says_forbidden_only_in_words_is_understood(monkeypatch, caplog):
    def forbid(*_, **__):
        raise OSError(f"Forbidden: b/bucket/o?key={SECRET}")

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "info", forbid)
    assert "access was denied" in refusal(caplog, "memory://bucket/a.jsonl")


def test_a_buckets_refusal_is_named(s3, caplog):
    assert "s3://bucket/gone.jsonl does not exist" in refusal(caplog, "s3://bucket/gone.jsonl", s3.options)
    assert "s3://no-bucket/a does not exist" in refusal(caplog, "s3://no-bucket/a", s3.options)
    assert "has no option 'pasword'" in refusal(caplog, "s3://bucket/a", {**s3.options, "pasword": SECRET})
    s3.refuses = True
    for name in ("a.jsonl", "*.jsonl"):
        assert "access was denied (HTTP 403)" in refusal(caplog, f"s3://bucket/{name}", s3.options)


@pytest.mark.parametrize("name", ["a.jsonl", "b é.jsonl.gz", "d.parquet"])
@pytest.mark.parametrize("whole_downloads", [0, 2, 3])
def test_a_connection_that_drops_is_an_error_and_no_short_file(folder, web, caplog, name, whole_downloads):
    every_format(folder)
    web.whole_downloads = whole_downloads if "gz" not in name else min(whole_downloads, 2)
    assert f"{name} cannot be read: the connection broke off" in refusal(caplog, signed(web, name))


def test_a_connection_to_a_bucket_that_drops_is_an_error_once_the_driver_gives_up(folder, s3, caplog):
    (folder / "a.jsonl").write_text(json_lines(ROWS))
    url, s3.drops = s3.upload(folder), True
    assert "a.jsonl cannot be read: the connection broke off" in refusal(caplog, url, s3.options)


def test_a_login_page_in_place_of_the_file_is_named(folder, web, caplog):
    (folder / "a.csv").write_text("<!DOCTYPE html>\n<title>Sign in</title>\n")
    assert "is a web page" in refusal(caplog, signed(web, "a.csv"))


def test_megatron_data_must_be_local(folder, web, caplog):
    folder_of(folder, "a.bin")
    assert "Copy the pair to a disk" in refusal(caplog, signed(web, "a.bin"))


def test_a_missing_driver_is_named_with_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(sys.modules[fsspec.get_filesystem_class.__module__]._registry, "gs", raising=False)
    with pytest.raises(ConfigError, match=r"gs://bucket/a needs an fsspec driver .*pip install gcsfs"):
        source_at("gs://bucket/a")
    with pytest.raises(ConfigError, match=r"^s4://bucket/a needs .*Check the spelling"):
        source_at(f"s4://ann:{SECRET}@bucket/a")


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("https://ann:pw@host:8080/a.jsonl?sig=1#part", "https://host:8080/a.jsonl"),
        ("https://token@host/a", "https://host/a"),
        ("https://ann@corp:p@w@host/a", "https://host/a"),
        ("s3://id:se/cr+et@bucket/a", "s3://bucket/a"),
        ("s3://bucket/part-?.jsonl?X-Amz-Signature=1", "s3://bucket/part-?.jsonl"),
        ("http://host:80/a@b.jsonl", "http://host:80/a@b.jsonl"),
        ("hf://datasets/org/name@main/a.parquet", "hf://datasets/org/name@main/a.parquet"),
        ("simplecache::zip://a::https://ann:pw@host/b.zip?sig=1", "simplecache::zip://a::https://host/b.zip"),
    ],
)
def test_a_url_is_shown_without_its_secrets(path, shown):
    assert is_url(path)
    assert public_url(path) == shown


@pytest.mark.parametrize("path", ["a.jsonl", "/data/ann:pw@b?.jsonl", "C://data/a.jsonl", "./s3://a"])
def test_a_local_path_is_no_url(path):
    assert not is_url(path)
    assert public_url(path) == path
