"""Making the units that a source lacks, with any number of processes.

Every process, whether a child or a rank on another node, goes down the list of pieces and encodes those that nobody
has begun. A piece is usually one unit. A large one, such as a gzip file, becomes a chain of units, and processes that
find no piece left read along and take the units that nobody has claimed. Files appear whole and their content is
determined, so claims only save work: correctness does not rest on them, and a process that dies holds nobody up.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import NamedTuple

from aligner_data.cache.array_file import Arrays
from aligner_data.cache.lock import PATIENCE_SECONDS, claiming
from aligner_data.cache.pieces import SourcePiece
from aligner_data.cache.processes import children, progress_bar
from aligner_data.cache.unit_files import UnitFiles
from aligner_data.errors import AlignerDataError
from aligner_data.reading.files.record import Record

UNIT_BYTES = 2 * 2**20


class _Step(NamedTuple):
    """How many bytes of a piece are behind us, and the usual size of its units if this process has just made one."""

    piece: int
    reached: int
    unit_bytes: int = 0


class _Runs:
    """Reads a piece's records in runs, each of which becomes a unit. Only one is in memory at a time."""

    def __init__(self, records: Iterator[Record], most_rows: int) -> None:
        self._records, self._most_rows = records, most_rows
        self._ahead: list[Record] = []  # the record after the last run, which showed that the piece goes on
        self._row = self.bytes_read = 0

    def take(self, row: int) -> tuple[list[Record], int, bool]:
        """The run that starts at `row`, its bytes, and whether it ends the piece. Earlier rows are passed over."""
        records = chain(self._ahead, self._records)
        self.bytes_read += sum(record.size for record in islice(records, row - self._row))
        run: list[Record] = []
        self._ahead, size = [], 0
        for record in records:
            if size >= UNIT_BYTES or len(run) == self._most_rows:
                self._ahead = [record]
                break
            run.append(record)
            size += record.size
        self._row, self.bytes_read = row + len(run), self.bytes_read + size
        return run, size, not self._ahead


class Preparation:
    """The work on one source's pieces. `encode` takes a piece, a run of its records, and whether that is the last."""

    def __init__(
        self,
        pieces: Sequence[SourcePiece],
        units: UnitFiles,
        *,
        encode: Callable[[SourcePiece, list[Record], bool], Arrays],
        unit_rows: int,
    ) -> None:
        self.pieces, self._units, self._encode, self._unit_rows = pieces, units, encode, unit_rows
        self._working_on = (0, 0)  # a piece and a row
        self.missing_bytes = 0  # of the pieces that were unfinished when `run` began

    def run(self, *, processes: int, title: str) -> None:
        """Return once all units are there, whoever made them. A `DataError` names the source's first bad row."""
        pieces = [piece for piece in range(len(self.pieces)) if self._units.first_missing(piece) is not None]
        self.missing_bytes = sum(self.pieces[piece].size for piece in pieces)
        try:
            if pieces:
                with children(lambda: self._share(pieces)) as start_children:
                    self._lead(pieces, lambda count: start_children(min(count, processes - 1)), title)
        except AlignerDataError:
            # Only the end of such a piece could have confirmed its bytes.
            unsure = (piece for piece in pieces if not self.pieces[piece].shows_changes)
            self._units.remove(piece for piece in unsure if self._units.first_missing(piece) is not None)
            raise

    def _lead(self, pieces: list[int], start_children: Callable[[int], None], title: str) -> None:
        """Work as the children do, show the progress, and at the end see to it that nothing is left."""
        counted, left, own_units = dict.fromkeys(pieces, 0), self.missing_bytes, 0
        with progress_bar(title, left) as bar:
            try:
                for piece, reached, unit_bytes in self._share(pieces):
                    advance = max(0, min(reached, self.pieces[piece].size) - counted[piece])
                    counted[piece] += advance
                    left -= advance
                    bar.update(advance)
                    if unit_bytes:  # Not before, so that all children inherit a warm encoder.
                        own_units += 1
                        # Sizes may understate the work, so there are also more children the longer it goes on.
                        start_children(max(left // unit_bytes - 1, own_units // 4))
            except AlignerDataError:
                # A unit that another process had claimed may hold an earlier bad row: that is the one to name.
                self._finish(pieces, before=self._working_on)
                raise
            self._finish(pieces, before=(len(self.pieces), 0))
            bar.update(left)

    def _share(self, pieces: list[int]) -> Iterator[_Step]:
        """Do whatever nobody else is doing."""
        passed: deque[int] = deque()
        for piece in pieces:
            steps = 0
            for step in self._begin(piece):
                steps += 1
                yield step
            if self.pieces[piece].size <= UNIT_BYTES:
                yield _Step(piece, UNIT_BYTES)
            passed.append(piece)
            # The owner of an earlier piece may have failed, and the user should not wait long to hear why.
            while steps and passed:
                yield from self._begin(passed[0])
                if not self._units.exists(passed[0], 0):
                    break
                passed.popleft()
        for piece in pieces:
            # Only its first unit tells whether a piece has more.
            yield from self._work_on(piece, first_patience=PATIENCE_SECONDS)

    def _finish(self, pieces: list[int], *, before: tuple[int, int]) -> None:
        """Wait for each missing unit in order, and make it if its owner does not."""
        last, row = before
        for piece in (piece for piece in pieces if piece <= last):
            stop = row if piece == last else math.inf
            deque(self._work_on(piece, first_patience=PATIENCE_SECONDS, patience=PATIENCE_SECONDS, stop=stop), 0)

    def _begin(self, piece: int) -> Iterator[_Step]:
        if not self._units.exists(piece, 0):
            yield from self._work_on(piece)

    def _work_on(
        self, piece: int, *, first_patience: float = 0, patience: float = 0, stop: float = math.inf
    ) -> Iterator[_Step]:
        """Make the piece's missing units that start before `stop`. With no patience, one that is claimed is left."""
        if (row := self._units.first_missing(piece)) is None:
            return
        with closing(self.pieces[piece].read()) as records:
            runs = _Runs(records, self._unit_rows)
            while row is not None and row < stop:
                wait = patience if row else first_patience
                with claiming(self._units.claim_path(piece, row), wait) as is_free:
                    is_ours = is_free or wait > 0
                    if self._units.exists(piece, row):
                        row = self._units.first_missing(piece, row)
                        continue
                    if not (is_ours or row):
                        return
                    self._working_on = (piece, row)
                    run, size, is_last = runs.take(row)
                    if is_ours:
                        self._store(piece, row, run, is_last=is_last)
                # The last run of a piece may be any size, and a tiny file is not worth a process.
                unit_bytes = UNIT_BYTES // 2 if is_last else max(1, size)
                yield _Step(piece, runs.bytes_read, unit_bytes if is_ours else 0)
                row = None if is_last else self._units.first_missing(piece, row + len(run))

    def _store(self, piece: int, row: int, run: list[Record], *, is_last: bool) -> None:
        try:
            unit = self._encode(self.pieces[piece], run, is_last)
        finally:  # A file that changed is also the real cause of any error that its rows gave.
            self.pieces[piece].check_unchanged()
        self._units.write(piece, row, unit)
