"""What became of the rows of a unit, or of a whole source."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

_LOCATIONS_SHOWN = 5
# Rows that use their keys as data, such as {"id-17": ...}, would otherwise make the list as long as the source.
_COLUMNS_SHOWN = 100


@dataclass(slots=True)
class Counts:
    """All of it is JSON, and `Counts(**stored)` reads it back.

    Attributes:
        totals: The numbers of `rows`, of `kept` and `cut` rows, of `samples`, `tokens` and `loss_tokens`, and of the
            `added_samples` and `added_tokens` that come from splitting. `overlong` counts the rows that lost a
            sample, or all, as too long.
        dropped: The dropped rows by reason.
        dropped_parts: The dropped parts by reason, of rows that have several.
        notes: The kept rows by note.
        votes: What the kept rows say of their unread columns, summed.
        warnings: For each warning of the file reader, the file and line of the first few places.
        locations: For each reason, and for "cut", the file, line and detail of the first few rows.
        unused_columns: The columns of kept rows that the schema did not read.
        longest: The tokens of the longest sample.
        fitting_length: Under `overlong=null`, the least `max_length` at which no row is `overlong`, or 0 if none is.
        value_widths: For each column of values, each width that occurs, with the file and line where it first does.
    """

    totals: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    dropped_parts: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    votes: Counter[str] = field(default_factory=Counter)
    locations: dict[str, list[Any]] = field(default_factory=dict)
    warnings: dict[str, list[Any]] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)
    longest: int = 0
    fitting_length: int = 0
    value_widths: dict[str, dict[str, Any]] = field(default_factory=dict)

    def locate(self, reason: str, file: int, line: int, detail: str = "") -> None:
        """Note the place of a row that was dropped or cut, if it is among the first for its reason."""
        shown = self.locations.setdefault(reason, [])
        if len(shown) < _LOCATIONS_SHOWN:
            shown.append([file, line, detail])

    def warn(self, text: str, file: int, line: int) -> None:
        """Note the place that a reader's warning is about, if it is among the first."""
        self.warnings[text] = [*self.warnings.get(text, ()), [file, line]][:_LOCATIONS_SHOWN]

    def list_unused(self, columns: list[str]) -> None:
        """Add to the unused columns."""
        self.unused_columns = list(dict.fromkeys(self.unused_columns + columns))[:_COLUMNS_SHOWN]

    def add(self, unit: "Counts", file: int, lines_before: int) -> None:
        """Add the counts of a source's next unit, which knows neither its file nor the lines before its piece."""
        for name in ("totals", "dropped", "dropped_parts", "notes", "votes"):
            getattr(self, name).update(getattr(unit, name))
        for reason, places in unit.locations.items():
            for _, line, detail in places:
                self.locate(reason, file, lines_before + line, detail)
        for text, places in unit.warnings.items():
            for _, line in places:
                self.warn(text, file, lines_before + line)
        self.list_unused(unit.unused_columns)
        self.longest = max(self.longest, unit.longest)
        self.fitting_length = max(self.fitting_length, unit.fitting_length)
        for name, widths in unit.value_widths.items():
            for width, (_, line) in widths.items():
                self.value_widths.setdefault(name, {}).setdefault(width, [file, lines_before + line])

    def to_json(self) -> dict[str, Any]:
        """The fields by name."""
        return {name: getattr(self, name) for name in self.__slots__}
