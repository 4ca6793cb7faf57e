"""Making what the cache lacks of a source: its units, and then its index."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from aligner_data.cache import preparation
from aligner_data.cache.array_file import Arrays, write_array_file
from aligner_data.cache.atomic import remove_abandoned
from aligner_data.cache.cleaning import planning
from aligner_data.cache.encode import RowEncoder
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.index import Index, make_index, open_index
from aligner_data.cache.lock import PATIENCE_SECONDS, claiming
from aligner_data.cache.pieces import SourcePiece
from aligner_data.cache.transform_inputs import WatchedTransform
from aligner_data.cache.unit import LAYOUT_VERSION, lay_out
from aligner_data.cache.unit_files import UnitFiles
from aligner_data.encoding import encoder
from aligner_data.encoding.encoder import Encoder, FastMismatch
from aligner_data.encoding.lengths import LengthRules
from aligner_data.errors import DataError
from aligner_data.reading.files.record import Record
from aligner_data.reading.records.source import Source
from aligner_data.tasks.task import Task

# A transform may be slow, or make a long text of a short record, so a record's bytes say little about its cost.
_TRANSFORMED_UNIT_ROWS = 1024
_IMAGE_UNIT_ROWS = 256  # So do they of a row that names images.
_ATTEMPTS = 4


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a source's samples are made from, and how.

    Attributes:
        encoder: Gives the fast encoder or the reference one. It is called only if a unit has to be made.
        encoding: All that decides the encoder's tokens but the `lengths`, as JSON.
        fast: Whether to try the fast encoder.
        processes: How many may work, this one included.
        labels: The `source` and the `tokenizer` that a listing of the cache shows.
        hash_kinds: Which of the rows' hashes "turns", "group" and "samples" to store, beside "content" and "prompt".
        verify: Whether to check every byte of the source's cache, and make again what is damaged.
    """

    source: Source
    task: Task
    transform: WatchedTransform
    encoder: Callable[[bool], Encoder]
    encoding: Mapping[str, Any]
    lengths: LengthRules
    fast: bool
    skip_bad_rows: bool
    cache_dir: Path
    processes: int
    labels: Mapping[str, str]
    hash_kinds: Sequence[str] = ()
    verify: bool = False

    def reading_key(self) -> str:
        """Covers all that turns the records into examples."""
        return digest(self.task.name, self.source.options(), self.transform.key)

    def key(self) -> str:
        """Covers all that turns the records into units, but the length rules and the choice of encoder."""
        versions = (LAYOUT_VERSION, preparation.UNIT_BYTES, _TRANSFORMED_UNIT_ROWS, encoder.VERSION)
        return digest(versions, self.reading_key(), self.encoding, self.skip_bad_rows, sorted(self.hash_kinds))


class Built(NamedTuple):
    """A source's index, and how many of its units were there before or were damaged."""

    index_file: Index
    reused_units: int
    repaired_units: int = 0


def build(recipe: Recipe, pieces: list[SourcePiece], path: Path) -> Built:
    """Make the missing units, and the index at `path`. A bad row and a full disk raise `DataError`."""
    try:
        try:
            return _build(recipe, pieces, path, fast=recipe.fast, warnings=[])
        except FastMismatch as mismatch:
            warning = "a fast way of encoding disagreed with the reference, so the reference encoded every row."
            return _build(recipe, pieces, path, fast=False, warnings=[f"{warning} {mismatch}"])
    except OSError as error:
        raise DataError(
            f"The cache in {recipe.cache_dir} cannot be written: {error.strerror}. Free some space, as with "
            "`aligner-data cache keep_gb=N`, or set data.cache_dir to another folder, then run again. Finished "
            "units are kept."
        ) from error


def _build(recipe: Recipe, pieces: list[SourcePiece], path: Path, *, fast: bool, warnings: list[str]) -> Built:
    source, task, cache_dir, key = recipe.source, recipe.task, recipe.cache_dir, recipe.key()

    @functools.cache
    def row_encoder() -> RowEncoder:
        made = recipe.encoder(fast)
        made.expect(work.missing_bytes)
        return RowEncoder(source, task, made, recipe.skip_bad_rows, recipe.hash_kinds)

    def encode(piece: SourcePiece, records: list[Record], is_last: bool) -> Arrays:
        rows = row_encoder().encode(records, piece.lines_before)
        recipe.transform.record()
        compared = (["extras"] if task.compares_extras else []) if "samples" in recipe.hash_kinds else None
        unit = lay_out(rows, is_last=is_last, compared_documents=compared)
        if images := source.image_reader:
            unit.arrays["image_files"] = np.frombuffer(orjson.dumps(images.take_seen()), np.uint8)
        return unit

    keys = [digest(piece.digest, key, fast) for piece in pieces]
    units = UnitFiles(cache_dir, keys, recipe.lengths, verify=recipe.verify)
    unit_rows = _IMAGE_UNIT_ROWS if source.image_reader else _TRANSFORMED_UNIT_ROWS if source.transform else sys.maxsize
    work = preparation.Preparation(pieces, units, encode=encode, unit_rows=unit_rows)
    with planning(cache_dir, [key for pair in units.keys for key in pair], recipe.labels):
        present = units.present()
        for _ in range(_ATTEMPTS):  # A unit may vanish before the index is made.
            work.run(processes=recipe.processes, title=f"Tokenizing {source.name}")
            if changed := source.changed_files():
                units.remove(piece for piece, each in enumerate(pieces) if each.file in changed)
                raise source.files[changed[0]].changed_error()
            with claiming(path, PATIENCE_SECONDS + len(pieces) / 10):
                was_there, index = path.exists(), open_index(path, verify=recipe.verify)
                if not index and (contents := make_index(pieces, units, warnings=warnings, **recipe.labels)):
                    if was_there:  # It is damaged, or its units have since been made again with other contents.
                        path.unlink(missing_ok=True)
                    write_array_file(path, *contents)
            if index := index or open_index(path):
                for folder in ("units", "sources"):
                    remove_abandoned(cache_dir / folder)
                reused = sum(index.path_of(unit) in present for unit in range(len(index)))
                return Built(index, reused, len(units.damaged))
    raise DataError(
        f"The cache in {cache_dir} keeps losing or damaging the files that are written to it. "
        "Set data.cache_dir to a folder on another disk."
    )
