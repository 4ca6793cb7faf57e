"""Digests of what a source holds. Those that go into a data state are a stored format."""

import hashlib
import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from aligner_data.cache.arrays import replacing
from aligner_data.errors import DataError

DIGITS = 32
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def _listed_or_text(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else _steady_text(value)


def _steady_text(value: Any) -> str:
    """`str(value)`, but a set is sorted if Python would order it differently in each process, as it does strings."""
    if not isinstance(value, set | frozenset) or all(isinstance(item, int | float) for item in value):
        return str(value)
    items = "{" + ", ".join(sorted(map(repr, value))) + "}"
    return items if type(value) is set else f"{type(value).__name__}({items})"


# JSON in which an array becomes a list, and anything else that JSON lacks becomes its text.
to_json = json.JSONEncoder(default=_listed_or_text).encode


def unsteady_column(record: Any) -> str | None:
    """The first column of a record that holds an object whose text has its address, and so differs in each process."""
    texts: list[Any] = []
    for column, value in record.items() if isinstance(record, dict) else ():
        json.dumps(value, default=lambda other: texts.append(_listed_or_text(other)))
        if any(isinstance(text, str) and _ADDRESS.search(text) for text in texts):
            return str(column)
    return None


def digest(*values: Any) -> str:
    """A digest of JSON values."""
    return digest_of_each(values)


def digest_of_each(values: Iterable[Any]) -> str:
    """`digest` for more values than fit in memory."""
    total = hashlib.sha256()
    for value in values:
        total.update(to_json(value).encode() + b"\n")
    return total.hexdigest()[:DIGITS]


def digest_of_hashes(pieces: Iterable[np.ndarray]) -> str:
    """A digest of rows' content hashes in their order, however they are split into pieces."""
    total = hashlib.sha256()
    for piece in pieces:
        total.update(piece.astype("<u8").data)
    return total.hexdigest()[:DIGITS]


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def file_digest(path: Path, cache_dir: Path) -> str:
    """A digest of the file's bytes, remembered by its path and stamp so that a warm start does not read it."""
    try:
        memo = cache_dir / "digests" / digest(str(path), stamp(path))
        with suppress(OSError):
            if len(remembered := memo.read_bytes()) == DIGITS and remembered.isalnum():
                return remembered.decode()
        # An edit within one tick of the file system's clock would leave the stamp as it is, so let that tick pass.
        changed = path.stat().st_ctime_ns
        tick = 0.02 if changed % 10**9 else 2.0
        time.sleep(min(tick, max(0.0, changed / 1e9 + tick - time.time())))
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()[:DIGITS]
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error
    with suppress(OSError):  # a read-only cache still works, and only starts more slowly
        memo.parent.mkdir(parents=True, exist_ok=True)
        with replacing(memo) as out:
            out.write(found.encode())
    return found
