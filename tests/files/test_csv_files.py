import csv
import gzip
import io
import json
import random
import re

import pytest

from aligner_data.errors import BadRow, DataError
from aligner_data.reading.files.read_csv import MERGED_ROWS
from aligner_data.reading.files.tables import LONG_TITLE, OTHER_HEADER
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
    "wider title.csv": "Exported,by,me\n\n" + CLEAN,
    "several lines of keys and values.csv": "Title,Chats\nDate,2024-05-01\n" + CLEAN,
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


def test_a_table_of_one_column_may_have_several_lines_above_its_header(tmp_path):
    assert values(saved(tmp_path / "a.csv", "# Exported\n# Source: us\ntext\na, b\n")) == [{"text": "a, b"}]


def test_a_title_may_hold_a_known_name(tmp_path):
    source = saved(tmp_path / "a.csv", "System,Helpdesk\nid,prompt,completion\n1,a,b\n")
    assert values(source) == [{"id": "1", "prompt": "a", "completion": "b"}]


def test_a_row_of_data_is_never_taken_for_the_header(tmp_path):
    source = saved(tmp_path / "a.csv", "q,a\none,two\nquestion,text me\n")
    assert values(source) == [{"q": "one", "a": "two"}, {"q": "question", "a": "text me"}]


SNIPPETS = [
    *("question,answer,label", "id, question, answer, label", "prompt;completion", "input\toutput", "Text", "sep=;"),
    *("| question | answer |\n|---|---|\n| a | b |", "```", "text me", "\n" * 25),
    *'ab,;|\t\n\n""\' \\#\0\x0b\x85\u2028\ufeffé😀',
]
HEADERS = [["text"], ["prompt", "completion"], ["id", "text"], ["", "input", "output"], ["q", "a"], ["q", "a", "n"]]


def test_any_table_that_the_csv_module_writes_loads_back_whole(tmp_path):
    generator = random.Random(0)
    for _ in range(1000):
        header, separator = generator.choice(HEADERS), generator.choice(",\t;|")
        # A blank row is no row, and one that holds only column names is a header.
        rows = [
            ["".join(generator.choices(SNIPPETS, k=generator.randint(0, 4))) for _ in header]
            for _ in range(generator.randint(1, 6))
        ]
        rows = [row for row in rows if any(map(str.strip, row))]
        text = io.StringIO()
        quoting = generator.choice([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL])
        ending = generator.choice(["\n", "\r\n"])
        csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=ending).writerows([header, *rows])
        name = "a.tsv" if separator == "\t" and generator.random() < 0.8 else "a.csv"
        found = values(saved(tmp_path / name, text.getvalue()))
        assert [list(row.values()) for row in found] == rows, text.getvalue()


def test_a_run_under_rules_version_1_keeps_the_header_that_it_was_trained_with(tmp_path):
    content = "prompt\tcompletion\na\tb\nc\tid, question, answer, label\nd\t1, 2, 3, 4\n"
    assert len(values(saved(tmp_path / "a.tsv", content))) == 3
    (fragments,) = values(saved(tmp_path / "a.tsv", content, rules_version=1))
    assert fragments == {"c\tid": "d\t1", "question": "2", "answer": "3", "label": "4"}


def test_a_wide_table_is_read_whole(tmp_path):
    header = ["text", *map(str, range(20_000))]
    assert values(saved(tmp_path / "a.csv", written([header, ["x"] * len(header)]))) == [dict.fromkeys(header, "x")]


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
    (example,) = examples(saved(tmp_path / "a.csv", written([TABLE[0], [[user("hi")], "yo"]])))
    assert example.sides[0].messages == [user("hi"), assistant("yo")]


def test_a_reply_that_is_other_json_stays_text(tmp_path):
    (example,) = examples(saved(tmp_path / "a.csv", written([TABLE[0], ["a", '[{"role": "admin"}]']])))
    assert example.sides == (Plain("a", '[{"role": "admin"}]'),)


@pytest.mark.parametrize(("rules_version", "texts"), [(2, ["a", "Text", "b"]), (1, ["a", "b"])])
def test_a_table_of_one_column_loses_its_title_and_exact_repeats_of_its_header(tmp_path, rules_version, texts):
    source = saved(tmp_path / "a.csv", 'Exported\ntext\na\nText\ntext\n\ufeff"text"\nb\n', rules_version=rules_version)
    assert noted(source) == [({"text": text}, ()) for text in texts]


def test_a_comma_on_each_line_of_a_quoted_cell_is_text(tmp_path):
    assert values(saved(tmp_path / "a.csv", 'q,a\nhi,"Dear\nSir, hello"\n')) == [{"q": "hi", "a": "Dear\nSir, hello"}]


def noted(source):
    return [(record.value, record.warnings) for record in source.read()]


@pytest.mark.parametrize(("title", "warnings"), [("a,b\n", ()), ("a\nb,\n", ()), ("q,a\nb,c\n", ((3, LONG_TITLE),))])
def test_a_title_that_may_be_a_table_is_warned_of(tmp_path, title, warnings):
    assert noted(saved(tmp_path / "a.csv", title + "input,output\nd,e\n")) == [
        ({"input": "d", "output": "e"}, warnings)
    ]


def test_a_later_header_may_add_and_leave_out_columns_and_is_warned_of(tmp_path):
    source = saved(tmp_path / "a.csv", "id,prompt,completion\n1,a,b\ncompletion,source,prompt\nd,web,c\n")
    assert noted(source) == [
        ({"id": "1", "prompt": "a", "completion": "b"}, ()),
        ({"prompt": "c", "completion": "d", "source": "web"}, ((3, OTHER_HEADER),)),
    ]


def test_a_header_in_another_order_is_warned_of_wherever_it_stands(tmp_path):
    source = saved(tmp_path / "a.csv", "input,output\na,b\nInput,output\noutput,input\nd,c\ninput,output\n")
    assert noted(source) == [
        ({"input": "a", "output": "b"}, ()),
        ({"input": "c", "output": "d"}, ((4, OTHER_HEADER), (6, OTHER_HEADER))),
    ]


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("prompt,completion\nprompt,on time\nanswer,question\n", "only column names"),
        ("```csv\ntext\na\n```\n", "Markdown block"),
    ],
)
def test_a_row_that_is_no_data_is_bad_in_a_new_run(tmp_path, content, fault):
    good, bad = values(saved(tmp_path / "a.csv", content))
    assert isinstance(good, dict)
    assert isinstance(bad, BadRow)
    assert re.search(f"{fault}.*rules_version=1", str(bad))
    assert [type(row) for row in values(saved(tmp_path / "a.csv", content, rules_version=1))] == [dict, dict]


def test_a_tsv_is_read_as_the_csv_module_reads_it_and_rows_that_may_be_merged_are_warned_of(tmp_path):
    rows = 'prompt\tcompletion\na\t"Hi"\nb\t"def f():\n\treturn"\nopen\t"abc\nnext\tis 5"\n'
    assert [(row["completion"], warned) for row, warned in noted(saved(tmp_path / "a.tsv", rows))] == [
        ("Hi", ()),
        ("def f():\n\treturn", ()),
        ("abc\nnext\tis 5", ((5, MERGED_ROWS),)),
    ]
