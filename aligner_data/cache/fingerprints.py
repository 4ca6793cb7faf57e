"""Digests of what a source holds. Those that go into a data state are a stored format."""

import hashlib
import json
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from aligner_data.cache.arrays import replacing
from aligner_data.errors import DataError
from aligner_data.records.example import Chat, Example, Plain, Tokens

_DIGITS = 32


def to_json(value: Any) -> str:
    """JSON in which an array becomes a list, and anything else that JSON lacks becomes its text."""
    return json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))


def digest(*values: Any) -> str:
    """A digest of JSON values."""
    return digest_of_each(values)


def digest_of_each(values: Iterable[Any]) -> str:
    """`digest` for more values than fit in memory."""
    total = hashlib.sha256()
    for value in values:
        total.update(to_json(value).encode() + b"\n")
    return total.hexdigest()[:_DIGITS]


def digest_of_hashes(pieces: Iterable[np.ndarray]) -> str:
    """A digest of rows' content hashes in their order, however they are split into pieces."""
    total = hashlib.sha256()
    for piece in pieces:
        total.update(piece.astype("<u8").data)
    return total.hexdigest()[:_DIGITS]


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def file_digest(path: Path, cache_dir: Path) -> str:
    """A digest of the file's bytes, remembered by its path and stamp so that a warm start does not read it."""
    try:
        memo = cache_dir / "digests" / digest(str(path), stamp(path))
        with suppress(OSError):
            if len(remembered := memo.read_bytes()) == _DIGITS and remembered.isalnum():
                return remembered.decode()
        # An edit within one tick of the file system's clock would leave the stamp as it is, so let that tick pass.
        changed = path.stat().st_ctime_ns
        tick = 0.02 if changed % 10**9 else 2.0
        time.sleep(min(tick, max(0.0, changed / 1e9 + tick - time.time())))
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error
    with suppress(OSError):  # a read-only cache still works, and only starts more slowly
        memo.parent.mkdir(parents=True, exist_ok=True)
        with replacing(memo) as out:
            out.write(found.encode())
    return found


def content_hash(example: Example) -> int:
    """64 bits of what a row says. Extras, such as an id, are left out, so that duplicates hash alike."""
    texts = []
    for side in example.sides:
        if isinstance(side, Chat):
            for message in side.messages:
                texts += [message["role"], message["content"]]
                texts += [to_json(call["function"]) for call in message.get("tool_calls", ())]
        elif isinstance(side, Plain):
            # As the turns that they could be, so that string_prompts moves no row across the hold-out.
            for role, text in (("user", side.prompt), ("assistant", side.completion)):
                texts += [role, text] if text else []
        else:
            texts.append(side.ids.astype("<i8").data.hex())
    return int.from_bytes(hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).digest()[:8], "little")


def details_hash(example: Example) -> int:
    """64 bits of what `content_hash` leaves out of a row, any of which a transform may have set."""
    details: list[Any] = [example.extras]
    for side in example.sides:
        if isinstance(side, Chat):
            details += [side.tools, sorted(side.untrained), [each.get("reasoning_content") for each in side.messages]]
        elif isinstance(side, Tokens):
            details.append(side.loss_mask)
    return int(digest(details)[:16], 16)
