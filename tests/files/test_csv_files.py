import csv
import gzip
import io
import json

import pytest

from aligner_data.errors import DataError
from aligner_data.reading.files.read_csv import NEEDLESS_QUOTES
from aligner_data.reading.files.tables import CODE_FENCE, HEADER_OR_ROW, OTHER_HEADER, ROW_OR_HEADER
from aligner_data.reading.records.example import Chat, Plain
from tests.records.reading import assistant, examples, saved, user, values

TABLE = [["prompt", "completion"], ['Say "a, b; c"', " two\nlines"], ["007", "1.50"], ["NA", "null"]]


def written(table, **options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows(table)
    return text.getvalue()


CLEAN = written(TABLE)
WAYS_TO_SAVE = {
    "clean.csv": CLEAN,
    "tabs.tsv": written(TABLE, delimiter="\t"),
    "tabs.csv": written(TABLE, delimiter="\t"),
    "semicolons.CSV": written(TABLE, delimiter=";", quoting=csv.QUOTE_ALL),
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows.csv": "\n,\n" + CLEAN + ",\n\n",
    "title.csv": "Prompt\nExported today,\n\n" + CLEAN,
    "wide title.csv": "Exported,2024-05-01\n" + CLEAN,
    "joined in other case.csv": written([*TABLE[:2], ["\ufeffPrompt", "COMPLETION"], *TABLE[2:]]),
    "separator line.csv": "sep=;\n" + written(TABLE, delimiter=";"),
    "other case.csv": CLEAN.replace("prompt,completion", " Prompt,COMPLETION "),
    "empty last column.csv": written([[*row, ""] for row in TABLE]),
    "two files joined.csv": written([*TABLE[:2], TABLE[0], *TABLE[2:]]),
    "joined in another order.csv": written([*TABLE[:2], *(row[::-1] for row in [TABLE[0], *TABLE[2:]])]),
    "joined and back again.tsv": written(
        [*TABLE[:2], TABLE[0][::-1], TABLE[2][::-1], TABLE[0], TABLE[3]], delimiter="\t"
    ),
    "joined with a mark before a quote.csv": written(TABLE[:2])
    + "\ufeff"
    + written([["Completion", "Prompt"], *(row[::-1] for row in TABLE[2:])], quoting=csv.QUOTE_ALL),
    "compressed.csv.gz": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", WAYS_TO_SAVE)
def test_a_table_gives_the_same_strings_however_it_was_saved(tmp_path, name):
    found = examples(saved(tmp_path / name, WAYS_TO_SAVE[name]))
    assert [(example.sides, example.extras) for example in found] == [((Plain(*row),), {}) for row in TABLE[1:]]


def test_a_row_knows_the_line_that_it_starts_on(tmp_path):
    assert [record.line for record in saved(tmp_path / "a.csv", "A title\n" + CLEAN).read()] == [3, 5, 6]


def test_a_row_of_data_is_never_taken_for_the_header(tmp_path):
    source = saved(tmp_path / "a.csv", "q,a\none,two\nquestion,answer\n")
    assert values(source) == [{"q": "one", "a": "two"}, {"q": "question", "a": "answer"}]


def test_the_users_column_names_find_the_header_below_a_title(tmp_path):
    source = saved(tmp_path / "a.csv", "Title\nQ;A\na,b;c\n", columns={"prompt": "Q", "completion": "A"})
    assert examples(source)[0].sides == (Plain("a,b", "c"),)


def test_a_row_with_too_many_or_too_few_cells_or_no_prompt_is_bad(tmp_path):
    long, short, empty, good = examples(saved(tmp_path / "a.csv", "prompt,completion\na,b,c\na\n,b\na,b\n"))
    assert "3 cells and the header has 2" in str(long)
    assert "1 cell and" in str(short)
    assert "prompt is empty" in str(empty)
    assert good.sides == (Plain("a", "b"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('prompt,completion\na,b\n"open,b\nc,d\n', ":3: a cell that starts with a quote"),
        ('prompt\tcompletion\nopen\t"abc\nnext\tis 5"\n', ":2: .*2 lines that each look like a whole row"),
        ("text,text\na,b\n", ":1: .*twice"),
        ("text,durée\na,b\n".encode("cp1252"), ":1: the text is not UTF-8"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=rf"a\.csv{message}"):
        values(saved(tmp_path / "a.csv", content))


def test_a_cell_may_be_longer_than_the_csv_modules_default(tmp_path):
    assert values(saved(tmp_path / "a.csv", "text\n" + "x" * 200_000)) == [{"text": "x" * 200_000}]


def test_a_cell_holds_messages_as_json(tmp_path):
    chat = [user("hi"), assistant("yo")]
    whole = saved(tmp_path / "a.csv", written([["messages", "tools", "system"], [json.dumps(chat), "", ""]]))
    assert examples(whole)[0].sides == (Chat(chat),)
    halves = saved(tmp_path / "b.csv", written([TABLE[0], [json.dumps(chat[:1]), json.dumps(chat[1])]]))
    assert examples(halves)[0].sides[0].messages == chat


def test_messages_as_python_prints_them_are_not_taken_for_text(tmp_path):
    (bad,) = examples(saved(tmp_path / "a.csv", written([TABLE[0], [[user("hi")], "yo"]])))
    assert "json.dumps" in str(bad)


def test_a_reply_that_is_other_json_stays_text(tmp_path):
    (example,) = examples(saved(tmp_path / "a.csv", written([TABLE[0], ["a", '[{"role": "admin"}]']])))
    assert example.sides == (Plain("a", '[{"role": "admin"}]'),)


def test_a_table_of_one_column_loses_its_title_and_its_repeated_header(tmp_path):
    assert values(saved(tmp_path / "a.csv", "Exported\ntext\na\nText\nb\n")) == [{"text": "a"}, {"text": "b"}]


def test_a_comma_on_each_line_of_a_quoted_cell_is_text(tmp_path):
    assert values(saved(tmp_path / "a.csv", 'q,a\nhi,"Dear\nSir, hello"\n')) == [{"q": "hi", "a": "Dear\nSir, hello"}]


def noted(source):
    return [(record.value, record.notes) for record in source.read()]


def test_a_later_header_may_add_and_leave_out_columns_and_is_counted(tmp_path):
    source = saved(tmp_path / "a.csv", "id,prompt,completion\n1,a,b\ncompletion,source,prompt\nd,web,c\n")
    assert noted(source) == [
        ({"id": "1", "prompt": "a", "completion": "b"}, ()),
        ({"prompt": "c", "completion": "d", "source": "web"}, (OTHER_HEADER,)),
    ]


def test_a_row_of_other_column_names_stays_a_row_and_is_counted(tmp_path):
    source = saved(tmp_path / "a.csv", "prompt,completion\nanswer,question\nprompt,on time\n")
    assert [notes for _, notes in noted(source)] == [(ROW_OR_HEADER,), ()]


def test_a_line_that_repeats_the_only_columns_name_is_counted_wherever_it_stands(tmp_path):
    source = saved(tmp_path / "a.csv", "text\na\nText\nb\nc\ntext\nTEXT\n")
    assert [notes.count(HEADER_OR_ROW) for _, notes in noted(source)] == [0, 1, 2]


def test_the_fence_below_a_column_that_was_copied_from_markdown_is_counted(tmp_path):
    assert [notes for _, notes in noted(saved(tmp_path / "a.csv", "```csv\ntext\na\n```\n"))] == [(), (CODE_FENCE,)]


def test_tsv_cells_in_needless_quotes_are_counted_and_the_advice_keeps_the_marks(tmp_path):
    rows = 'prompt\tcompletion\na\t"Hi"\n"b"\t"c"\nd\t"""Hi"""\ne\t"two\nlines"\nf\tsay "Hi"\n'
    assert [
        (row["completion"], notes.count(NEEDLESS_QUOTES)) for row, notes in noted(saved(tmp_path / "a.tsv", rows))
    ] == [
        ("Hi", 1),
        ("c", 2),
        ('"Hi"', 0),
        ("two\nlines", 0),
        ('say "Hi"', 0),
    ]
    all_quoted = saved(tmp_path / "b.tsv", written(TABLE, delimiter="\t", quoting=csv.QUOTE_ALL))
    assert not any(notes for _, notes in noted(all_quoted))
