"""Pieces: the parts of a file that can be read alone, so that the cache can keep those that did not change.

A whole file's digest is a stored format, in SHA-256. A piece's bytes are hashed twice, when they are cut and when they
are read, and only for the cache. So they take BLAKE3, which is several times as fast.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from blake3 import blake3

# More than a boundary takes, so that the end of a chunk hides none.
_OVERLAP_BYTES = 128


class Piece(NamedTuple):
    """Whole records of one file."""

    digest: str  # of its content and of all that decides how it is read, but not of its place
    size: int  # its bytes before compression, which for gzip and zstd is an estimate
    lines_before: int = 0  # the file's lines, or records in a format without lines, that come before it
    start: int = 0  # a byte offset, or a row group of a Parquet file
    stop: int | None = None  # None in a piece that is the whole file
    checksum: str = ""  # of its bytes alone, if they are one range of the file


class CutFile(NamedTuple):
    """What one pass over a file finds."""

    digest: str  # of the whole file's bytes. It goes into data states, so it is a stored format.
    pieces: tuple[Piece, ...]

    def to_json(self) -> list[Any]:
        """Plain lists that `from_json` takes back."""
        return [self.digest, [list(piece) for piece in self.pieces]]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "CutFile":
        digest, pieces = stored
        return cls(digest, tuple(Piece(*piece) for piece in pieces))


def short_digest(hasher: Any) -> str:
    """The 32 hexadecimal digits that we keep of a hash."""
    return hasher.hexdigest()[:32]


def digest_of(*values: Any) -> str:
    return short_digest(hashlib.sha256(json.dumps(values).encode()))


def split_at(boundary: re.Pattern[bytes], chunks: Iterable[bytes], least_bytes: int) -> Iterator[tuple[bytes, bool]]:
    """Split a stream into sections, each ending at the first boundary after its `least_bytes`.

    It yields fragments of a bounded size, and whether each ends a section. A section's end depends only on the bytes up
    to it, so appending to the stream moves none but the last.
    """
    buffer, search_from = b"", least_bytes
    for chunk in chunks:
        buffer += chunk
        start = 0
        while search_from < len(buffer) and (found := boundary.search(buffer, max(search_from, 0))):
            yield buffer[start : found.end()], True
            start, search_from = found.end(), found.end() + least_bytes
        if (end := max(start, len(buffer) - _OVERLAP_BYTES)) > start:
            yield buffer[start:end], False
        buffer, search_from = buffer[end:], search_from - end
    yield buffer, True


def cut_whole(chunks: Iterable[bytes]) -> CutFile:
    """Make one piece of a file that cannot be cut."""
    whole, own, size = hashlib.sha256(), blake3(), 0
    for chunk in chunks:
        whole.update(chunk)
        own.update(chunk)
        size += len(chunk)
    return CutFile(short_digest(whole), (Piece(short_digest(own), size, checksum=short_digest(own)),))


def cut_lines(boundary: re.Pattern[bytes], chunks: Iterable[bytes], piece_bytes: int) -> CutFile:
    """Cut UTF-8 text between lines, without parsing it."""
    whole, current = hashlib.sha256(), blake3()
    pieces: list[Piece] = []
    start = offset = lines_before = lines = 0
    after_return = False
    for fragment, ends_piece in split_at(boundary, chunks, piece_bytes):
        whole.update(fragment)
        current.update(fragment)
        offset += len(fragment)
        lines += _line_ends(fragment) - (after_return and fragment.startswith(b"\n"))
        after_return = fragment.endswith(b"\r")
        if ends_piece:
            digest = short_digest(current)
            pieces.append(Piece(digest, offset - start, lines_before, start, offset, digest))
            current, start, lines_before = blake3(), offset, lines
    return CutFile(short_digest(whole), tuple(pieces))


def _line_ends(text: bytes) -> int:
    lone_returns = text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0
    return text.count(b"\n") + lone_returns
