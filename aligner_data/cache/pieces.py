"""A source as pieces that can be read alone, each named by all that decides its samples."""

import json
import re
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from blake3 import blake3

from aligner_data.cache.array_file import Arrays
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.lock import PATIENCE_SECONDS
from aligner_data.cache.remember import remembered_at, remembered_path
from aligner_data.errors import FOR_SAVED_RUNS, DataError, setting, show
from aligner_data.reading.files.pieces import CutFile, short_digest
from aligner_data.reading.files.record import Record
from aligner_data.reading.records.hashes import listed_or_text, to_json
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.needs import Needs
from aligner_data.reading.records.source import Source

PIECE_BYTES = 2**20
_SMALL_FILE_BYTES = 2**16
_MOST_THREADS = 16
_SLOWEST_BYTES_A_SECOND = 10 * 2**20
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclass(frozen=True, kw_only=True, slots=True)
class SourcePiece:
    """A piece of a file, or a range of the records in memory."""

    file: int  # its index in the source
    lines_before: int
    size: int  # roughly its records' bytes
    digest: str  # covers its records, and all that detection took from the head of its file
    read: Callable[[], Generator[Record, None, None]]
    check_unchanged: Callable[[], None] = lambda: None  # raises if what was read so far may not be what `digest` covers
    shows_changes: bool = True  # False if a server tells nothing of changes, so that only the end of `read` can


def content_of(source: Source, cache_dir: Path, *, threads: int = 1) -> "FileContent | MemoryContent":
    """A source's files or records, with their digests."""
    return FileContent(source, cache_dir, threads=threads) if source.records is None else MemoryContent(source)


class FileContent:
    """The files of a source. Only those that the cache has not seen as they are listed now are read.

    `digest` covers their bytes and goes into a data state, and `key` also covers how they are read.
    """

    def __init__(self, source: Source, cache_dir: Path, *, threads: int) -> None:
        self._source, self._cache_dir, self._threads = source, cache_dir, min(threads, _MOST_THREADS)
        self._listing = [source.cut_key(file) for file in range(len(source.files))]
        # One look, however many files there are. No rank waits for another here, so that they divide the files.
        key = None if None in self._listing else ["digests", self._listing, PIECE_BYTES]
        digests: Sequence[str] = self._remembered(key, self._digests, patience=0) or self._digests()
        self.digest, self.key = digests

    def pieces(self, needs: Needs, options: object) -> list[SourcePiece]:
        """All pieces in order. `options` is all that decides what detection finds, beside a file's content."""
        source, cuts = self._source, self._cuts
        # A file of one piece has its head inside that piece.
        jobs = {
            file: (["detected", [piece.digest for piece in cut.pieces], options], partial(self._detect, file, needs))
            for file, cut in enumerate(cuts)
            if len(cut.pieces) > 1
        }
        detected = self._shared(jobs, threads=1 if source.transform else self._threads)  # It may not be thread-safe.
        return [
            SourcePiece(
                file=file,
                lines_before=piece.lines_before,
                size=piece.size,
                digest=digest(piece.digest, detected.get(file)),
                read=partial(source.read_piece, file, piece),
                check_unchanged=source.files[file].check_unchanged,
                shows_changes=self._listing[file] is not None,
            )
            for file, cut in enumerate(cuts)
            for piece in cut.pieces
        ]

    @cached_property
    def _cuts(self) -> list[CutFile]:
        jobs = {file: (self._cut_key(file), partial(self._cut, file)) for file in range(len(self._listing))}
        cuts = self._shared(jobs, threads=self._threads)
        if changed := self._source.changed_files():
            for file in changed:
                remembered_path(self._cache_dir, jobs[file][0]).unlink(missing_ok=True)
            raise self._source.files[changed[0]].changed_error()
        return [CutFile.from_json(cut) for cut in cuts.values()]

    def _digests(self) -> tuple[str, str]:
        pieces = ([piece.digest for piece in cut.pieces] for cut in self._cuts)
        return digest(*(cut.digest for cut in self._cuts)), digest(*pieces)

    def _cut_key(self, file: int) -> object:
        """None if a file's cut cannot be remembered, or if reading the file costs no more than recalling that."""
        data_file, listed = self._source.files[file], self._listing[file]
        is_small = data_file.local_path is not None and (data_file.size or 0) < _SMALL_FILE_BYTES
        return None if listed is None or is_small else ["cut", listed, PIECE_BYTES]

    def _cut(self, file: int) -> Any:
        return self._source.cut(file, PIECE_BYTES).to_json()

    def _detect(self, file: int, needs: Needs) -> Any:
        try:
            return [self._source.detected(file, needs)]
        finally:
            self._source.files[file].check_unchanged()

    def _shared(self, jobs: Mapping[int, tuple[object, Callable[[], Any]]], *, threads: int) -> dict[int, Any]:
        """Each file's JSON result, remembered under its key if it has one. Ranks divide the missing ones."""
        with ThreadPoolExecutor(threads) as pool:  # Hashing and downloading both let go of the interpreter.
            each = pool.map if min(threads, len(jobs)) > 1 else map
            found = dict(zip(jobs, each(lambda job: self._remembered(*job, patience=0), jobs.values()), strict=True))
        for file, result in found.items():
            patience = PATIENCE_SECONDS + (self._source.files[file].size or 0) / _SLOWEST_BYTES_A_SECOND
            found[file] = result or self._remembered(*jobs[file], patience=patience)
        return found

    def _remembered(self, key: object, compute: Callable[[], Any], *, patience: float) -> Any:
        """A JSON result that is not empty, or None if there is no `patience` and another process is at it."""
        if key is None:
            return compute()
        path = remembered_path(self._cache_dir, key)
        stored = remembered_at(path, lambda: Arrays({}, {"json": compute()}), patience=patience)
        return stored and stored.metadata["json"]


class MemoryContent:
    """The records of a source in memory, which are hashed at each start. It has the attributes of `FileContent`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._ranges: list[tuple[int, int, int, str]] = []  # each piece's start, stop, size and digest
        as_json = to_json if source.rules_version == 1 else _to_json_with_digests
        total, piece, start, stop, size = sha256(), sha256(), 0, 0, 0
        for stop, record in enumerate(source.read(), 1):
            try:
                text = as_json(record.value)
            except (TypeError, ValueError, RecursionError) as error:
                raise DataError(
                    f"{source.where(0, stop)}: the record is not like JSON: {error}. Convert it first."
                ) from error
            line = steady = text.encode() + b"\n"
            if " at 0x" in text and source.rules_version > 1 and _has_ignored_objects(record, source):
                steady = _ADDRESS.sub("", text).encode() + b"\n"
                line = line if source.transform else steady  # A transform may read them, so no cache is shared.
            total.update(steady)
            piece.update(line)
            size += len(line)
            if size >= PIECE_BYTES:
                self._ranges.append((start, stop, size, piece.hexdigest()))
                piece, start, size = sha256(), stop, 0
        if size or not self._ranges:
            self._ranges.append((start, stop, size, piece.hexdigest()))
        self.digest = short_digest(total)
        self.key = digest("records", [each[3] for each in self._ranges], PIECE_BYTES)

    def pieces(self, needs: Needs, options: object) -> list[SourcePiece]:
        """All pieces in order. Detection is not remembered, so it needs no `options`."""
        detected: Any = [self._source.detected(0, needs)] if len(self._ranges) > 1 else None
        return [
            SourcePiece(
                file=0,
                lines_before=start,
                size=size,
                digest=digest("records", piece_digest, detected),
                read=partial(self._source.read_records, start, stop),
            )
            for start, stop, size, piece_digest in self._ranges
        ]


def _digest_or_text(value: Any) -> Any:
    """Bytes are slow to spell, and the text of a PIL image has only its address."""
    if isinstance(value, bytes):
        return blake3(value).hexdigest(16)
    if (pil := sys.modules.get("PIL.Image")) and isinstance(value, pil.Image):
        from aligner_data.images.image import digest_of_pixels

        return digest_of_pixels(value)
    return listed_or_text(value)


_to_json_with_digests = json.JSONEncoder(default=_digest_or_text).encode


def _has_address(value: Any) -> bool:
    texts: list[Any] = []
    json.dumps(value, default=lambda other: texts.append(_digest_or_text(other)))
    return any(isinstance(text, str) and _ADDRESS.search(text) for text in texts)


def _has_ignored_objects(record: Record, source: Source) -> bool:
    """Whether the record holds objects whose text has their address. Raises `DataError` unless they are ignored."""
    cells = record.value.items() if isinstance(record.value, dict) else ()
    columns = [str(column) for column, value in cells if _has_address(value)]
    if unsteady := [column for column in columns if folded(column) not in source.ignore]:
        raise DataError(
            f"{source.where(0, record.line)}: the column {show(unsteady[0])} holds objects that are known only by "
            "their address, so another process would see other data and refuse to resume. Convert it to text, "
            f"numbers or lists, or set {setting('data.ignore', [*sorted(source.ignore), *unsteady])}. {FOR_SAVED_RUNS}"
        )
    return bool(columns)
