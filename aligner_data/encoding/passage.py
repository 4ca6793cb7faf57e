"""The two forms that a sequence takes here: text with spans, then ids with a mask."""

from dataclasses import dataclass

import numpy as np

Span = tuple[int, int]  # offsets in characters, the end excluded
MaskedIds = tuple[np.ndarray, np.ndarray]  # int32 ids, and a bool for each that says whether it is a target


@dataclass(slots=True)
class Passage:
    """Text to tokenize, and the spans of it that carry loss: in order, none empty and none overlapping."""

    text: str
    spans: list[Span]
    # Whether `text` holds control tokens that `ControlTokens.disguise` has hidden.
    has_quotes: bool = False
    notes: tuple[str, ...] = ()
