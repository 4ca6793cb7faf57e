"""A number or a list of numbers that scores a conversation or a text, as a regression reward model takes it."""

import math
from numbers import Real
from typing import Any

import numpy

from aligner_data.errors import BadRow, Dropped, show
from aligner_data.reading.records.example import Side
from aligner_data.reading.records.values import is_null, parse_json

_MISSING = -100  # as NeMo-Aligner writes it
_LARGEST = float(numpy.finfo(numpy.float32).max)


def read(label: Any, side: Side) -> dict[str, Any]:
    """The `scores`, with NaN for each that is missing. Raises `BadRow`, or `Dropped` if all are missing."""
    value = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(value, str):
        try:
            value = parse_json(value, "the label")
        except BadRow:
            raise _not_scores(label) from None
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if is_null(value) or not entries:
        raise _not_scores(label)
    scores = []
    for entry in entries:
        is_number = isinstance(entry, Real) and not isinstance(entry, bool)
        if entry is None or (is_number and (entry != entry or entry == _MISSING)):
            scores.append(math.nan)
        elif is_number and abs(entry) <= _LARGEST:
            scores.append(float(entry))
        else:
            raise _not_scores(label)
    if all(map(math.isnan, scores)):
        raise Dropped("nothing_to_learn")
    return {"scores": scores}


def _not_scores(label: Any) -> BadRow:
    hint = " For true or false labels, set data.task=kto." if str(label).lower() in ("true", "false") else ""
    return BadRow(
        f"the label is {show(label)}, but must be a number that fits float32, or a list of them with null or "
        f"{_MISSING} for a missing one.{hint}"
    )
