"""A source's samples: found in the cache by their content, or put there first."""

import functools
import logging
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aligner_data.cache.array_file import Arrays, write_array_file
from aligner_data.cache.atomic import remove_abandoned
from aligner_data.cache.encode import RowEncoder
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.index import Index, index_path, make_index, open_index
from aligner_data.cache.lock import PATIENCE_SECONDS, claiming
from aligner_data.cache.pieces import FileContent, MemoryContent, SourcePiece
from aligner_data.cache.preparation import UNIT_BYTES, Preparation
from aligner_data.cache.source import CachedSource, FilePlace
from aligner_data.cache.transforms import TransformDigests
from aligner_data.cache.unit import LAYOUT_VERSION, lay_out
from aligner_data.encoding import encoder as encoder_module
from aligner_data.encoding.encoder import Encoder, FastMismatch
from aligner_data.errors import DataError
from aligner_data.reading.files.record import Record
from aligner_data.reading.records.source import Source
from aligner_data.tasks.task import Task

logger = logging.getLogger("aligner_data")

# A transform may be slow, or make a long text of a short record, so a record's bytes say little about its cost.
TRANSFORMED_UNIT_ROWS = 1024
_ATTEMPTS = 4


@dataclass
class _Built:
    index: Index
    reused_units: int
    repaired_units: int


def open_source(
    source: Source,
    *,
    task: Task,
    transform: TransformDigests,
    encoder: Callable[[bool], Encoder],
    encoding: Mapping[str, Any],
    fast: bool,
    skip_bad_rows: bool,
    cache_dir: Path,
    processes: int,
    hash_kinds: Collection[str] = (),
    verify: bool = False,
) -> CachedSource:
    """Open a source's samples, after making the units that the cache lacks.

    Args:
        source: The files or records, and how to read them.
        task: Turns the records into samples.
        transform: The digests of the source's transform.
        encoder: Gives the fast encoder or the reference one. It is called only if a unit has to be made.
        encoding: All that decides the encoder's tokens, as JSON.
        fast: Whether to try the fast encoder.
        skip_bad_rows: Whether a bad row is a counted drop, and not an error.
        cache_dir: The cache's folder.
        processes: How many processes may work, this one included.
        hash_kinds: Which of the rows' hashes "turns", "group" and "samples" to store, beside "content" and "prompt".
        verify: Whether to check every byte of the source's cache, and make again what is damaged.
    """
    cache_dir = cache_dir.absolute()
    content = _content(source, cache_dir, threads=processes)
    kinds = sorted({*hash_kinds} - {"content", "prompt"})
    versions = (LAYOUT_VERSION, UNIT_BYTES, TRANSFORMED_UNIT_ROWS, encoder_module.VERSION)
    reading = digest(task.name, source.options(), transform.cache)
    settings = digest(versions, reading, encoding, skip_bad_rows, kinds)
    path = index_path(cache_dir, digest(content.key, settings, fast))
    try:
        index = open_index(path, verify=verify)
    except OSError as error:
        raise DataError(
            f"The cache in {cache_dir} cannot be read: {error.strerror}. Set data.cache_dir to a folder of yours."
        ) from error
    if index:
        built = _Built(index, len(index), 0)
    else:
        logger.info("Tokenizing source %s into %s", source.name, cache_dir)
        builder = _Builder(
            source=source,
            pieces=content.pieces(task.reading, reading),
            row_encoder=lambda fast: RowEncoder(
                source=source, task=task, encoder=encoder(fast), skip_bad_rows=skip_bad_rows, hash_kinds=kinds
            ),
            compared_documents=(["extras"] if task.compares_extras else []) if "samples" in kinds else None,
            settings=settings,
            path=path,
            processes=processes,
            verify=verify,
        )
        built = builder.build(fast=fast)
    metadata = built.index.metadata
    fingerprint = {
        "content": content.digest,
        "split": source.split,
        "schema": source.schema,
        "columns": dict(sorted((source.columns or {}).items())) or None,
        "transform": transform.state and digest(transform.state, metadata["details"]),
    }
    names: list[str | None] = [str(file) for file in source.files] or [None]
    return CachedSource(
        built.index,
        places=[FilePlace(name, source.where(file, 0).removesuffix("0")) for file, name in enumerate(names)],
        fingerprint=fingerprint,
        warnings=[*content.warnings, *metadata["warnings"]],
        files_left_out=source.left_out,
        reused_units=built.reused_units,
        repaired_units=built.repaired_units,
    )


def content_digest(source: Source, cache_dir: Path) -> str:
    """The digest of a source's bytes or records, as in its fingerprint. Files that the cache has seen are not read."""
    return _content(source, cache_dir, threads=1).digest


def _content(source: Source, cache_dir: Path, *, threads: int) -> FileContent | MemoryContent:
    if source.records is None:
        return FileContent(source, cache_dir, threads=threads)
    return MemoryContent(source)


@dataclass(frozen=True, kw_only=True)
class _Builder:
    """Makes a source's missing units, and then its index at `path`."""

    source: Source
    pieces: list[SourcePiece]
    row_encoder: Callable[[bool], RowEncoder]
    compared_documents: list[str] | None
    settings: str
    path: Path
    processes: int
    verify: bool

    def build(self, *, fast: bool) -> _Built:
        try:
            try:
                return self._build(fast=fast, warnings=[])
            except FastMismatch as mismatch:
                warning = "a fast way of encoding disagreed with the reference, so the reference encoded every row."
                return self._build(fast=False, warnings=[f"{warning} {mismatch}"])
        except OSError as error:
            raise DataError(
                f"The cache in {self.path.parents[1]} cannot be written: {error.strerror}. Free some space or set "
                "data.cache_dir to another folder, then run again. Finished units are kept."
            ) from error

    def _build(self, *, fast: bool, warnings: list[str]) -> _Built:
        @functools.cache
        def row_encoder() -> RowEncoder:
            made = self.row_encoder(fast)
            made.encoder.expect(preparation.missing_bytes)
            return made

        def encode(piece: SourcePiece, records: list[Record], is_last: bool) -> Arrays:
            rows = row_encoder().encode(records, piece.lines_before)
            return lay_out(rows, is_last=is_last, compared_documents=self.compared_documents)

        preparation = Preparation(
            self.pieces,
            [digest(piece.digest, self.settings, fast) for piece in self.pieces],
            encode=encode,
            unit_rows=TRANSFORMED_UNIT_ROWS if self.source.transform else sys.maxsize,
            cache_dir=self.path.parents[1],
        )
        present = preparation.present(verify=self.verify)
        for _ in range(_ATTEMPTS):
            preparation.run(processes=self.processes, title=f"Tokenizing {self.source.name}")
            if changed := self.source.changed_files():
                preparation.remove_units(piece for piece, each in enumerate(self.pieces) if each.file in changed)
                raise self.source.files[changed[0]].changed_error()
            if index := self._index(preparation, warnings):
                paths = [index.path_of(unit) for unit in range(len(index))]
                for folder in (paths[0].parent, self.path.parent):
                    remove_abandoned(folder)
                reused = sum(path in present and path not in preparation.damaged for path in paths)
                return _Built(index, reused, len(preparation.damaged))
        raise DataError(
            f"The cache in {self.path.parents[1]} keeps losing or damaging the files that are written to it. "
            "Set data.cache_dir to a folder on another disk."
        )

    def _index(self, preparation: Preparation, warnings: list[str]) -> Index | None:
        """The index, whoever writes it, or None if a unit has to be made again first."""
        with claiming(self.path, PATIENCE_SECONDS + len(self.pieces) / 10):
            was_there = self.path.exists()
            if index := open_index(self.path, verify=self.verify):
                return index
            if (contents := make_index(preparation, warnings=warnings)) is None:
                return None
            if was_there:  # It is damaged, or describes units that have since been made again with other contents.
                self.path.unlink(missing_ok=True)
            write_array_file(self.path, *contents)
        return open_index(self.path)
