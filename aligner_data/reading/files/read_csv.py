"""Streams CSV and TSV rows, as the `csv` module reads them.

The separator is the one that gives a header. `csv.Sniffer` judges by the cells' text, and failed on 111 of 180 tables
of five real Alpaca rows.
"""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import TextIO

from aligner_data.compat.tables import old_layout
from aligner_data.errors import FOR_SAVED_RUNS, DataError
from aligner_data.reading.files.data_file import DataFile
from aligner_data.reading.files.limits import MAX_RECORD_BYTES, TOO_LARGE
from aligner_data.reading.files.record import FileInput, Record
from aligner_data.reading.files.tables import LINES_TO_FIND_THE_HEADER_IN, TableRow, find_header, table_records
from aligner_data.reading.files.text_files import decoded, text_chunks

MERGED_ROWS = (
    "a cell starts with a quote and runs over lines that each look like a whole row. It was read as one cell. "
    'If they are rows, put each cell that holds a quote in quotes, and write the quote as "".'
)
_FENCE = "```"
_CLOSING_FENCE = f"the row only closes the Markdown block that the table was copied from. Remove it. {FOR_SAVED_RUNS}"
_NO_SEPARATOR = "\ud800"  # no decoded text holds it


def read_csv(given: FileInput) -> Iterator[Record]:
    """Each row with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    with decoded(text_chunks(given), given.encoding) as stream:
        lines = _lines(stream, given.file)
        top = list(islice(lines, LINES_TO_FIND_THE_HEADER_IN))
        while top and not top[-1].strip() and (further := next(lines, None)):
            top.append(further)
        if top and given.encoding != "utf-8":
            top[0] = top[0].removeprefix("\ufeff")  # a codec such as utf-16-le leaves the byte-order mark
        separators = "\t,;|" if ".tsv" in given.file.base_name.lower() else ",\t;|"
        layout = (_layout if given.rules_version > 1 else old_layout)(top, separators, given.known_columns)
        if layout is None:
            return
        separator, above = layout
        rows = _rows(top[above], chain(top[above + 1 :], lines), above, separator, given.file)
        if given.rules_version > 1 and any(line.startswith(_FENCE) for line in top[:above]):
            rows = (row._replace(problem=_CLOSING_FENCE) if row.cells == [_FENCE] else row for row in rows)
        advice = (
            f"A cell that holds {separator!r} or a line break must be in quotes, "
            "and only a title may stand above the header."
        )
        yield from table_records(csv.reader(top[:above], delimiter=separator), rows, given, advice, pads=False)


def _layout(top: list[str], separators: str, known_columns: Collection[str]) -> tuple[str, int] | None:
    """The separator that gives the earliest header with known columns, and the number of lines above that header."""
    readings = [found for each in separators if (found := _reading(top, each, known_columns, each == separators[0]))]
    return min(readings, key=lambda reading: reading[0])[1:] if readings else None


def _reading(
    top: list[str], separator: str, known_columns: Collection[str], is_usual: bool
) -> tuple[tuple[int, ...], str, int] | None:
    """If the separator gives a header: its rank, the separator to read with, and the lines above it."""
    reader = csv.reader(top, delimiter=separator)
    rows = [(reader.line_num, cells) for cells in reader]  # each after the line on which it ends
    header = find_header((cells for _, cells in rows), known_columns)
    if header is None or ((is_one_column := len(rows[header.rows_above][1]) == 1) and not is_usual):
        return None
    above = rows[header.rows_above - 1][0] if header.rows_above else 0
    # A separator that gives every row as many cells is the file's, whatever another finds inside a cell.
    whole_rows = rows if len(top) < LINES_TO_FIND_THE_HEADER_IN else rows[:-1]
    is_unsure = (is_one_column or len({len(cells) for _, cells in whole_rows if cells}) > 1) and not header.known_names
    rank = (is_unsure, above, -header.known_names, -header.width)
    return rank, _NO_SEPARATOR if is_one_column and header.known_names else separator, above


def _rows(header: str, below: Iterator[str], lines_above: int, separator: str, file: DataFile) -> Iterator[TableRow]:
    # A reply may start with a space that matters, so spaces go only if the header is written "a, b" too.
    titles = next(csv.reader([header], delimiter=separator), [])
    spaced = len(titles) > 1 and all(title.startswith(" ") for title in titles[1:])
    reader = csv.reader(chain([header], below), delimiter=separator, skipinitialspace=spaced, strict=True)
    line = lines_above + 1
    try:
        for cells in reader:
            next_line = lines_above + reader.line_num + 1
            may_be_merged = separator == "\t" and next_line > line + 1 and _look_like_rows(cells)
            yield TableRow(line, cells, None, ((line, MERGED_ROWS),) * may_be_merged)
            line = next_line
    except csv.Error as error:
        if "field limit" in str(error):
            raise DataError(f"{file}:{line}: {TOO_LARGE} Look for a quote that is never closed.") from None
        raise DataError(
            f"{file}:{line}: a cell that starts with a quote does not end with one. "
            'Put such a cell in quotes as a whole, and write each quote inside it as "".'
        ) from None


def _look_like_rows(cells: list[str]) -> bool:
    """Many TSV files quote nothing, so a quote that opens one cell swallows the rows up to the next quote."""
    rows = [line.split("\t") for line in "\t".join(cells).split("\n") if line]
    return len(cells) > 1 and len(rows) > 1 and all(len(row) == len(cells) and row[0].strip() for row in rows)


def _lines(stream: TextIO, file: DataFile) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise DataError(f"{file}:{number}: {TOO_LARGE} Split or remove it.")
        yield line
