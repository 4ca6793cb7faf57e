"""A chat as a template gets it, and the settings that decide its mask."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from aligner_data.encoding.passage import Passage, Span
from aligner_data.encoding.rules import EncodingRules
from aligner_data.encoding.templates.template import Message, Tools


@dataclass(frozen=True, kw_only=True)
class MaskSettings:
    """The task's rules and the config's keys, with the values that the task can follow."""

    rules: EncodingRules
    train_on: str
    match_inference: bool
    ignore: Collection[str] = ()
    keep_special_tokens: Collection[str] | None = None
    reserved_tokens: Collection[str] = ()  # added tokens that stay text inside a message, whatever the template writes
    stop_ids: Collection[int] = ()  # of the model's generation config
    acts: bool = True  # whether a rule acts on what it finds; under rules version 1 a row stays as it is written


@dataclass(slots=True)
class Conversation:
    """A chat after the rules for its messages. All that is left to decide depends on how the template writes it."""

    messages: list[Message]
    tools: Tools = None
    variables: dict[str, Any] | None = None  # the row's own arguments for the template
    trained: tuple[int, ...] = ()  # the indices of the replies that carry loss, in order
    weightless: frozenset[int] = frozenset()  # the messages that carry no loss even under `train_on=all`
    ranges: dict[int, tuple[str, list[Span]]] | None = None  # by message, its content and what has no loss in that
    ends_open: bool = False  # whether the last message is the beginning of a reply, from which the model goes on
    notes: tuple[str, ...] = ()  # what the report counts, whatever the template does
    has_quotes: bool = False  # whether it holds a control token, which must be spelled as text


Render = Callable[[Conversation], list[Passage]]
