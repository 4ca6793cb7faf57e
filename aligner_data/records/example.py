"""What a record means, free of its file format and of any tokenizer. `encoding/` starts from these."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Chat:
    """A conversation in the form that Hugging Face chat templates take.

    Each message has `role` (system, user, assistant or tool) and a string `content`. An assistant's
    may have `reasoning_content`, and `tool_calls` as
    `[{"type": "function", "function": {"name": ..., "arguments": {...}}}]`, with `id` where the file
    had one. A tool's may have `name` and `tool_call_id`. No message key holds None.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    # Messages that are no reply to learn: those of weight 0, those of a given prompt, and those of a masked role.
    untrained: frozenset[int] = frozenset()
    # Those of them that have weight 0, and so carry no loss even under `train_on=all`.
    weightless: frozenset[int] = frozenset()

    def is_blank_at(self, indices: Iterable[int]) -> bool:
        """Whether none of these messages holds text, reasoning or a tool call."""
        for index in indices:
            message = self.messages[index]
            if message["content"].strip() or "tool_calls" in message or message.get("reasoning_content", "").strip():
                return False
        return True


@dataclass(slots=True)
class Plain:
    """Text that gets no template. Loss falls on `completion`; a document has an empty `prompt`."""

    prompt: str
    completion: str = ""


@dataclass(slots=True)
class Tokens:
    """Ids that are already made, with a flag of loss for each (None: all carry loss)."""

    ids: Any  # a one-dimensional numpy array of integers
    loss_mask: Any = None  # a numpy array of bools, as long as `ids`


Side = Chat | Plain | Tokens


@dataclass(slots=True)
class Example:
    """One row of a task.

    `sides` holds one sequence for `sft`, the prompt alone for `ppo`, and chosen then rejected for `dpo`.
    Both sides of a pair are of one kind and start with the same prompt: equal `Plain.prompt`s, or equal
    leading messages that are all `untrained`.
    """

    sides: tuple[Side, ...]
    extras: dict[str, Any] = field(default_factory=dict)
    # Short fixed phrases, such as "label is false". The report counts each and warns of it.
    notes: tuple[str, ...] = ()
