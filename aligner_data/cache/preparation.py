"""Making the units that a source lacks, with any number of processes.

Every process, whether a child or a rank on another node, goes down the list of pieces and encodes those that nobody
has begun. A piece is usually one unit. A large one, such as a gzip file, becomes a chain of units, and processes that
find no piece left read along and take the units that nobody has claimed. Files appear whole and their content is
determined, so claims only save work: correctness does not rest on them, and a process that dies holds nobody up.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from aligner_data.cache.array_file import ArrayFile, Arrays, read_array_file, write_array_file
from aligner_data.cache.lock import PATIENCE_SECONDS, claiming
from aligner_data.cache.pieces import SourcePiece
from aligner_data.cache.processes import children, progress_bar
from aligner_data.cache.runs import Runs
from aligner_data.cache.unit import chained_units, unit_path
from aligner_data.errors import AlignerDataError
from aligner_data.reading.files.record import Record

UNIT_BYTES = 2 * 2**20


class StoredUnit(NamedTuple):
    """A unit as it was found: its piece's number, its first row in a piece of several, its path and its contents."""

    piece: int
    first_row: int | None
    path: Path
    contents: ArrayFile


class _Step(NamedTuple):
    """How many bytes of a piece are behind us, and the usual size of its units if this process has just made one."""

    piece: int
    reached: int
    unit_bytes: int = 0


class Preparation:
    """The work on one source's pieces.

    Args:
        pieces: The pieces in order.
        keys: For each piece, the name of its units, which covers all that decides their contents.
        encode: Makes a unit from a piece, a run of its records, and whether that run is the last.
        unit_rows: The most rows in a unit.
        cache_dir: The cache's folder.

    Attributes:
        missing_bytes: The size of the pieces that were unfinished when `run` began.
        damaged: The units that were found damaged, and removed.
    """

    def __init__(
        self,
        pieces: Sequence[SourcePiece],
        keys: Sequence[str],
        *,
        encode: Callable[[SourcePiece, list[Record], bool], Arrays],
        unit_rows: int,
        cache_dir: Path,
    ) -> None:
        self.pieces, self.keys = pieces, keys
        self._encode, self._unit_rows, self._cache_dir = encode, unit_rows, cache_dir
        self._whole_paths = [unit_path(cache_dir, key) for key in keys]
        self._working_on = (0, 0)  # a piece and a row
        self.missing_bytes = 0
        self.damaged: set[Path] = set()

    def stored_units(self, piece: int, *, row: int = 0) -> Iterator[StoredUnit]:
        """A piece's units from the one at `row` on, as far as they are there. A damaged one is removed."""
        if not row and (whole := self._open(piece, None)):
            yield whole
            return
        while unit := self._open(piece, row):
            yield unit
            if unit.contents.metadata["is_last"]:
                return
            row += unit.contents.metadata["counts"]["totals"]["rows"]

    def present(self, *, verify: bool) -> set[Path]:
        """The units that are there. With `verify`, every byte is checked, and damaged units are removed."""
        found: list[tuple[int, int | None]] = []
        chains: dict[str, int] = {}
        for piece, key in enumerate(self.keys):
            if self._path(piece).exists():
                found.append((piece, None))
            elif verify or self._path(piece, 0).exists():
                chains[key] = piece
        if chains:  # Following a chain would stop at its first gap.
            found += [(chains[key], row) for key, row in chained_units(self._cache_dir) if key in chains]
        return {self._path(piece, row) for piece, row in found if not verify or self._open(piece, row, verify=True)}

    def run(self, *, processes: int, title: str) -> None:
        """Return once all units are there, whoever made them. A `DataError` names the source's first bad row."""
        pieces = [piece for piece in range(len(self.pieces)) if self._first_missing(piece) is not None]
        self.missing_bytes = sum(self.pieces[piece].size for piece in pieces)
        try:
            if pieces:
                with children(lambda: self._share(pieces)) as start_children:
                    self._lead(pieces, lambda count: start_children(min(count, processes - 1)), title)
        except AlignerDataError:
            # Only the end of such a piece could have confirmed its bytes.
            unsure = (piece for piece in pieces if not self.pieces[piece].shows_changes)
            self.remove_units(piece for piece in unsure if self._first_missing(piece) is not None)
            raise

    def remove_units(self, pieces: Iterable[int]) -> None:
        """Remove all that is stored for these pieces."""
        keys = {self.keys[piece] for piece in pieces}
        chained = [(key, row) for key, row in chained_units(self._cache_dir) if key in keys] if keys else []
        for key, row in [*chained, *((key, None) for key in keys)]:
            unit_path(self._cache_dir, key, row).unlink(missing_ok=True)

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
                if not self._is_begun(passed[0]):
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
        if not self._is_begun(piece):
            yield from self._work_on(piece)

    def _work_on(
        self, piece: int, *, first_patience: float = 0, patience: float = 0, stop: float = math.inf
    ) -> Iterator[_Step]:
        """Make the piece's missing units that start before `stop`. With no patience, one that is claimed is left."""
        source_piece, row = self.pieces[piece], self._first_missing(piece)
        if row is None:
            return
        with closing(source_piece.read()) as records:
            runs = Runs(records, most_bytes=UNIT_BYTES, most_rows=self._unit_rows)
            while row is not None and row < stop:
                wait = patience if row else first_patience
                with claiming(self._path(piece, row), wait) as ours:
                    is_there = self._path(piece, row).exists() if row else self._is_begun(piece)
                    if not is_there:
                        if not (ours or wait or row):
                            return
                        self._working_on = (piece, row)
                        run = runs.take(row)
                        if ours or wait:
                            self._store(piece, row, run, is_last=runs.ended)
                if not is_there:
                    # The last run of a piece may be any size, and a tiny file is not worth a process.
                    unit_bytes = UNIT_BYTES // 2 if runs.ended else max(1, runs.last_bytes)
                    yield _Step(piece, runs.bytes_read, unit_bytes if ours or wait else 0)
                    if runs.ended:
                        return
                    row += len(run)
                row = self._first_missing(piece, row)

    def _store(self, piece: int, row: int, run: list[Record], *, is_last: bool) -> None:
        source_piece = self.pieces[piece]
        try:
            unit = self._encode(source_piece, run, is_last)
        finally:  # A file that changed is also the real cause of any error that its rows gave.
            source_piece.check_unchanged()
        write_array_file(self._path(piece, None if is_last and not row else row), *unit)

    def _path(self, piece: int, first_row: int | None = None) -> Path:
        return (
            self._whole_paths[piece] if first_row is None else unit_path(self._cache_dir, self.keys[piece], first_row)
        )

    def _is_begun(self, piece: int) -> bool:
        return self._path(piece).exists() or self._path(piece, 0).exists()

    def _first_missing(self, piece: int, row: int = 0) -> int | None:
        """The first row from `row` on that no unit holds, or None. A whole piece's unit is taken on trust."""
        if not row and self._path(piece).exists():
            return None
        for unit in self.stored_units(piece, row=row):
            if unit.contents.metadata["is_last"]:
                return None
            row += unit.contents.metadata["counts"]["totals"]["rows"]
        return row

    def _open(self, piece: int, first_row: int | None, *, verify: bool = False) -> StoredUnit | None:
        path = self._path(piece, first_row)
        contents = read_array_file(path, verify=verify)
        if contents is None and path.exists():
            with claiming(self._path(piece, first_row or 0), PATIENCE_SECONDS):  # Another may have just repaired it.
                if (contents := read_array_file(path, verify=verify)) is None:
                    path.unlink(missing_ok=True)
                    self.damaged.add(path)
        return contents and StoredUnit(piece, first_row, path, contents)
