"""A source's samples: found in the cache by their content, or put there first."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from aligner_data.cache.building import Built, Recipe, build
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.index import Index, index_path, open_index
from aligner_data.cache.pieces import content_of
from aligner_data.cache.remember import Arrays, recall, remembered, remembered_path
from aligner_data.cache.source import CachedSource
from aligner_data.errors import DataError
from aligner_data.reading.records.chat.image_parts import ImagesFound

if TYPE_CHECKING:
    from aligner_data.cache.image_files import WatchedImages

logger = logging.getLogger("aligner_data")

_ATTEMPTS = 3


def open_source(recipe: Recipe) -> CachedSource:
    """Open a source's samples, after making the units that the cache lacks."""
    source, transform, cache_dir = recipe.source, recipe.transform, recipe.cache_dir
    content = content_of(source, cache_dir, threads=recipe.processes)
    images, builds, changed = _watched_images(recipe), 0, [""]
    while changed:  # Only the units know which images and other files went into them.
        key = digest(content.key, recipe.key(), recipe.lengths.key, recipe.fast, images and images.key)
        path = index_path(cache_dir, key)
        if index := _stored_index(path, recipe.verify):
            built, changed = Built(index, len(index)), []
        elif (builds := builds + 1) > _ATTEMPTS:
            raise DataError(
                f"The source {source.name} reads {changed[0]}, which keeps changing while the rows are prepared. Give "
                "it a copy that stays as it is."
            )
        else:
            with _stopping_at_images(path), transform.watching(source):
                logger.info("Tokenizing source %s into %s", source.name, cache_dir)
                pieces = content.pieces(recipe.task.needs, recipe.reading_key())
                built = build(recipe, images.pieces(pieces) if images else pieces, path)
            changed = transform.follow_changes()
        changed = changed or (images.follow_changes(built.index_file) if images else [])
    fingerprint = {
        "content": content.digest,
        "split": source.split,
        "schema": source.schema,
        "columns": dict(sorted((source.columns or {}).items())) or None,
        "transform": transform.state and digest(transform.state, built.index_file.metadata["details"]),
    }
    names: list[str | None] = [str(file) for file in source.files] or [None]
    places = [(name, source.where(file, 0).removesuffix("0")) for file, name in enumerate(names)]
    return CachedSource(built.index_file, places, fingerprint, source.left_out, *built[1:])


def _watched_images(recipe: Recipe) -> "WatchedImages | None":
    if recipe.source.image_reader is None:
        return None
    from aligner_data.cache.image_files import WatchedImages

    return WatchedImages(recipe.source, recipe.cache_dir, verify=recipe.verify)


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
