"""A true or false label on one reply, as KTO takes it."""

from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.example import Chat, Side
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.values import as_flag

# NeMo-Aligner's column, and its two values.
OTHER_COLUMNS = ("preference",)
_PREFERENCES = {"chosen": True, "rejected": False}


def read(label: Any, side: Side) -> dict[str, Any]:
    """Whether the last reply is `desirable`. Raises `BadRow` if the label is neither, or there is no such reply."""
    desirable = _PREFERENCES.get(folded(label), as_flag(folded(label)))
    if desirable is None:
        raise BadRow(f'the label is {show(label)}, but must be true or false, 1 or 0, or "chosen" or "rejected".')
    if isinstance(side, Chat) and side.messages[-1]["role"] != "assistant":
        raise BadRow(f"the label has no reply to judge: the last message has the role {side.messages[-1]['role']}.")
    return {"desirable": desirable}
