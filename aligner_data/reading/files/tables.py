"""What CSV files and spreadsheets share: finding the header, and naming each row's cells. Cells stay strings."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from aligner_data.errors import FOR_SAVED_RUNS, BadRow, DataError
from aligner_data.reading.files.limits import UNDECODED_BYTE, wrong_encoding
from aligner_data.reading.files.record import FileInput, Record

LINES_TO_FIND_THE_HEADER_IN = 20
OTHER_HEADER = (
    "this line was taken for the header of a second table, so the rows below it are read with other columns than "
    "those above. That is right for joined exports. If the line is data, save the table as JSON Lines."
)
LONG_TITLE = (
    "this line was taken for the header, so the lines above it were left out, although they look like rows. If they "
    "are data, give them a header with the same names. If they are a title, remove them."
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

    One known name is not enough below a row as wide, which may be the header of unknown columns. A line with one, such
    as "Prompt", is still a title if a wider row has more.
    """
    found: Header | None = None
    widest = 0
    for rows_above, cells in enumerate(top):
        names = {place: name for place, cell in enumerate(cells, 1) if cell and (name := _folded(cell))}
        if not names:
            continue
        known = sum(name in known_columns for name in set(names.values()))
        width = max(names) if known or len(names) > 1 else 1  # a title may stand in any column
        is_first_known = found is not None and not found.known_names and known >= min(2, widest)
        if found is None or is_first_known or (known > found.known_names and width > widest):
            found = Header(rows_above, known, width)
            if known > 1 or (len(cells) == 1 and cells[0] in known_columns):
                break
        widest = max(widest, width)
    return found


def table_records(
    title: Iterable[list[str]], rows: Iterator[TableRow], given: FileInput, ragged_advice: str, *, pads: bool
) -> Iterator[Record]:
    """Name each row's cells after the nearest header above it. `rows` start at the first one, below the `title`.

    `pads` is for a sheet, which stores no empty cells at the end of a row.
    """
    header = next(rows)
    names = _column_names(header.cells, f"{given.file}:{header.line}")
    spelling = dict(zip(map(_folded, header.cells), names, strict=False))
    # One record is held back, to carry the warning about a header on the table's last line.
    held: Record | None = None
    full_rows_above = sum(sum(map(bool, cells)) >= max(2, len(names)) for cells in title)
    waiting = ((header.line, LONG_TITLE),) * (full_rows_above > 1)
    for line, cells, problem, warnings in rows:
        if pads:
            cells += [""] * (max(len(names), len(header.cells)) - len(cells))
        words = list(filter(None, map(_folded, filter(None, cells))))
        if not spelling.keys().isdisjoint(words) and _is_header(cells, words, header.cells, given):
            titles = [_folded(cell) and spelling.get(_folded(cell), _bare(cell)) for cell in cells]
            before, names = names, _column_names(titles, f"{given.file}:{line}")
            waiting += ((line, OTHER_HEADER),) * (names != before)
        elif problem or any(map(str.strip, cells)):
            if given.rules_version > 1 and len(set(words)) > 1 and all(word in given.known_columns for word in words):
                problem = problem or _ONLY_NAMES
            value = BadRow(problem) if problem else _named(names, cells, ragged_advice)
            if held:
                yield held
            held, waiting = Record(given.number, line, value, sum(map(len, cells)), waiting + warnings), ()
    if held:
        yield held._replace(warnings=held.warnings + waiting)


def _is_header(cells: list[str], words: list[str], header: list[str], given: FileInput) -> bool:
    """Whether a later row names the first header's columns in any order, perhaps with some more or fewer."""
    found, first = set(words), set(map(_folded, header)) - {""}
    if list(map(_folded, cells)) == list(map(_folded, header)):
        is_exact = [_bare(cell) if cell.startswith("\ufeff") else cell for cell in cells] == header
        return is_exact or len(first) > 1 or given.rules_version == 1
    if len(shared := found & first) < 2 or len(found) < len(words):
        return False
    return shared in (found, first) or sum(name in given.known_columns for name in shared) > 1


def _bare(cell: str) -> str:
    """Files that were joined with `cat` have a byte-order mark before each header, and before its first quote."""
    return cell.strip(' \t"\ufeff')


def _folded(cell: str) -> str:
    return _bare(cell).lower()


def _column_names(titles: list[str], place: str) -> list[str]:
    names = [title.strip() for title in titles]
    for name, count in Counter(names).items():
        if UNDECODED_BYTE.search(name) or "\0" in name:
            raise DataError(f"{place}: {wrong_encoding()}")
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
