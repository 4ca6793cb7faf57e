"""A piece's records in runs of a bounded size, each of which becomes a unit."""

from collections.abc import Iterator
from itertools import islice

from aligner_data.reading.files.record import Record


class Runs:
    """Reads a piece, holding one run in memory at a time.

    Args:
        records: The piece's records.
        most_bytes: A run ends with the record that brings it to this size.
        most_rows: A run also ends with this many rows.

    Attributes:
        bytes_read: The size of all records up to the end of the last run.
        last_bytes: The size of the last run.
        ended: Whether the last run ended the piece.
    """

    def __init__(self, records: Iterator[Record], *, most_bytes: int, most_rows: int) -> None:
        self._records, self._most_bytes, self._most_rows = records, most_bytes, most_rows
        self._ahead: list[Record] = []  # the record after the last run, which showed that the piece goes on
        self._row = 0
        self.bytes_read = self.last_bytes = 0
        self.ended = False

    def take(self, row: int) -> list[Record]:
        """The run that starts at `row`, which must not lie before the end of the last one."""
        if row > self._row:
            skipped = islice(self._records, row - self._row - len(self._ahead))
            self.bytes_read += sum(record.size for record in skipped) + sum(record.size for record in self._ahead)
            self._ahead = []
        run, self._ahead = self._ahead, []
        size = sum(record.size for record in run)
        for record in self._records:
            if size >= self._most_bytes or len(run) == self._most_rows:
                self._ahead = [record]
                break
            run.append(record)
            size += record.size
        self._row, self.ended = row + len(run), not self._ahead
        self.bytes_read, self.last_bytes = self.bytes_read + size, size
        return run
