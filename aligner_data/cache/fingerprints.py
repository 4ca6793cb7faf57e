"""Digests of what a source holds. Those that go into a data state are a stored format."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from aligner_data.reading.files.pieces import short_digest
from aligner_data.reading.records.hashes import to_json


def digest(*values: Any) -> str:
    """A digest of JSON values."""
    total = hashlib.sha256()
    for value in values:
        total.update(to_json(value).encode() + b"\n")
    return short_digest(total)


def digest_of_hashes(pieces: Iterable[np.ndarray]) -> str:
    """A digest of rows' content hashes in their order, however they are split into pieces."""
    total = hashlib.sha256()
    for piece in pieces:
        total.update(piece.astype("<u8").data)
    return short_digest(total)
