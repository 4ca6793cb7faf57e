"""Where a table's header is under rules version 1: on the line with the most known names, each line parsed alone."""

import csv
from collections.abc import Collection, Iterable, Sequence

from aligner_data.reading.files.tables import Header


def old_header(top: Iterable[list[str]], known_columns: Collection[str]) -> Header | None:
    """None if all rows are blank."""
    candidates = []
    widths_above: list[int] = []
    known_above = 0
    for rows_above, cells in enumerate(top):
        names = [name for cell in cells if (name := cell.strip(' \t"\ufeff').lower())]
        known, width, widest = sum(name in known_columns for name in names), len(names), max(widths_above, default=0)
        is_below_wide_title = width == widest and widths_above.count(width) == 1 and not known_above
        if (width > widest and (known or not widest)) or (is_below_wide_title and known >= min(2, width) > 0):
            candidates.append(Header(rows_above, known, width))
        widths_above.append(width)
        known_above += known
    return max(candidates, key=_likelihood, default=None)


def old_layout(top: Sequence[str], separators: str, known_columns: Collection[str]) -> tuple[str, int] | None:
    """A CSV file's separator and the number of lines above its header."""
    layouts = {
        (separator, header.rows_above): _likelihood(header)
        for separator in separators
        if (header := old_header((next(csv.reader([line], delimiter=separator), []) for line in top), known_columns))
    }
    return max(layouts, key=layouts.__getitem__, default=None)


def _likelihood(header: Header) -> tuple[int, int, int]:
    return header.known_names, -header.rows_above, header.width
