"""Streams CSV and TSV rows."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TextIO

from aligner_data.errors import DataError
from aligner_data.reading.files.data_file import DataFile
from aligner_data.reading.files.file_input import FileInput
from aligner_data.reading.files.limits import MAX_RECORD_BYTES, TOO_LARGE
from aligner_data.reading.files.record import Record
from aligner_data.reading.files.tables import LINES_TO_FIND_THE_HEADER_IN, TableRow, find_header, table_records
from aligner_data.reading.files.text_files import decoded, text_chunks

logger = logging.getLogger(__name__)

NEEDLESS_QUOTES = (
    "a TSV cell is in quotation marks that it does not need, and they were removed. If they belong to the text, "
    'write the cell as """Hi""" for "Hi", or save the table as JSON Lines.'
)
_NEEDLESSLY_QUOTED_CELL = re.compile(r'(?:\A|\t)"[^"\t\n]+"(?=\t|$)')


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
        headers = {
            separator: header
            for separator in ("\t,;|" if ".tsv" in given.file.base_name.lower() else ",\t;|")
            if (header := find_header((_cells(line, separator) for line in top), given.known_columns))
        }
        if not headers:
            return
        separator = max(headers, key=headers.__getitem__)
        above = -headers[separator].earliness
        if "".join(top[:above]).strip():
            logger.info("%s: the header is on line %d, and what is above it is a title.", given.file, above + 1)
        rows = _rows(top[above], chain(top[above + 1 :], lines), above, separator, given.file)
        advice = (
            f"A cell that holds {separator!r} or a line break must be in quotes, "
            "and only a title may stand above the header."
        )
        yield from table_records(rows, given, advice)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _rows(header: str, below: Iterable[str], lines_above: int, separator: str, file: DataFile) -> Iterator[TableRow]:
    # A reply may start with a space that matters, so spaces go only if the header is written "a, b" too.
    titles = _cells(header, separator)
    spaced = len(titles) > 1 and all(title.startswith(" ") for title in titles[1:])
    # A program that quotes every cell quotes the header too, and then the marks are surely no part of the text.
    quotes_may_be_text = separator == "\t" and not _NEEDLESSLY_QUOTED_CELL.search(header)
    written: list[str] = []

    def remembered() -> Iterator[str]:
        for text in chain([header], below):
            written.append(text)
            yield text

    line = lines_above + 1
    try:
        for cells in csv.reader(remembered(), delimiter=separator, skipinitialspace=spaced, strict=True):
            if separator == "\t" and len(written) > 1 and line > lines_above + 1:
                _refuse_merged_rows(cells, f"{file}:{line}")
            quoted = len(_NEEDLESSLY_QUOTED_CELL.findall("".join(written))) if quotes_may_be_text else 0
            yield TableRow(line, cells, (NEEDLESS_QUOTES,) * quoted)
            line += len(written)
            written.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise DataError(f"{file}:{line}: {TOO_LARGE} Look for a quote that is never closed.") from None
        raise DataError(
            f"{file}:{line}: a cell that starts with a quote does not end with one ({error}). "
            'Put such a cell in quotes as a whole, and write each quote inside it as "".'
        ) from None


def _refuse_merged_rows(cells: list[str], place: str) -> None:
    """Many TSV files quote nothing, so a quote that opens one cell would swallow the rows up to the next quote."""
    lines = [line for line in "\t".join(cells).split("\n") if line]
    if len(cells) > 1 and len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines):
        raise DataError(
            f"{place}: a cell starts with a quote and runs over {len(lines)} lines that each look like a whole row. "
            'If they are rows, put each cell that holds a quote in quotes, and write the quote as "". '
            "If they are one cell, save the table as CSV or JSON Lines."
        )


def _lines(stream: TextIO, file: DataFile) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise DataError(f"{file}:{number}: {TOO_LARGE} Split or remove it.")
        yield line
