"""Streams the rows of an Excel sheet, with each cell as the text that the sheet's CSV would hold."""

import datetime
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile
from zlib import error as ZlibError

from aligner_data.errors import DataError
from aligner_data.reading.files.file_input import FileInput
from aligner_data.reading.files.record import Record
from aligner_data.reading.files.tables import LINES_TO_FIND_THE_HEADER_IN, Header, TableRow, find_header, table_records

logger = logging.getLogger(__name__)

SHOWN_OTHERWISE = (
    "a cell holds a date, a time or a number that the sheet may show in another way. It was read in a plain form, "
    "such as 2024-05-01 or 1234.5. To train on what the sheet shows, save it as CSV."
)
# Such as 0, 000, 0.00, #,##0 and 0.0%, which look the same in every spreadsheet that is set to English.
_SIMPLE_NUMBER_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<fraction>0+))?(?P<percent>%?)")
# A file stores a carriage return as _x000D_, and openpyxl leaves it so.
_LINE_END = re.compile(r"(?:_x000D_|\r)\n?")


def read_xlsx(given: FileInput) -> Iterator[Record]:
    """Each row of the workbook's one table, with its row number in the sheet."""
    try:
        with given.file.open() as stream, closing(_load(stream, data_only=True)) as values:
            sheet, header = _choose_sheet(values, given)
            if header is None:
                return
            # A formula that was never calculated has no value, and only the second view tells it from an empty cell.
            with closing(_load(stream, data_only=False)) as formulas:
                both = zip(_cells_by_row(sheet), _cells_by_row(formulas[sheet.title]), strict=True)
                rows = islice((_row(line, *cells) for line, cells in enumerate(both, 1)), -header.earliness, None)
                yield from table_records(_padded(rows), given, "Give each column that holds a value a name.")
    except DataError:
        raise
    except (BadZipFile, ZlibError, ParseError, SyntaxError, LookupError, ValueError, TypeError, EOFError) as error:
        raise DataError(
            f"{given.file} cannot be read as an Excel workbook: {str(error).rstrip('.')}. Save it again as .xlsx, "
            "with no password. If it holds something else, set the source's `format`."
        ) from None


def _load(stream: Any, *, data_only: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions that would be lost if the workbook were saved
        return openpyxl.load_workbook(stream, read_only=True, data_only=data_only, keep_links=False)


def _cells_by_row(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs write a wrong size, and the rows beyond it would be lost
    return sheet.iter_rows()


def _choose_sheet(workbook: Any, given: FileInput) -> tuple[Any, Header | None]:
    """The only visible sheet with content, or else the only one whose header has a known column."""
    tables = []
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible" and (header := find_header(_top(sheet), given.known_columns)):
            tables.append((sheet, header))
    likely = [(sheet, header) for sheet, header in tables if header.known_names] or tables
    if len(likely) > 1:
        raise DataError(
            f"{given.file} has a table in each of the sheets {', '.join(repr(sheet.title) for sheet, _ in likely)}. "
            "Hide all but the one to read, or save each as a file of its own."
        )
    if len(tables) > 1:
        logger.warning("%s: only the sheet %r is read, as no other has a known column.", given.file, likely[0][0].title)
    return likely[0] if likely else (None, None)


def _top(sheet: Any) -> Iterator[list[str]]:
    """The rows in which the header is looked for. Empty ones at the top do not count towards the limit."""
    left = LINES_TO_FIND_THE_HEADER_IN
    for cells in _cells_by_row(sheet):
        yield (texts := [_text(cell)[0] for cell in cells])
        if left < LINES_TO_FIND_THE_HEADER_IN or any(map(str.strip, texts)):
            left -= 1
        if not left:
            return


def _padded(rows: Iterator[TableRow]) -> Iterator[TableRow]:
    """A sheet stores no empty cells at the end of a row, as a CSV file does."""
    header = next(rows)
    for row in chain([header], rows):
        yield row._replace(cells=row.cells + [""] * (len(header.cells) - len(row.cells)))


def _row(line: int, cells: Any, formulas: Any) -> TableRow:
    texts, notes, problem = [], [], None
    for cell, formula in zip(cells, formulas, strict=True):
        text, is_as_shown = _text(cell)
        texts.append(text)
        if not is_as_shown:
            notes.append(SHOWN_OTHERWISE)
        if cell.data_type == "e":
            problem = f"the cell {cell.coordinate} holds the error {text}. Correct its formula, or format it as text."
        elif formula.data_type == "f" and cell.value is None and cell.data_type == "n":
            problem = (
                f"the cell {cell.coordinate} holds a formula that was never calculated. Open the file in a spreadsheet "
                "program and save it, or store the cell as text if it only starts with =."
            )
    return TableRow(line, texts, tuple(notes), problem)


def _text(cell: Any) -> tuple[str, bool]:
    """The cell as text, and whether that is surely what the sheet shows."""
    value = cell.value
    if value is None or isinstance(value, str):
        return _LINE_END.sub("\n", value or ""), True
    if isinstance(value, bool):
        return str(value).upper(), True
    number_format = cell.number_format.replace("\\", "").lower()
    if isinstance(value, int | float):
        return _number_text(value, number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in number_format:
        return str(value.date()), number_format == "yyyy-mm-dd"
    return str(value), number_format in ("yyyy-mm-dd hh:mm:ss", "hh:mm:ss")


def _number_text(value: float, number_format: str) -> tuple[str, bool]:
    plain = str(value) if isinstance(value, int) else f"{value:.15G}"  # a spreadsheet keeps 15 digits
    simple = _SIMPLE_NUMBER_FORMAT.fullmatch(number_format)
    if not simple:
        return plain, number_format in ("general", "@")
    decimals = len(simple["fraction"] or "")
    width = len(simple["whole"]) + (decimals and decimals + 1)
    number = Decimal(plain) * (100 if simple["percent"] else 1)
    with localcontext(rounding=ROUND_HALF_UP):
        digits = f"{abs(number):0{width}{',' if simple['grouped'] else ''}.{decimals}f}"
    return f"{'-' * (number < 0)}{digits}{simple['percent']}", True
