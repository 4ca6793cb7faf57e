"""The labels that a task can take beside a conversation or a text: KTO's judgement, and a reward model's scores."""

import math
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy

from aligner_data.errors import BadRow, Dropped, show
from aligner_data.reading.records.example import Chat, Side
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.values import as_flag, is_null, parse_json

_PREFERENCES = {"chosen": True, "rejected": False}  # as NeMo-Aligner writes them
_MISSING = -100
_LARGEST = float(numpy.finfo(numpy.float32).max)


def as_judgement(label: Any) -> bool | None:
    """Whether the label says that a reply is good, or None if it says neither."""
    return _PREFERENCES.get(folded(label), as_flag(folded(label)))


def is_desirable(label: Any, side: Side) -> bool:
    """The judgement on the last reply. Raises `BadRow` if the label is none, or there is no such reply."""
    if (judgement := as_judgement(label)) is None:
        raise BadRow(f'the label is {show(label)}, but must be true or false, 1 or 0, or "chosen" or "rejected".')
    if isinstance(side, Chat) and side.messages[-1]["role"] != "assistant":
        raise BadRow(f"the label has no reply to judge: the last message has the role {side.messages[-1]['role']}.")
    return judgement


def read_scores(label: Any) -> list[float]:
    """The scores, with NaN for each that is missing. Raises `BadRow`, or `Dropped` if all are missing."""
    value = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(value, str):
        with suppress(BadRow):
            value = parse_json(value, "the label")
    entries = value if isinstance(value, list | tuple) else [value]
    if is_null(value) or not entries or not all(map(_is_score, entries)):
        hint = " For true or false labels, set data.task=kto." if str(label).lower() in ("true", "false") else ""
        raise BadRow(
            f"the label is {show(label)}, but must be a number that fits float32, or a list of them with null or "
            f"{_MISSING} for a missing one.{hint}"
        )
    scores = [math.nan if entry in (None, _MISSING) else float(entry) for entry in entries]
    if all(map(math.isnan, scores)):
        raise Dropped("nothing_to_learn")
    return scores


def _is_score(entry: Any) -> bool:
    is_number = isinstance(entry, Real) and not isinstance(entry, bool)
    return entry is None or (is_number and not abs(entry) > _LARGEST)
