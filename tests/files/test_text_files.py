import gzip
import struct

import pyarrow
import pytest

from aligner_data.errors import BadRow, DataError
from aligner_data.reading.files import read_text
from tests.modules import module, plain, write_rows
from tests.records.reading import examples, json_lines, saved, user, values

ROWS = [{"prompt": "Où est le café ?", "completion": "Là — 5 €"}, {"prompt": "b", "completion": "c"}]
TEXTS = {"a.csv": "prompt,completion\r\nOù est le café ?,Là — 5 €\r\nb,c\r\n", "a.jsonl": json_lines(ROWS)}


def first_complaint(source):
    try:
        return str(next(each for each in examples(source) if isinstance(each, BadRow)))
    except DataError as error:
        return str(error)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "mark"), [("utf-16", ""), ("utf-16-le", "\ufeff"), ("utf-16-be", ""), ("utf-32", ""), ("cp1252", "")]
)
def test_another_encoding_is_refused_with_the_key_that_then_reads_it(tmp_path, name, encoding, mark):
    content = (mark + TEXTS[name]).encode(encoding)
    assert "set the source's `encoding`" in first_complaint(saved(tmp_path / name, content))
    assert values(saved(tmp_path / name, content, encoding=encoding)) == ROWS
    assert values(saved(tmp_path / f"{name}.gz", gzip.compress(content), encoding=encoding)) == ROWS


@pytest.mark.parametrize(
    ("written", "named"), [("utf-16", "cp1252"), ("utf-8-sig", "cp1252"), ("utf-8", "ascii"), ("utf-8", "utf-16")]
)
def test_an_encoding_that_the_bytes_contradict_is_an_error(tmp_path, written, named):
    with pytest.raises(DataError, match=rf"a\.csv.* not {named}.*`encoding`"):
        values(saved(tmp_path / "a.csv", TEXTS["a.csv"].encode(written), encoding=named))


def test_zstd_may_start_with_a_skippable_frame_as_pzstd_writes_it(tmp_path):
    frames = [pyarrow.compress(json_lines([row]).encode(), "zstd", asbytes=True) for row in ROWS]
    content = b"".join(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame for frame in frames)
    assert values(saved(tmp_path / "a.jsonl.zst", content)) == ROWS


@pytest.mark.parametrize("text", ["One line.\nAnother.\n", "[1] A note.\n[2] More.\n", "42\n", '"Hi," he said.\n'])
def test_plain_text_is_refused_with_the_key_that_reads_it(tmp_path, text):
    with pytest.raises(DataError, match=r"a\.txt:1.*set the source's `format`"):
        module(train=saved(tmp_path / "a.txt", text).files[0].name)


def test_each_line_that_is_not_blank_is_a_row_as_it_was_written(tmp_path):
    source = saved(tmp_path / "a.txt", '\ufeff one \r\n\r\n \n\ufeff{"two"\u2028,\x0c2\rthree', format="lines")
    found = [(record.line, record.value["text"]) for record in source.read()]
    assert found == [(1, " one "), (4, '{"two"\u2028,\x0c2'), (5, "three")]
    assert source.where(0, 4) == f"{tmp_path}/a.txt:4"


def test_a_document_is_one_row(tmp_path):
    assert values(saved(tmp_path / "a.py", "\ufeffa\r\n\r\n  b\r\n", format="document")) == [{"text": "a\n\n  b\n"}]
    assert values(saved(tmp_path / "a.py", " \n", format="document")) == []


def test_text_past_the_size_limit_is_one_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr(read_text, "MAX_RECORD_BYTES", 10)
    text = "x" * 10 + "\n" + "y" * 35 + "\nz\n"
    fits, large, last = saved(tmp_path / "a.txt", text, format="lines").read()
    assert (fits.value, last.value, last.line) == ({"text": "x" * 10}, {"text": "z"}, 3)
    assert "larger than the limit" in str(large.value)
    assert "larger than the limit" in str(values(saved(tmp_path / "a.txt", text, format="document")))


def test_format_overrules_the_name(tmp_path):
    assert values(saved(tmp_path / "export.json", TEXTS["a.csv"], format="csv")) == ROWS
    assert values(saved(tmp_path / "export.bin", TEXTS["a.jsonl"], format="json")) == ROWS


def test_two_lines_give_the_batches_of_the_pair_that_they_are(tmp_path):
    sides = ["User: Sky?\nAssistant: Blue.", "User: Sky?\nAssistant: Green."]
    source = {"path": write_rows(tmp_path / "a.jsonl", [{"text": side} for side in sides]), "format": "line_pairs"}
    batches = []
    for each in (source, {"records": [{"chosen": sides[0], "rejected": sides[1]}]}):
        data = module(train=each, task="dpo", global_batch_size=1)
        batches.append(plain(next(iter(data.train_dataloader(data.initial_state()))).micro_batches))
    assert batches[0] == batches[1]


def test_a_broken_line_spoils_only_its_own_pair(tmp_path):
    lines = '{"text": "a"}\n{"text": oops}\n{"id": 1}\n{"text": "b"}\n'
    chats = [{"messages": [user("c")], "id": 5}, {"messages": [user("d")], "id": 6}]
    broken, lacking, good = saved(tmp_path / "a.jsonl", lines + json_lines(chats), format="line_pairs").read()
    assert "in the rejected side, on line 2, the JSON is not valid" in str(broken.value)
    assert "the chosen side, on line 3, must have" in str(lacking.value)
    assert (good.line, good.value) == (5, {"chosen": [user("c")], "rejected": [user("d")], "id": 5})


def test_an_odd_number_of_lines_is_an_error_as_the_pairs_may_be_shifted(tmp_path):
    with pytest.raises(DataError, match=r"a\.jsonl:3: the last record has no partner"):
        values(saved(tmp_path / "a.jsonl", '{"text": "a"}\n' * 3, format="line_pairs"))
