"""What CSV files and spreadsheets share: finding the header, and naming each row's cells. Cells stay strings."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from aligner_data.errors import FOR_SAVED_RUNS, BadRow, DataError
from aligner_data.reading.files.file_input import FileInput
from aligner_data.reading.files.limits import NOT_UTF8, UNDECODED_BYTE
from aligner_data.reading.files.record import Record

LINES_TO_FIND_THE_HEADER_IN = 20
OTHER_HEADER = (
    "this line was taken for the header of a second table, so the rows below it are read with other columns than "
    "those above. That is right for joined exports. If the line is data, save the table as JSON Lines."
)
_ONLY_NAMES = (
    "the row holds only column names, and not those of the header, so the rows below it may be misread. If it starts a "
    f"second table, give that table a file of its own. If it is data, save the table as JSON Lines. {FOR_SAVED_RUNS}"
)


class Header(NamedTuple):
    """The row that names a table's columns."""

    rows_above: int
    known_names: int
    width: int


class TableRow(NamedTuple):
    """A row's cells, before they have names."""

    line: int
    cells: list[str]
    problem: str | None = None  # why the row is bad
    warnings: tuple[tuple[int, str], ...] = ()


def find_header(top: Iterable[list[str]], known_columns: Collection[str]) -> Header | None:
    """The first row that names known columns, or else the first that is not blank.

    Only a title may stand above it. A title is narrower than its table, or one row of the same width with no known
    name. So no row of data passes for the header, whatever it holds.
    """
    found: Header | None = None
    widths: list[int] = []
    for rows_above, cells in enumerate(top):
        names = {place: name for place, cell in enumerate(cells, 1) if cell and (name := _folded(cell))}
        if not names:
            continue
        known = sum(name in known_columns for name in names.values())
        width = max(names) if known or len(names) > 1 else 1  # a title may stand in any column
        if found is None:
            found = Header(rows_above, known, width)
        elif width > max(widths):
            if known > (found.known_names if found.width > 1 else 0):
                found = Header(rows_above, known, width)
        elif width == max(widths) and widths.count(width) == 1 and not found.known_names and known >= min(2, width):
            found = Header(rows_above, known, width)
        if found.known_names > 1:
            break
        widths.append(width)
    return found


def table_records(rows: Iterator[TableRow], given: FileInput, ragged_advice: str) -> Iterator[Record]:
    """Name each row's cells after the nearest header above it. `rows` start at the first one."""
    header = next(rows)
    names = _column_names(header.cells, f"{given.file}:{header.line}")
    first_header = list(map(_folded, header.cells))
    spelling = dict(zip(first_header, names, strict=False))
    first_names = set(first_header) - {""}
    has_new_rules = given.rules_version > 1
    # One record is held back, to carry the warning about a header on the table's last line.
    held: Record | None = None
    waiting: tuple[tuple[int, str], ...] = ()
    try:
        for line, cells, problem, warnings in rows:
            filled = list(filter(None, map(_folded, filter(None, cells))))
            found = set(filled)
            if found == first_names and list(map(_folded, cells)) == first_header:
                is_header = len(found) > 1 or not has_new_rules or _is_exact_repeat(cells, header.cells)
            else:
                is_header = len(found) == len(filled) and _names_same_columns(found, first_names, given.known_columns)
            if is_header:
                titles = [_folded(cell) and spelling.get(_folded(cell), _bare(cell)) for cell in cells]
                before, names = names, _column_names(titles, f"{given.file}:{line}")
                waiting += ((line, OTHER_HEADER),) * (names != before)
            elif problem or any(map(str.strip, cells)):
                if has_new_rules and len(found) > 1 and all(name in given.known_columns for name in found):
                    problem = problem or _ONLY_NAMES
                value = BadRow(problem) if problem else _named(names, cells, ragged_advice)
                if held:
                    yield held
                held, waiting = Record(given.number, line, value, sum(map(len, cells)), waiting + warnings), ()
    except DataError:
        if held:
            yield held  # it may be bad, and the first fault in a file is the one to name
        raise
    if held:
        yield held._replace(warnings=held.warnings + waiting)


def _names_same_columns(found: set[str], first_names: set[str], known_columns: Collection[str]) -> bool:
    """Whether a row names the first header's columns in any order, perhaps with some more or fewer."""
    shared = found & first_names
    return len(shared) > 1 and (shared in (found, first_names) or sum(name in known_columns for name in shared) > 1)


def _is_exact_repeat(cells: list[str], header: list[str]) -> bool:
    return [_bare(cell) if cell.startswith("\ufeff") else cell for cell in cells] == header


def _bare(cell: str) -> str:
    """Files that were joined with `cat` have a byte-order mark before each header, and before its first quote."""
    return cell.strip(' \t"\ufeff')


def _folded(cell: str) -> str:
    return _bare(cell).lower()


def _column_names(titles: list[str], place: str) -> list[str]:
    names = [title.strip() for title in titles]
    for name, count in Counter(names).items():
        if UNDECODED_BYTE.search(name) or "\0" in name:
            raise DataError(f"{place}: {NOT_UTF8}")
        if name and count > 1:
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
