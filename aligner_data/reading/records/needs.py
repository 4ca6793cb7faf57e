"""What a task asks of a record. Each task fills one of these in, so that no schema has to know the tasks."""

from typing import Literal, NamedTuple


class Needs(NamedTuple):
    """Which schemas a task reads, and what it takes from a record."""

    task: str  # its name, for messages
    takes: Literal["reply", "pair", "prompt"]  # a conversation or text with its replies, two of them, or the prompt
    detected: tuple[str, ...]  # the schemas that are recognised by their columns
    nearest: str  # the schema whose columns an error suggests when none fits
    choosable: tuple[str, ...] = ()  # further schemas, which `data.schema` has to name
    label: Literal["judgement", "scores"] | None = None

    @property
    def imitates(self) -> bool:
        """Whether a model is to learn every reply, with no label or other side to weigh it against."""
        return self.takes == "reply" and not self.label
