"""Streams the rows of an Excel sheet, with each cell as the text that the sheet's CSV would hold.

python-calamine gives no number formats, and reads an error or a formula that was never calculated as an empty cell.
"""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, dropwhile, takewhile
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile
from zlib import error as ZlibError

from aligner_data.compat.tables import old_header
from aligner_data.errors import DataError
from aligner_data.reading.files.record import FileInput, Record
from aligner_data.reading.files.tables import LINES_TO_FIND_THE_HEADER_IN, Header, TableRow, find_header, table_records

# Such as 0, 000, 0.00, #,##0 and 0.0%, which look the same in every spreadsheet that is set to English.
_SIMPLE_NUMBER_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<fraction>0+))?(?P<percent>%?)")


def read_xlsx(given: FileInput) -> Iterator[Record]:
    """Each row of the workbook's one table, with its row number in the sheet."""
    try:
        with given.file.open() as stream, closing(_load(stream, given)) as workbook:
            if table := _choose_table(workbook, given):
                sheet, top, header = table
                title, header_line = list(top.values())[: header.rows_above], list(top)[header.rows_above]
                rows = dropwhile(lambda row: row.line < header_line, _rows(sheet, given))
                yield from table_records(title, rows, given, "Give each column that holds a value a name.", pads=True)
    except DataError:
        raise
    except (BadZipFile, ZlibError, ParseError, SyntaxError, LookupError, ValueError, TypeError, EOFError) as error:
        raise DataError(
            f"{given.file} cannot be read as an Excel workbook: {str(error).rstrip('.')}. Save it again as .xlsx, "
            "with no password. If it holds something else, set the source's `format`."
        ) from None


def _load(stream: Any, given: FileInput) -> Any:
    from openpyxl.cell.text import Text
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
    from openpyxl.xml.functions import iterparse

    class Reader(ExcelReader):
        def read_strings(self) -> None:
            """openpyxl drops the escape that tells the text _x000B_ from the character, and decodes neither."""
            if part := self.package.find(SHARED_STRINGS):
                with self.archive.open(part.PartName[1:]) as source:
                    for _, node in iterparse(source):
                        if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                            self.shared_strings.append(Text.from_tree(node).content)
                            node.clear()

    reader = (Reader if given.rules_version > 1 else ExcelReader)(stream, read_only=True, keep_links=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions that would be lost if the workbook were saved
        reader.read()
    return reader.wb


def _rows(sheet: Any, given: FileInput) -> Iterator[TableRow]:
    """The rows that hold something.

    `iter_rows` would fill the gaps up to a formatted cell, which can be a million rows away. It also gives either a
    formula or its value, and only both tell a formula that was never calculated from an empty cell.
    """
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> Any:
            cell = ReadOnlyCell(sheet, **super().parse_cell(element))
            return None if cell.value is None and element.find(FORMULA_TAG) is None else cell

    book = sheet.parent
    with sheet._get_source() as source:
        parser = Parser(source, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        yield from (_row(line, filled, given) for line, cells in parser.parse() if (filled := [*filter(None, cells)]))


def _choose_table(workbook: Any, given: FileInput) -> tuple[Any, dict[int, list[str]], Header] | None:
    """The only visible sheet with content, or else the only one with a known column, with its top and its header."""
    tables = []
    for sheet in (each for each in workbook.worksheets if each.sheet_state == "visible"):
        top = _top(_rows(sheet, given))
        if header := (find_header if given.rules_version > 1 else old_header)(top.values(), given.known_columns):
            tables.append((sheet, top, header))
    likely = [table for table in tables if table[2].known_names] or tables
    if len(likely) > 1:
        raise DataError(
            f"{given.file} has a table in each of the sheets {', '.join(repr(table[0].title) for table in likely)}. "
            "Hide all but the one to read, or save each as a file of its own."
        )
    return likely[0] if likely else None


def _top(rows: Iterator[TableRow]) -> dict[int, list[str]]:
    """The cells in which the header is looked for, by line. Empty rows at the top do not count towards the limit."""
    first = next(dropwhile(lambda row: not any(map(str.strip, row.cells)), rows), None)
    if first is None:
        return {}
    below = takewhile(lambda row: row.line < first.line + LINES_TO_FIND_THE_HEADER_IN, rows)
    return {row.line: row.cells for row in chain([first], below)}


def _row(line: int, cells: list[Any], given: FileInput) -> TableRow:
    texts, problem = [""] * max(cell.column for cell in cells), None
    for cell in cells:
        texts[cell.column - 1] = _string(cell.value, given) if isinstance(cell.value, str) else _typed(cell)
        if cell.data_type == "e":
            problem = f"the cell {cell.coordinate} holds the error {cell.value}. Correct it, or format it as text."
        elif cell.value is None and cell.data_type == "n":
            problem = (
                f"the cell {cell.coordinate} holds a formula that was never calculated. Open the file in a spreadsheet "
                "program and save it, or store the cell as text if it only starts with =."
            )
    return TableRow(line, texts, problem)


def _string(text: str, given: FileInput) -> str:
    """A file stores a control character, or half of a surrogate pair, as _xHHHH_."""
    if given.rules_version == 1:
        text = text.replace("_x000D_", "\r")
    elif "_x" in text:
        from openpyxl.utils.escape import unescape

        text = unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _typed(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    number_format = cell.number_format.replace("\\", "").lower()
    if isinstance(value, int | float):
        return _number_text(value, number_format)
    is_date = isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in number_format
    return str(value.date() if is_date else value)


def _number_text(value: float, number_format: str) -> str:
    plain = str(value) if isinstance(value, int) else f"{value:.15G}"  # a spreadsheet keeps 15 digits
    simple = _SIMPLE_NUMBER_FORMAT.fullmatch(number_format)
    if not simple:
        return plain
    decimals = len(simple["fraction"] or "")
    width = len(simple["whole"]) + (decimals and decimals + 1)
    number = Decimal(plain) * (100 if simple["percent"] else 1)
    with localcontext(rounding=ROUND_HALF_UP):
        digits = f"{abs(number):0{width}{',' if simple['grouped'] else ''}.{decimals}f}"
    return f"{'-' * (number < 0)}{digits}{simple['percent']}"
