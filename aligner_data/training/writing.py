"""Writes a file of a run's folder, whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from aligner_data.cache.atomic import replacing
from aligner_data.errors import DataError


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Replace a file if the block ends well. Otherwise the old one is still there."""
    try:
        with replacing(path) as file:
            yield file
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
        raise DataError(f"{path} cannot be written: {error}. Free some space, or change trainer.output_dir.") from error
