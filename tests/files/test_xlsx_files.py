import datetime
import re
import zipfile

import openpyxl
import pytest
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from aligner_data.errors import DataError
from aligner_data.reading.records.source import Source
from tests.files.test_csv_files import CLEAN, TABLE
from tests.records.reading import examples, saved, values


def workbook(path, edit=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if edit:
        edit(book)
    book.save(path)
    return Source(name="train", path=str(path))


def with_sheet_xml(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, re.sub(pattern, replacement, part) if "worksheets/" in name else part)
    return Source(name="train", path=str(path))


@pytest.mark.parametrize(
    "rows",
    [
        TABLE,
        [["Exported today"], [], *TABLE[:2], [], [None, ""], *TABLE[2:]],
        [[]] * 30 + TABLE,
        [*TABLE[:2], *(row[::-1] for row in [TABLE[0], *TABLE[2:]])],
        [[cell.replace("\n", "_x000D_\n") for cell in row] for row in TABLE],
    ],
    ids=["clean", "title and empty rows", "far down", "two tables", "windows line ends"],
)
def test_a_sheet_gives_the_examples_of_its_csv(tmp_path, rows):
    assert examples(workbook(tmp_path / "a.xlsx", data=rows)) == examples(saved(tmp_path / "a.csv", CLEAN))


def test_a_row_is_placed_by_its_number_in_the_sheet_and_may_end_with_empty_cells(tmp_path):
    source = workbook(tmp_path / "a.xlsx", data=[["Title"], ["prompt", "completion", "id"], [], ["a\nb", "c"], ["d"]])
    assert [(source.where(0, record.line), record.value) for record in source.read()] == [
        (f"{tmp_path}/a.xlsx:4", {"prompt": "a\nb", "completion": "c", "id": ""}),
        (f"{tmp_path}/a.xlsx:5", {"prompt": "d", "completion": "", "id": ""}),
    ]


def test_a_typed_cell_is_read_as_the_sheet_shows_it_or_in_a_plain_form(tmp_path):
    cells = [
        (4, "General", "4"),
        (4.0, "General", "4"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        (7, "000", "007"),
        (-1.5, "0.00", "-1.50"),
        (2.5, "0", "3"),
        (0.5, "0%", "50%"),
        (1234.567, "#,##0.00", "1,234.57"),
        (datetime.date(2024, 5, 1), "yyyy\\-mm\\-dd", "2024-05-01"),
        (datetime.date(2024, 5, 1), "d-mmm", "2024-05-01"),
        (datetime.time(9, 30), "h:mm", "09:30:00"),
        (5, '"$"#,##0', "5"),
    ]

    def formatted(book):
        for row, (_, number_format, _) in enumerate(cells, 2):
            book.active.cell(row, 1).number_format = number_format

    source = workbook(tmp_path / "a.xlsx", formatted, data=[["text"], *([cell[0]] for cell in cells)])
    assert values(source) == [{"text": text} for _, _, text in cells]


def with_shared_strings(path):
    """Store the strings in one table, as Excel does and openpyxl does not."""
    strings = []

    def shared(cell):
        strings.append(b"<si>%b</si>" % cell[1])
        return b't="s"><v>%d</v>' % (len(strings) - 1)

    with_sheet_xml(path, rb'(?s)t="inlineStr"><is>(.*?)</is>', shared)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts["strings.xml"] = b'<sst xmlns="%b">%b</sst>' % (SHEET_MAIN_NS.encode(), b"".join(strings))
    entry = f'<Override PartName="/strings.xml" ContentType="{SHARED_STRINGS}"/>'.encode()
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace(b"<Override", entry + b"<Override", 1)
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    assert strings


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_escape_is_the_character_that_it_stands_for(tmp_path, is_shared):
    path = tmp_path / "a.xlsx"
    stored = ["a_x000B_b", "_x005F_x000B_", "x005F_", "_xD83D__xDE00_", "c_x000D_\nd"]
    workbook(path, data=[["text"], *([text] for text in stored)])
    if is_shared:
        with_shared_strings(path)
    assert [row["text"] for row in values(Source(name="train", path=str(path)))] == [
        "a\vb",
        "_x000B_",
        "x005F_",
        "😀",
        "c\nd",
    ]
    old = values(Source(name="train", path=str(path), rules_version=1))
    assert (old[0]["text"], old[-1]["text"]) == ("a_x000B_b", "c\nd")


def test_a_formatted_cell_far_from_the_table_adds_nothing(tmp_path):
    source = workbook(tmp_path / "a.xlsx", data=TABLE)
    rows = values(source)
    far = b'<row r="1048576"><c r="XFD1048576" s="0"/></row></sheetData>'
    assert values(with_sheet_xml(tmp_path / "a.xlsx", b"</sheetData>", far)) == rows


def test_a_formula_gives_its_saved_value_and_is_bad_without_one(tmp_path):
    path = tmp_path / "a.xlsx"
    never, error = values(workbook(path, data=[["prompt", "completion"], ["a", "=2+2"], ["b", "#DIV/0!"]]))
    assert "B2 holds a formula that was never calculated" in str(never)
    assert "B3 holds the error #DIV/0!" in str(error)
    assert values(with_sheet_xml(path, rb"</f><v ?/>|</f><v></v>", b"</f><v>4</v>"))[0]["completion"] == "4"


def test_rows_beyond_the_size_that_the_file_claims_are_read(tmp_path):
    workbook(tmp_path / "a.xlsx", data=TABLE)
    assert len(values(with_sheet_xml(tmp_path / "a.xlsx", rb'ref="A1:B4"', b'ref="A1:A1"'))) == 3


def test_the_sheet_is_never_a_guess(tmp_path, caplog):
    path = tmp_path / "a.xlsx"
    assert len(values(workbook(path, empty=[], notes=[["Read me first"]], data=TABLE))) == 3
    assert not caplog.text
    with pytest.raises(DataError, match=r"sheets 'train', 'test'\. Hide all but"):
        values(workbook(path, train=TABLE, test=TABLE[:2]))
    hidden = workbook(path, lambda book: setattr(book["test"], "sheet_state", "hidden"), train=TABLE, test=TABLE[:2])
    assert len(values(hidden)) == 3
    assert values(workbook(path, empty=[])) == []


def test_a_file_that_is_no_whole_workbook_is_an_error(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook(path, data=TABLE)
    whole = path.read_bytes()
    for damage in (
        lambda: with_sheet_xml(path, rb"</sheetData>", b""),
        lambda: saved(path, whole[:-300]),
        lambda: saved(path, CLEAN),
    ):
        with pytest.raises(DataError, match=r"a\.xlsx cannot be read as an Excel workbook"):
            values(damage())
