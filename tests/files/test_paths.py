import pytest

from aligner_data.errors import ConfigError, DataError
from aligner_data.reading.records.source import Source
from tests.records.reading import json_lines, values


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(json_lines([{"text": name}]))
    return root


def names_read(path, **options):
    paths = [str(each) for each in path] if isinstance(path, list) else str(path)
    return [row["text"] for row in values(Source(name="train", path=paths, **options))]


def left_out(folder, **options):
    return [name.removeprefix(f"{folder}/") for name in Source(name="train", path=str(folder), **options).left_out]


def test_a_folder_gives_its_data_files_by_name_and_lists_the_others(tmp_path, caplog):
    folder_of(tmp_path, "b.jsonl", "a/z.json", "README.md", "._b.jsonl", ".cache/x.json", "_SUCCESS", "notes.txt")
    folder_of(tmp_path, "dataset_info.json", "run.log")
    (tmp_path / "empty.jsonl").touch()
    assert names_read(tmp_path) == ["a/z.json", "b.jsonl"]
    assert [record.args[0] for record in caplog.records] == [str(tmp_path / "notes.txt")]
    assert left_out(tmp_path) == ["._b.jsonl", ".cache", "dataset_info.json", "notes.txt", "run.log"]


def test_a_list_keeps_its_order_and_a_glob_is_sorted(tmp_path):
    folder_of(tmp_path, "z.jsonl", "part-2", "part-1", "deep/er/a.json")
    paths = [tmp_path / "z.jsonl", tmp_path / "part-*", tmp_path / "deep/**"]
    assert names_read(paths) == ["z.jsonl", "part-1", "part-2", "deep/er/a.json"]


def test_brackets_in_a_name_that_exists_are_no_glob(tmp_path):
    folder_of(tmp_path, "a[1].jsonl", "a1.jsonl", "run[2]/b.jsonl")
    assert names_read(tmp_path / "a[1].jsonl") == ["a[1].jsonl"]
    assert names_read(tmp_path / "run[2]/*.jsonl") == ["run[2]/b.jsonl"]


def test_a_folder_with_a_test_set_is_not_read_whole(tmp_path):
    train, test = "data/train_sft-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"
    folder_of(tmp_path, train, test)
    with pytest.raises(ConfigError, match="splits test, train_sft"):
        names_read(tmp_path)
    assert names_read(tmp_path, split="train_sft") == [train]
    assert names_read(tmp_path / "data/*.jsonl", split="test") == [test]


@pytest.mark.parametrize(
    ("names", "split"),
    [
        (["chats.jsonl", "test.jsonl"], None),
        (["testing.jsonl", "training.jsonl", "validation.jsonl"], None),
        (["train_test_split/test.jsonl", "train_test_split/train.jsonl"], None),
        (["dev_ops_train.jsonl", "train.jsonl"], "train"),
        (["train.jsonl", "unit_test_writing_train.jsonl"], "train"),
        (["more.jsonl", "test.jsonl", "train.jsonl"], "train"),
        (["train/a.jsonl", "train/test.jsonl"], "train"),
    ],
)
def test_an_ambiguous_folder_lists_its_files_and_a_list_reads_them_all(tmp_path, names, split):
    with pytest.raises(ConfigError, match=f"holds {', '.join(names)}.*`split`"):
        names_read(folder_of(tmp_path, *names), split=split)
    with pytest.raises(ConfigError, match=r"different splits.*`split`.*rules_version=1"):
        names_read(tmp_path / "**/*.jsonl")
    assert (
        names_read([tmp_path / name for name in names]) == names_read(tmp_path / "**/*.jsonl", rules_version=1) == names
    )


def test_a_glob_reads_files_of_no_split_beside_those_for_training(tmp_path):
    assert len(names_read(folder_of(tmp_path, "more.jsonl", "train.jsonl") / "*.jsonl")) == 2


@pytest.mark.parametrize("name", ["b.jsonl.bz2", "b.zip", "b.tar.gz", "b.jsonl.lz4", "b.7z", "b.xls"])
def test_data_that_cannot_be_opened_is_not_passed_over(tmp_path, name):
    with pytest.raises(DataError, match=rf"{name} may hold data.*Unpack.*`path`.*rules_version=1"):
        names_read(folder_of(tmp_path, "a.jsonl", name))
    folder_of(tmp_path / "splits", "train.jsonl", f"test-{name}")
    assert names_read(tmp_path / "splits", split="train") == ["train.jsonl"]


def test_a_saved_run_goes_on_without_the_archive_that_it_never_read(tmp_path):
    assert names_read(folder_of(tmp_path, "a.jsonl", "b.7z"), rules_version=1) == ["a.jsonl"]


@pytest.mark.parametrize(
    ("train", "test"),
    [("train_test_split/train.jsonl", "train_test_split/test.jsonl"), ("training.jsonl", "testing.jsonl")],
)
def test_a_split_reads_its_own_files_and_names_the_others(tmp_path, caplog, train, test):
    assert names_read(folder_of(tmp_path, train, test), split="train") == [train]
    assert left_out(tmp_path, split="train") == [test]
    assert not caplog.text


def test_a_glob_reads_every_data_file_that_it_matches_and_a_folder_names_those_it_leaves_out(tmp_path, caplog):
    folder_of(tmp_path, "_b.jsonl", "_old/c.jsonl", "license.jsonl", "LICENSE", "_SUCCESS")
    assert names_read(tmp_path / "*.jsonl") == ["_b.jsonl", "license.jsonl"]
    assert names_read(tmp_path / "**") == ["_b.jsonl", "_old/c.jsonl", "license.jsonl"]
    assert names_read(tmp_path) == ["license.jsonl"]
    assert left_out(tmp_path) == ["_b.jsonl", "_old"]
    assert not caplog.text


def test_a_split_is_never_ignored(tmp_path):
    folder_of(tmp_path, "a.jsonl")
    assert names_read(tmp_path / "a.jsonl", split="train") == ["a.jsonl"]
    for place in ({"path": str(tmp_path / "a.jsonl")}, {"path": str(tmp_path)}, {"records": [{}]}):
        with pytest.raises(ConfigError, match="no splits"):
            Source(name="train", split="test", **place)


@pytest.mark.parametrize(
    ("name", "message"),
    [("chat.json", "Did you mean chat.jsonl"), ("*.csv", "matches no file"), ("empty", "holds no data file")],
)
def test_a_path_with_no_file_is_refused_at_once(tmp_path, name, message):
    (folder_of(tmp_path, "chat.jsonl") / "empty").mkdir()
    with pytest.raises(DataError, match=message):
        Source(name="train", path=str(tmp_path / name))


def test_a_name_on_the_hub_is_shown_as_a_url(tmp_path):
    with pytest.raises(DataError, match=r"does not exist.* write hf://datasets/trl-lib/Capybara\.$"):
        names_read(tmp_path / "trl-lib/Capybara")
    with pytest.raises(DataError, match=r"Check the path\.$"):
        names_read(tmp_path / "data/chats.jsonl")


def test_a_shard_whose_link_is_broken_is_not_passed_over(tmp_path):
    (folder_of(tmp_path, "a.jsonl") / "b.jsonl").symlink_to("gone")
    for path in (tmp_path, tmp_path / "*.jsonl"):
        with pytest.raises(DataError, match=r"b\.jsonl is a link"):
            names_read(path)


def test_a_file_that_two_paths_give_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="2 times"):
        names_read([folder_of(tmp_path, "a.jsonl"), tmp_path / "a.jsonl"])


def test_a_folder_takes_text_files_and_sheets_only_if_the_format_says_so(tmp_path, caplog):
    folder_of(tmp_path, "a.jsonl", "b.txt", "c.md", "README.txt", "README.md", "d.xlsx", "~$d.xlsx")

    def found(path, **options):
        return [file.base_name for file in Source(name="train", path=str(path), **options).files]

    assert found(tmp_path) == ["a.jsonl"]
    assert "b.txt is left out, as it is read only if you set the source's `format` to lines or document" in caplog.text
    assert found(tmp_path, format="lines") == ["b.txt"]
    assert found(tmp_path, format="document") == ["b.txt", "c.md"]
    assert found(tmp_path / "*.md", format="document") == ["c.md"]
    assert "README" not in caplog.text
    assert found(tmp_path, format="xlsx") == found(tmp_path / "*.xlsx") == ["d.xlsx"]


def test_a_folder_of_text_files_is_refused_with_the_key_that_reads_it(tmp_path):
    with pytest.raises(DataError, match="`format` to lines, document or xlsx"):
        names_read(folder_of(tmp_path, "a.txt"))


def test_a_file_url_is_a_local_path(tmp_path):
    assert names_read(f"file://{folder_of(tmp_path, 'a.jsonl')}/*.jsonl") == ["a.jsonl"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "a", "format": "jsonl"}, "Did you mean json"),
        ({"path": "a", "format": ["csv"]}, "is not known"),
        ({"path": "a", "encoding": "ansi2"}, "such as utf-8, utf-16, cp1252"),
        ({"path": "a", "encoding": "hex"}, "not one that Python knows"),
        ({"path": "a", "encoding": 1252.5}, "not one that Python knows"),
        ({"records": [], "format": "csv"}, "are for files"),
    ],
)
def test_a_wrong_option_for_files_is_refused_with_a_fix(options, message):
    with pytest.raises(ConfigError, match=message):
        Source(name="train", **options)
