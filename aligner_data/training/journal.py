"""`steps.jsonl` and `validation.jsonl`: a line for each step or validation, in the order of their steps."""

import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aligner_data.cache.atomic import replacing

STEPS = "steps.jsonl"
VALIDATION = "validation.jsonl"


def read_journal(path: Path, last_step: float = float("inf")) -> Iterator[dict[str, Any]]:
    """The entries up to `last_step`. A missing file has no entry, and a line that a kill cut short is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            if entry["step"] > last_step:
                return
            yield entry


def last_step(path: Path) -> int:
    """The step of the last whole line, or 0. Only the file's end is read, however long the run."""
    if not path.exists() or not path.stat().st_size:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n")
        return int(json.loads(text[text.rfind(b"\n", 0, end) + 1 : end])["step"]) if end > 0 else 0


def rewind_journal(source: Path, path: Path, last_step: int) -> None:
    """Replace `path` with the lines of `source`, which may be the same file, up to `last_step`."""
    with replacing(path) as file:
        file.writelines(_line(entry) for entry in read_journal(source, last_step))


def append_to_journal(path: Path, entry: dict[str, Any]) -> None:
    """Add a line. It is on disk before any checkpoint that follows it."""
    with path.open("ab") as file:
        file.write(_line(entry))
        file.flush()
        os.fsync(file.fileno())


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"
