"""Replaces a file so that a kill or a power cut at any moment leaves the old one or the new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from aligner_data.errors import DataError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which becomes `path` if the block ends well. One writer a folder at a time."""
    # One name for the whole folder: the next write reclaims what a killed one left.
    partial = path.with_name(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
        raise DataError(f"{path} cannot be written: {error}. Free some space, or change trainer.output_dir.") from error
    finally:
        if partial.exists():
            partial.unlink()
