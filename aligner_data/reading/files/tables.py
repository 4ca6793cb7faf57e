"""What CSV files and spreadsheets share: finding the header, and naming each row's cells. Cells stay strings."""

import logging
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from aligner_data.errors import BadRow, DataError
from aligner_data.reading.files.file_input import FileInput
from aligner_data.reading.files.limits import NOT_UTF8, UNDECODED_BYTE
from aligner_data.reading.files.record import Record

logger = logging.getLogger(__name__)

LINES_TO_FIND_THE_HEADER_IN = 20
HEADER_OR_ROW = (
    "a line beside this row repeats the name of the table's only column, so it was taken for a header and left out. "
    "If it is data, rename the column and name it in data.columns, or save the table as JSON Lines."
)
OTHER_HEADER = (
    "a line beside this row was taken for the header of a second table, whose columns differ from those of the first. "
    "If it is data, save the table as JSON Lines."
)
CODE_FENCE = "the row is only ```, as at the end of a table that was copied from Markdown. If so, remove that line."
ROW_OR_HEADER = (
    "the row holds only column names, though not those of the header, and was read as data. If it is the header of "
    "a second table, give that table a file of its own."
)


class Header(NamedTuple):
    """A line that may be a table's header. Of two, the greater is the likelier."""

    known_names: int
    earliness: int  # minus the number of lines above it
    width: int


class TableRow(NamedTuple):
    """A row's cells, before they have names."""

    line: int
    cells: list[str]
    notes: tuple[str, ...] = ()
    problem: str | None = None  # why the row is bad


def find_header(top: Iterable[list[str]], known_columns: Collection[str]) -> Header | None:
    """Tell the header from a title above it and from the rows below it."""
    candidates = []
    widths_above: list[int] = []
    known_above = 0
    for lines_above, cells in enumerate(top):
        names = [name for cell in cells if (name := _folded(cell))]
        known = sum(name in known_columns for name in names)
        # A title is narrower than its table, or one line of no known name. Else a row could pass for the header.
        width, widest_above = len(names), max(widths_above, default=0)
        is_below_wide_title = width == widest_above and widths_above.count(width) == 1 and not known_above
        if (width > widest_above and (known or not widest_above)) or (
            is_below_wide_title and known >= min(2, width) > 0
        ):
            candidates.append(Header(known, -lines_above, width))
        widths_above.append(width)
        known_above += known
    return max(candidates, default=None)


def table_records(rows: Iterator[TableRow], given: FileInput, ragged_advice: str) -> Iterator[Record]:
    """Name each row's cells after the nearest header above it, as tables that were joined have several."""
    header = next(rows)
    names = _column_names(header.cells, f"{given.file}:{header.line}")
    first_header = list(map(_folded, header.cells))
    spelling = dict(zip(first_header, names, strict=False))
    first_names = set(first_header) - {""}
    # One record is held back, to carry the note on a line that is left out at the end of the table.
    held: Record | None = None
    waiting_notes: tuple[str, ...] = ()
    try:
        for line, cells, notes, problem in rows:
            folded = list(map(_folded, cells))
            found = set(folded) - {""}
            if folded == first_header or (len(found) > 1 and _is_header(folded, found, first_names, given)):
                logger.info("%s:%d: this is a header again, and is not read as a row.", given.file, line)
                titles = [name and spelling.get(name, _bare(cell)) for name, cell in zip(folded, cells, strict=True)]
                names = _column_names(titles, f"{given.file}:{line}")
                waiting_notes += (HEADER_OR_ROW,) * (len(found) == 1) + (OTHER_HEADER,) * (found != first_names)
            elif problem or any(map(str.strip, cells)):
                if len(found) > 1 and all(name in given.known_columns for name in found):
                    notes += (ROW_OR_HEADER,)
                if cells == ["```"]:
                    notes += (CODE_FENCE,)
                value = BadRow(problem) if problem else _named(names, cells, ragged_advice)
                if held:
                    yield held
                held, waiting_notes = Record(given.number, line, value, sum(map(len, cells)), waiting_notes + notes), ()
    except DataError:
        if held:
            yield held  # it may be bad, and the first fault in a file is the one to name
        raise
    if held:
        yield held._replace(notes=held.notes + waiting_notes)


def _is_header(folded: list[str], found: set[str], first_names: set[str], given: FileInput) -> bool:
    """Whether a row names the first header's columns in any order, perhaps with some more or fewer."""
    shared = found & first_names
    if len(shared) < 2 or len(found) < len(folded) - folded.count(""):
        return False
    return shared in (found, first_names) or sum(name in given.known_columns for name in shared) > 1


def _bare(cell: str) -> str:
    """Files that were joined with `cat` have a byte-order mark before each header, and before its first quote."""
    return cell.strip(' \t"\ufeff')


def _folded(cell: str) -> str:
    return _bare(cell).lower()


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


def _named(names: list[str], cells: list[str], advice: str) -> dict[str, str] | BadRow:
    if len(cells) < len(names) or any(cells[len(names) :]):
        return BadRow(
            f"the row has {len(cells)} cell{'s' * (len(cells) != 1)} and the header has {len(names)}. {advice}"
        )
    return dict(zip(names, cells, strict=False))
