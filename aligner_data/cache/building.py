"""Making what the cache lacks of a source: its units, and then its index."""

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson

from aligner_data.cache.array_file import Arrays, write_array_file
from aligner_data.cache.atomic import remove_abandoned
from aligner_data.cache.cleaning import planning
from aligner_data.cache.encode import RowEncoder
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.index import Index, make_index, open_index
from aligner_data.cache.lock import PATIENCE_SECONDS, claiming
from aligner_data.cache.pieces import SourcePiece
from aligner_data.cache.preparation import Preparation
from aligner_data.cache.transform_inputs import WatchedTransform
from aligner_data.cache.unit import lay_out
from aligner_data.cache.unit_files import UnitFiles
from aligner_data.encoding.encoder import FastMismatch
from aligner_data.encoding.lengths import LengthRules
from aligner_data.errors import DataError
from aligner_data.reading.files.record import Record
from aligner_data.reading.records.source import Source

# A transform may be slow, or make a long text of a short record, so a record's bytes say little about its cost.
TRANSFORMED_UNIT_ROWS = 1024
_IMAGE_UNIT_ROWS = 256  # So do they of a row that names images.
_ATTEMPTS = 4


class Built(NamedTuple):
    """A source's index, and how many of its units were there before or had to be made again."""

    index_file: Index
    reused_units: int
    repaired_units: int


@dataclass(frozen=True, kw_only=True)
class Builder:
    """Makes a source's missing units, and then its index at `path`. `settings` covers all but `lengths`."""

    source: Source
    transform: WatchedTransform
    pieces: list[SourcePiece]
    row_encoder: Callable[[bool], RowEncoder]
    compared_documents: list[str] | None
    settings: str
    lengths: LengthRules
    labels: Mapping[str, str]
    path: Path
    processes: int
    verify: bool

    def build(self, *, fast: bool) -> Built:
        """Raises `DataError` at a row that stops the preparation, or if the cache cannot be written."""
        try:
            try:
                return self._build(fast=fast, warnings=[])
            except FastMismatch as mismatch:
                warning = "a fast way of encoding disagreed with the reference, so the reference encoded every row."
                return self._build(fast=False, warnings=[f"{warning} {mismatch}"])
        except OSError as error:
            raise DataError(
                f"The cache in {self.path.parents[1]} cannot be written: {error.strerror}. Free some space, as with "
                "`aligner-data cache keep_gb=N`, or set data.cache_dir to another folder, then run again. Finished "
                "units are kept."
            ) from error

    def _build(self, *, fast: bool, warnings: list[str]) -> Built:
        @functools.cache
        def row_encoder() -> RowEncoder:
            made = self.row_encoder(fast)
            made.encoder.expect(preparation.missing_bytes)
            return made

        def encode(piece: SourcePiece, records: list[Record], is_last: bool) -> Arrays:
            rows = row_encoder().encode(records, piece.lines_before)
            self.transform.record()
            unit = lay_out(rows, is_last=is_last, compared_documents=self.compared_documents)
            if images := self.source.image_reader:
                unit.arrays["image_files"] = np.frombuffer(orjson.dumps(images.take_seen()), np.uint8)
            return unit

        cache_dir = self.path.parents[1]
        units = UnitFiles(cache_dir, [digest(piece.digest, self.settings, fast) for piece in self.pieces], self.lengths)
        unit_rows = TRANSFORMED_UNIT_ROWS if self.source.transform else sys.maxsize
        if self.source.image_reader:
            unit_rows = _IMAGE_UNIT_ROWS
        preparation = Preparation(self.pieces, units, encode=encode, unit_rows=unit_rows)
        keys = [key for pair in units.keys for key in pair]
        with planning(self.path.with_name(f"{digest(keys)}.plan"), keys, self.labels):
            present = units.present(verify=self.verify)
            for _ in range(_ATTEMPTS):
                preparation.run(processes=self.processes, title=f"Tokenizing {self.source.name}")
                if changed := self.source.changed_files():
                    units.remove(piece for piece, each in enumerate(self.pieces) if each.file in changed)
                    raise self.source.files[changed[0]].changed_error()
                if index := self._index(units, warnings):
                    for folder in ("units", "sources"):
                        remove_abandoned(cache_dir / folder)
                    reused = sum(index.path_of(unit) in present for unit in range(len(index)))
                    return Built(index, reused - len(present & units.damaged), len(units.damaged))
        raise DataError(
            f"The cache in {cache_dir} keeps losing or damaging the files that are written to it. "
            "Set data.cache_dir to a folder on another disk."
        )

    def _index(self, units: UnitFiles, warnings: list[str]) -> Index | None:
        """The index, whoever writes it, or None if a unit has to be made again first."""
        with claiming(self.path, PATIENCE_SECONDS + len(self.pieces) / 10):
            was_there = self.path.exists()
            if index := open_index(self.path, verify=self.verify):
                return index
            if (contents := make_index(self.pieces, units, warnings=warnings, **self.labels)) is None:
                return None
            if was_there:  # It is damaged, or describes units that have since been made again with other contents.
                self.path.unlink(missing_ok=True)
            write_array_file(self.path, *contents)
        return open_index(self.path)
