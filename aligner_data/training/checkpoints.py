"""Checkpoint files: written whole or not at all, checked before use, and loaded without running code."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from aligner_data.errors import ResumeError
from aligner_data.training.atomic import replacing

_FORMAT = 1
_FOLDER = "checkpoints"


def list_checkpoints(output_dir: Path) -> list[Path]:
    """The run's checkpoint files, oldest first."""
    return sorted((output_dir / _FOLDER).glob("step-*.pt"))


def run_of(checkpoint: Path) -> Path:
    """The output folder that `checkpoint` was saved in."""
    return checkpoint.parent.parent


def save_checkpoint(output_dir: Path, step: int, contents: dict[str, Any], keep: int) -> None:
    """Write the checkpoint of `step`, and only then delete all but the newest `keep`."""
    path = output_dir / _FOLDER / f"step-{step:012d}.pt"
    with replacing(path) as file:
        torch.save({"format": _FORMAT, **contents}, file)
    # A later file is a damaged one that the resume passed over. It must not push out whole ones.
    for old in [other for other in list_checkpoints(output_dir) if other <= path][:-keep]:
        old.unlink()


def newest_whole_checkpoint(output_dir: Path) -> Path | None:
    """The checkpoint to resume from, or None for a new run. It warns of each damaged one that it passes over."""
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


def is_whole(path: Path) -> bool:
    """Whether the file's checksums hold. `torch.load` does not look at them, and would load flipped bits."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except PermissionError as error:
        raise ResumeError(f"{path} cannot be read: {error.strerror}. Give this user access to it.") from error
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError):
        return False


def load_checkpoint(path: Path) -> dict[str, Any]:
    """What `save_checkpoint` was given, with tensors on the CPU."""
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
