"""The prompts of `data.decontaminate`: a source that is read, but never tokenized or trained on."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aligner_data.cache.fingerprints import digest_of_hashes
from aligner_data.cache.pieces import content_of
from aligner_data.cache.remember import Arrays
from aligner_data.cache.transform_inputs import WatchedTransform
from aligner_data.compat.rows import Version1Source
from aligner_data.config.sources import SourceSpec
from aligner_data.dataset.opened import Remember
from aligner_data.encoding import encoder
from aligner_data.errors import BadRow, DataError, Dropped
from aligner_data.reading.files.reader import READER_VERSION
from aligner_data.reading.records.example import Example
from aligner_data.reading.records.hashes import prompt_hash
from aligner_data.reading.records.source import Source
from aligner_data.tasks.ppo import Ppo


class Prompts(NamedTuple):
    """The hashes of some prompts, distinct and ascending, and a digest of them."""

    hashes: np.ndarray
    digest: str


def read_prompts(
    spec: SourceSpec, cache_dir: Path, remember: Remember, rules_version: int, reads_images: bool
) -> Prompts:
    """Raises `DataError` at a bad row whatever `data.bad_rows` says, since its prompt could then be trained on."""
    kind = Version1Source if rules_version == 1 else Source
    source = kind(name=spec.name, string_prompts="chat", rules_version=rules_version, **spec.reading_options())
    if reads_images:
        source.read_images()
    transform = WatchedTransform(spec.transform, cache_dir)

    def compute() -> Arrays:
        found: set[int] = set()
        for record in source.read():
            try:
                parts = source.examples(record, Ppo.needs)
            except Dropped:
                continue
            except BadRow as error:
                raise DataError(
                    f"{source.where(record.file, record.line)}: {error} Fix the row. A row of {spec.key} is never "
                    "skipped, because its prompt could then be trained on."
                ) from error
            except DataError as error:
                raise DataError(
                    f"{spec.key} is read for its prompts, as task=ppo reads a source. It inherits no option, so set "
                    f"its own, as in +{spec.key}.path=FILE +{spec.key}.columns.prompt=COLUMN. {error}"
                ) from error
            found.update(prompt_hash([part]) for part in parts if isinstance(part, Example))
        if not found:
            raise DataError(f"{spec.key} holds no prompt, so it would remove nothing. Check its path and its rows.")
        with suppress(OSError):  # A cache that cannot be written will not keep the result either.
            transform.record()
        hashes = np.array(sorted(found), np.uint64)
        return Arrays({"hashes": hashes}, {"digest": digest_of_hashes([hashes])})

    read = [
        content_of(source, cache_dir).digest,
        source.options(),
        spec.format,
        spec.encoding,
        spec.split,
        transform.key,
    ]
    with transform.watching(source):
        key = ["prompts", encoder.VERSION, READER_VERSION, read]  # which does not cover image files
        arrays, metadata = compute() if reads_images else remember(key, compute)
    return Prompts(arrays["hashes"], metadata["digest"])
