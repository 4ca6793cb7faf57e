"""A source's samples: found in the cache by their content, or put there first."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aligner_data.cache.building import TRANSFORMED_UNIT_ROWS, Builder, Built
from aligner_data.cache.encode import RowEncoder
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.index import Index, index_path, open_index
from aligner_data.cache.pieces import FileContent, MemoryContent
from aligner_data.cache.preparation import UNIT_BYTES
from aligner_data.cache.remember import Arrays, recall, remembered, remembered_path
from aligner_data.cache.source import CachedSource, FilePlace
from aligner_data.cache.transform_inputs import WatchedTransform
from aligner_data.cache.unit import LAYOUT_VERSION
from aligner_data.encoding import encoder as encoder_module
from aligner_data.encoding.encoder import Encoder
from aligner_data.encoding.lengths import LengthRules
from aligner_data.errors import DataError
from aligner_data.reading.records.images import ImagesFound
from aligner_data.reading.records.source import Source
from aligner_data.tasks.task import Task

if TYPE_CHECKING:
    from aligner_data.cache.image_files import WatchedImages

logger = logging.getLogger("aligner_data")

_ATTEMPTS = 3


def open_source(
    source: Source,
    *,
    task: Task,
    transform: WatchedTransform,
    encoder: Callable[[bool], Encoder],
    encoding: Mapping[str, Any],
    lengths: LengthRules,
    fast: bool,
    skip_bad_rows: bool,
    cache_dir: Path,
    processes: int,
    hash_kinds: Collection[str] = (),
    verify: bool = False,
    labels: Mapping[str, str] | None = None,
) -> CachedSource:
    """Open a source's samples, after making the units that the cache lacks.

    Args:
        source: The files or records, and how to read them.
        task: Turns the records into samples.
        transform: The source's transform, as the cache knows it.
        encoder: Gives the fast encoder or the reference one. It is called only if a unit has to be made.
        encoding: All that decides the encoder's tokens but the length rules, as JSON.
        lengths: The encoder's length rules.
        fast: Whether to try the fast encoder.
        skip_bad_rows: Whether a bad row is a counted drop, and not an error.
        cache_dir: The cache's folder.
        processes: How many processes may work, this one included.
        hash_kinds: Which of the rows' hashes "turns", "group" and "samples" to store, beside "content" and "prompt".
        verify: Whether to check every byte of the source's cache, and make again what is damaged.
        labels: The `source` and the `tokenizer` that a listing of the cache shows.
    """
    cache_dir = cache_dir.absolute()
    content = _content(source, cache_dir, threads=processes)
    kinds = sorted({*hash_kinds} - {"content", "prompt"})
    versions = (LAYOUT_VERSION, UNIT_BYTES, TRANSFORMED_UNIT_ROWS, encoder_module.VERSION)
    images, builds, changed = _watched_images(source, cache_dir, verify), 0, [""]
    while changed:
        reading = digest(task.name, source.options(), transform.key)
        settings = digest(versions, reading, encoding, skip_bad_rows, kinds)
        path = index_path(cache_dir, digest(content.key, settings, lengths.key, fast, images and images.key))
        if index := _stored_index(path, verify):
            built, changed = Built(index, len(index), 0), images.follow_changes(index) if images else []
            continue
        if (builds := builds + 1) > _ATTEMPTS:
            raise DataError(
                f"The source {source.name} reads {changed[0]}, which keeps changing while the rows are prepared. Give "
                "it a copy that stays as it is."
            )
        with _stopping_at_images(path), transform.watching(source):
            logger.info("Tokenizing source %s into %s", source.name, cache_dir)
            pieces = content.pieces(task.needs, reading)
            built = Builder(
                source=source,
                transform=transform,
                pieces=images.pieces(pieces) if images else pieces,
                row_encoder=lambda fast: RowEncoder(
                    source=source, task=task, encoder=encoder(fast), skip_bad_rows=skip_bad_rows, hash_kinds=kinds
                ),
                compared_documents=(["extras"] if task.compares_extras else []) if "samples" in kinds else None,
                settings=settings,
                lengths=lengths,
                labels=labels or {},
                path=path,
                processes=processes,
                verify=verify,
            ).build(fast=fast)
        changed = transform.follow_changes() or (images.follow_changes(built.index_file) if images else [])
    metadata = built.index_file.metadata
    fingerprint = {
        "content": content.digest,
        "split": source.split,
        "schema": source.schema,
        "columns": dict(sorted((source.columns or {}).items())) or None,
        "transform": transform.state and digest(transform.state, metadata["details"]),
    }
    names: list[str | None] = [str(file) for file in source.files] or [None]
    return CachedSource(
        built.index_file,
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


def _watched_images(source: Source, cache_dir: Path, verify: bool) -> "WatchedImages | None":
    if source.image_reader is None:
        return None
    from aligner_data.cache.image_files import WatchedImages

    return WatchedImages(source, cache_dir, verify=verify)


@contextmanager
def _stopping_at_images(index: Path) -> Iterator[None]:
    """Remember that these rows have an image, so that a warm start does not read them up to it again."""
    key = ["has images", index.name]
    if recall(remembered_path(index.parents[1], key)):
        raise ImagesFound
    try:
        yield
    except ImagesFound:
        remembered(index.parents[1], key, lambda: Arrays({}, {}))
        raise


def _stored_index(path: Path, verify: bool) -> Index | None:
    try:
        return open_index(path, verify=verify)
    except OSError as error:
        raise DataError(
            f"The cache in {path.parents[1]} cannot be read: {error.strerror}. Set data.cache_dir to a folder of yours."
        ) from error
