"""A chat as a template gets it, and the settings that decide its mask."""

from dataclasses import dataclass
from typing import Any

from aligner_data.encoding.passage import Span
from aligner_data.encoding.rules import EncodingRules
from aligner_data.encoding.templates.template import Message, Tools


@dataclass(frozen=True, kw_only=True)
class MaskSettings:
    """The task's rules and the config's keys, with the values that the task can follow."""

    rules: EncodingRules
    train_on: str
    match_inference: bool
    ignore: frozenset[str]
    rules_version: int

    @property
    def acts(self) -> bool:
        """Whether a rule acts on what it finds. Under version 1 the row stays as it is written."""
        return self.rules_version > 1


@dataclass(slots=True)
class Conversation:
    """A chat after the rules for its messages. All that is left to decide depends on how the template writes it.

    Attributes:
        variables: The row's own arguments for the template.
        trained: The indices of the replies that carry loss, in order.
        weightless: The messages that carry no loss even under `train_on=all`.
        ranges: By message, its content as it was written, and the ranges in that which carry no loss.
        ends_open: Whether the last message is the beginning of a reply, from which the model is to go on.
    """

    messages: list[Message]
    tools: Tools = None
    variables: dict[str, Any] | None = None
    trained: tuple[int, ...] = ()
    weightless: frozenset[int] = frozenset()
    ranges: dict[int, tuple[str, list[Span]]] | None = None
    ends_open: bool = False
