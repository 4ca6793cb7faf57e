"""Streams CSV and TSV rows. Every cell stays a string."""

import csv
import logging
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from aligner_data.errors import BadRow, DataError
from aligner_data.files.limits import MAX_RECORD_BYTES, NOT_UTF8, TOO_LARGE, UNDECODED_BYTE
from aligner_data.files.text_files import open_text

logger = logging.getLogger(__name__)

_LINES_TO_FIND_THE_HEADER_IN = 20


class _Header(NamedTuple):
    lines_above: int
    separator: str
    cells: list[str]


def read_csv(path: Path, known_columns: Collection[str]) -> Iterator[tuple[int, Any]]:
    """Each row with the line that it starts on. `known_columns`, in lower case, tell the header from a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    with open_text(path) as stream:
        lines = _lines(stream, path)
        top = list(islice(lines, _LINES_TO_FIND_THE_HEADER_IN))
        while top and not top[-1].strip() and (further := next(lines, None)):
            top.append(further)
        header = _find_header(top, "\t,;|" if ".tsv" in path.name.lower() else ",\t;|", known_columns)
        if header is None:
            return
        if "".join(top[: header.lines_above]).strip():
            logger.info("%s: the header is on line %d, and what is above it is a title.", path, header.lines_above + 1)
        # A reply may start with a space that matters, so spaces go only if the header is written "a, b" too.
        spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
        rows = csv.reader(
            chain(top[header.lines_above :], lines), delimiter=header.separator, skipinitialspace=spaced, strict=True
        )
        line = header.lines_above + 1
        try:
            titles = next(rows)
            names = _column_names(titles, f"{path}:{line}")
            line = header.lines_above + rows.line_num + 1
            folded_titles = list(map(_folded, titles))
            for cells in rows:
                if header.separator == "\t" and header.lines_above + rows.line_num > line:
                    _refuse_merged_rows(cells, f"{path}:{line}")
                if (
                    _folded(cells[0] if cells else "") == folded_titles[0]
                    and list(map(_folded, cells)) == folded_titles
                ):
                    logger.info("%s:%d: the header is repeated, and is not read as a row.", path, line)
                elif any(map(str.strip, cells)):
                    yield line, _row(names, cells, header.separator)
                line = header.lines_above + rows.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise DataError(f"{path}:{line}: {TOO_LARGE} Look for a quote that is never closed.") from None
            raise DataError(
                f"{path}:{line}: a cell that starts with a quote does not end with one ({error}). "
                'Put such a cell in quotes as a whole, and write each quote inside it as "".'
            ) from None


def _folded(cell: str) -> str:
    """A cell as a column's name. Files that were joined with `cat` have a byte-order mark before each header."""
    return cell.strip(' \t"\ufeff').lower()


def _refuse_merged_rows(cells: list[str], place: str) -> None:
    """Many TSV files quote nothing, so a quote that opens one cell would swallow the rows up to the next quote."""
    lines = [line for line in "\t".join(cells).split("\n") if line]
    if len(cells) > 1 and len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines):
        raise DataError(
            f"{place}: a cell starts with a quote and runs over {len(lines)} lines that each look like a whole row. "
            'If they are rows, put each cell that holds a quote in quotes, and write the quote as "". '
            "If they are one cell, save the table as CSV or JSON Lines."
        )


def _lines(stream: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise DataError(f"{path}:{number}: {TOO_LARGE} Split or remove it.")
        yield line


def _find_header(top: list[str], separators: str, known_columns: Collection[str]) -> _Header | None:
    """The line and separator that give the most known names; failing that, the first line at its widest."""
    best, best_score = None, (-1, 0, 0)
    for separator in separators:
        widths_above: list[int] = []
        known_above = 0
        for lines_above, line in enumerate(top):
            cells = next(csv.reader([line], delimiter=separator), [])
            names = [name for cell in cells if (name := _folded(cell))]
            known = sum(name in known_columns for name in names)
            # A title is narrower than its table, or one line of no known name. Else a row could pass for the header.
            width, widest_above = len(names), max(widths_above, default=0)
            is_below_wide_title = width == widest_above and widths_above.count(width) == 1 and not known_above
            if (width > widest_above and (known or not widest_above)) or (
                is_below_wide_title and known >= min(2, width) > 0
            ):
                score = (known, -lines_above, width)
                if score > best_score:
                    best, best_score = _Header(lines_above, separator, cells), score
            widths_above.append(width)
            known_above += known
    return best


def _column_names(titles: list[str], place: str) -> list[str]:
    names = [title.strip() for title in titles]
    for name in names:
        if UNDECODED_BYTE.search(name) or "\0" in name:
            raise DataError(f"{place}: {NOT_UTF8}")
        if name and names.count(name) > 1:
            raise DataError(f"{place}: the header names the column {name!r} twice. Rename or remove one.")
    while names and not names[-1]:
        names.pop()
    return [name or f"column {number}" for number, name in enumerate(names, 1)]


def _row(names: list[str], cells: list[str], separator: str) -> dict[str, str] | BadRow:
    if len(cells) < len(names) or any(cells[len(names) :]):
        return BadRow(
            f"the row has {len(cells)} cell{'s' * (len(cells) != 1)} and the header has {len(names)}. A cell that "
            f"holds {separator!r} or a line break must be in quotes, and only a title may stand above the header."
        )
    return dict(zip(names, cells, strict=False))
