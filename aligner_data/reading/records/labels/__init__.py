"""The labels that a task can take beside a conversation or a text, one kind in each file."""

from collections.abc import Callable
from typing import Any, NamedTuple

from aligner_data.reading.records.example import Side
from aligner_data.reading.records.labels import judgement, scores


class LabelKind(NamedTuple):
    """How one kind of label is read.

    Attributes:
        read: Takes the label and what it is about, and gives `Example.values`. Raises `BadRow` or `Dropped`.
        holds: What the column must hold, for messages.
        other_columns: Names that the column may have, beside those of any label.
    """

    read: Callable[[Any, Side], dict[str, Any]]
    holds: str
    other_columns: tuple[str, ...] = ()


# By `Needs.takes`.
LABELS = {
    "judged_reply": LabelKind(judgement.read, "true or false", judgement.OTHER_COLUMNS),
    "scored_text": LabelKind(scores.read, "a number or a list of numbers"),
}
