"""What a task asks of a record. Each task fills one of these in, so that no schema has to know the tasks."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Needs:
    """Which schemas a task reads, and what it takes from a record.

    Attributes:
        task: The task's name, for messages.
        takes: A conversation or text with its replies, a chosen and a rejected one, or the prompt alone. Or one of
            the kinds in `records/labels`, which is a conversation or text together with its label.
        detected: The schemas that are recognised by their columns.
        choosable: Further schemas, which `data.schema` has to name.
        nearest: The schema whose columns an error suggests when none fits.
    """

    task: str
    takes: Literal["reply", "pair", "prompt", "judged_reply", "scored_text"]
    detected: tuple[str, ...]
    choosable: tuple[str, ...] = ()
    nearest: str
