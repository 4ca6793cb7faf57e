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

    `totals` has the numbers of `rows`, of `kept` and `cut` rows, of `samples`, `tokens` and `loss_tokens`, of the
    `added_samples` and `added_tokens` that come from splitting, and of the `overlong` rows, which lost a sample.
    """

    totals: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)  # rows by reason
    dropped_parts: Counter[str] = field(default_factory=Counter)  # the same for parts, of rows that have several
    notes: Counter[str] = field(default_factory=Counter)  # kept rows by note
    votes: Counter[str] = field(default_factory=Counter)  # what the kept rows say of their unread columns
    locations: dict[str, list[Any]] = field(default_factory=dict)  # by reason, or "cut": file, line and detail
    warnings: dict[str, list[Any]] = field(default_factory=dict)  # by the file reader's warning: file and line
    unused_columns: list[str] = field(default_factory=list)
    longest: int = 0  # the tokens of the longest sample
    fitting_length: int = 0  # under `overlong=null`, the least `max_length` at which no row is `overlong`
    value_widths: dict[str, dict[str, Any]] = field(default_factory=dict)  # by column and width: its first place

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
