"""A source's encoded rows: found in the cache by content, or put there first."""

import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from aligner_data.cache.arrays import Arrays, open_arrays
from aligner_data.cache.build import SHARD_ROWS, Build
from aligner_data.cache.fingerprints import digest, digest_of_each, file_digest, stamp
from aligner_data.cache.rows import CachedRows
from aligner_data.cache.shards import LAYOUT_VERSION, encode_shard
from aligner_data.cache.transforms import TransformDigests
from aligner_data.encoding import encoder as encoder_module
from aligner_data.encoding.encoder import Encoder, FastMismatch
from aligner_data.errors import DataError
from aligner_data.files.reader import Record
from aligner_data.records.source import Source
from aligner_data.tasks import TASKS

logger = logging.getLogger("aligner_data")


def cached_rows(
    source: Source,
    *,
    transform: TransformDigests,
    encoder: Callable[[bool], Encoder],
    encoding: dict[str, Any],
    fast: bool,
    skip_bad_rows: bool,
    cache_dir: Path,
    processes: int,
) -> CachedRows:
    """`encoder(fast)` gives the fast encoder or the reference one, and `encoding` is all that decides its tokens."""
    stamps = [stamp(file) for file in source.files]
    if source.records is None:
        content = digest_of_each(file_digest(file, cache_dir) for file in source.files)
    else:
        try:
            content = digest_of_each(record.value for record in source.read())
        except (TypeError, RecursionError) as error:
            raise DataError(f"A record of source {source.name} is not like JSON: {error}. Convert it first.") from error
    fingerprint = {
        "content": content,
        "split": source.split,
        "schema": source.schema,
        "columns": dict(sorted((source.columns or {}).items())) or None,
        "transform": transform.state,
    }
    versions = (LAYOUT_VERSION, SHARD_ROWS, encoder_module.VERSION)
    suffixes = [file.suffixes[-2:] for file in source.files]  # they choose the reader
    key = digest(versions, fingerprint, suffixes, transform.cache, encoding, fast, skip_bad_rows)
    path = cache_dir / f"{key}.rows"

    def build(*, fast: bool, warning: str | None = None) -> Build:
        def encode(records: Sequence[Record], first_row: int) -> Arrays:
            for file in {record.file for record in records if source.files}:
                if stamp(source.files[file]) != stamps[file]:
                    raise DataError(f"{source.files[file]} changed while it was read. Run again once it is finished.")
            task = TASKS[encoding["task"]]
            return encode_shard(records, first_row, source, encoder(fast), task=task, skip_bad_rows=skip_bad_rows)

        workshop = cache_dir / f"{key}.{'fast' if fast else 'reference'}-shards"
        return Build(source=source, encode=encode, path=path, workshop=workshop, processes=processes, warning=warning)

    try:
        stored = open_arrays(path)
    except OSError as error:
        raise DataError(
            f"The cache in {cache_dir} cannot be read: {error.strerror}. Set data.cache_dir to a folder of yours."
        ) from error
    if stored is None:
        logger.info("Tokenizing source %s into %s", source.name, path)
        first_try = build(fast=fast)
        try:
            stored = first_try.run()
        except FastMismatch as mismatch:
            warning = f"the fast tokenizer disagreed with the reference, so the reference encoded every row. {mismatch}"
            stored = build(fast=False, warning=warning).run()
            shutil.rmtree(first_try.workshop, ignore_errors=True)
    if transform.state:
        fingerprint["transform"] = digest(transform.state, stored.facts["details"])
    return CachedRows(path, stored, source=source, fingerprint=fingerprint)
