"""The one atomic write: after a kill or a power cut at any moment, a file is there whole or not at all."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_ABANDONED_AFTER_SECONDS = 3600


def staging_dir(folder: Path) -> Path:
    """Where the unfinished files of `folder` lie, with the locks of those who write them."""
    return folder / "staging"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` if the block ends well. A folder has one such writer at a time."""
    # One name for the whole folder, so that the next write reclaims what a killed one left.
    partial = path.with_name(".partial")
    with _staged(partial, lambda: partial.replace(path), sync=True) as file:
        yield file
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def publishing(path: Path, is_whole: Callable[[Path], bool], *, sync: bool = True) -> Iterator[BinaryIO]:
    """Write a file that any number of processes may be writing too. The first whole one stays.

    Another node may have mapped that one, and replacing it could leave the node with a stale handle on NFS.
    Without `sync` a power cut may damage the file, which its readers must notice.
    """
    partial = staging_dir(path.parent) / f"{path.name}.{uuid.uuid4().hex}.partial"

    def publish() -> None:
        try:
            os.link(partial, path)
        except OSError:  # Either the name is taken, or the file system has no hard links.
            if not is_whole(path):
                # Ours passes for abandoned while another's is there, and that may be gone again, as a plan soon is.
                with suppress(FileNotFoundError):
                    partial.replace(path)

    with _staged(partial, publish, sync=sync) as file:
        yield file


def remove_abandoned(folder: Path) -> None:
    """Remove what killed writers left of the files of `folder`."""
    for partial in staging_dir(folder).glob("*.partial"):
        with suppress(OSError):
            is_published = (folder / partial.name.rsplit(".", 2)[0]).exists()
            if is_published or time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()


@contextmanager
def _staged(partial: Path, finish: Callable[[], object], *, sync: bool) -> Iterator[BinaryIO]:
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        finish()
    finally:
        partial.unlink(missing_ok=True)
