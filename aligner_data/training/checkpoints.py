"""Checkpoint files: written whole or not at all, checked before use, and loaded without running code."""

import os
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from aligner_data.cache.atomic import replacing
from aligner_data.config.training import TrainerConfig
from aligner_data.errors import ConfigError, ResumeError

_FORMAT = 1
_FOLDER = "checkpoints"
_NAME = "step-" + "[0-9]" * 12 + ".pt"
# The zip archive's comment, which torch.load passes over: this mark, then the checksum of every byte before it.
_SEAL_MARK = b"aligner-data crc32 "
_SEAL_BYTES = len(_SEAL_MARK) + 8
_BLOCK_BYTES = 1 << 20


def list_checkpoints(output_dir: Path) -> list[Path]:
    """A run's checkpoints, oldest first. A file under another name, such as step-best.pt, is the user's."""
    return sorted((output_dir / _FOLDER).glob(_NAME))


def run_of(checkpoint: Path) -> Path:
    """The folder of the run that saved a checkpoint."""
    return checkpoint.parent.parent


def save_checkpoint(output_dir: Path, step: int, contents: dict[str, Any], keep: int) -> None:
    """Write a checkpoint, and only then delete all but the newest `keep`."""
    path = _path_of(output_dir, step)
    with replacing(path) as file:
        torch.save({"format": _FORMAT, **contents}, file)
        file.seek(-2, os.SEEK_END)  # an archive ends with the length of its comment
        file.write(_SEAL_BYTES.to_bytes(2, "little"))
        file.flush()
        file.write(_seal_of(Path(file.name), file.tell()))
    # A later file is a damaged one that the resume passed over. It must not push out whole ones.
    for old in [other for other in list_checkpoints(output_dir) if other <= path][:-keep]:
        old.unlink()


def newest_whole_checkpoint(output_dir: Path) -> Path | None:
    """The checkpoint to resume from, or None for a new run. It warns of each damaged one that is passed over."""
    paths = list_checkpoints(output_dir)
    for path in reversed(paths):
        if is_whole(path):
            return path
        warnings.warn(f"{path} is damaged, so the run falls back to the checkpoint before it.", stacklevel=2)
    if paths:
        raise ResumeError(
            f"Every checkpoint in {paths[0].parent} is damaged. Restore one, or set another trainer.output_dir."
        )
    return None


def peek_at_state(trainer: TrainerConfig, read: Callable[[Any], dict[str, Any]]) -> dict[str, Any] | None:
    """What `read` makes of the data state that a launch will go on from, if there is one. No weight is loaded."""
    given = [Path(trainer.resume_from)] if trainer.resume_from else []
    for path in (*reversed(list_checkpoints(Path(trainer.output_dir))), *given):
        with suppress(Exception):  # A damaged file can raise anything. The resume checks each, and reports it.
            return read(torch.load(path, "cpu", weights_only=True, mmap=True)["data"])
    return None


def checkpoint_to_export(output_dir: Path, step: int | None) -> Path:
    """The whole checkpoint that was saved after `step`, or the newest."""
    if step is None:
        if path := newest_whole_checkpoint(output_dir):
            return path
        raise ConfigError(f"{output_dir} has no checkpoint yet. Let the run reach trainer.save_interval, or its end.")
    if is_whole(path := _path_of(output_dir, step)):
        return path
    others = [str(int(other.stem.removeprefix("step-"))) for other in list_checkpoints(output_dir) if other != path]
    raise ConfigError(f"{output_dir} has no whole checkpoint of step={step}. It has: {', '.join(others) or 'none'}.")


def _path_of(output_dir: Path, step: int) -> Path:
    return output_dir / _FOLDER / f"step-{step:012d}.pt"


def is_whole(path: Path) -> bool:
    """Whether a file is there with the right checksum. `torch.load` looks at none, and would load flipped bits."""
    try:
        with path.open("rb") as file:
            size = file.seek(-_SEAL_BYTES, os.SEEK_END)
            seal = file.read()
        if seal.startswith(_SEAL_MARK):
            return seal == _seal_of(path, size)
        # A file that plain torch.save wrote has only the archive's checksums, which leave out its headers.
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except PermissionError as error:
        raise ResumeError(f"{path} cannot be read: {error.strerror}. Give this user access to it.") from error
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError):
        return False


def _seal_of(path: Path, size: int) -> bytes:
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, size, _BLOCK_BYTES):
            checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, size - start)), checksum)
    return _SEAL_MARK + b"%08x" % checksum


def load_checkpoint(path: Path) -> dict[str, Any]:
    """What `save_checkpoint` was given, on the CPU. No code from the file runs."""
    foreign = f"{path} was not written by aligner-data train. Move it away, or set another trainer.output_dir."
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ResumeError(foreign) from error
    if not isinstance(contents, dict) or not isinstance(contents.get("format"), int):
        raise ResumeError(foreign)
    if contents["format"] > _FORMAT:
        raise ResumeError(
            f"{path} has format {contents['format']}, and this release reads {_FORMAT}. Upgrade aligner-data."
        )
    return contents
