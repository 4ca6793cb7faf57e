"""What a record means, free of its file format and of any tokenizer. `encoding/` starts from these."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aligner_data.images.image import Image

IMAGE = "\U0010feff"  # a private-use character, which stands in a side's text for each of its `images`


@dataclass(slots=True)
class Chat:
    """A conversation in the form that Hugging Face chat templates take.

    Each message has `role` (system, developer, user, assistant or tool) and a string `content`. An assistant's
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
    # By message index, the ranges [start, end) of characters in `content` that carry no loss.
    untrained_ranges: dict[int, list[tuple[int, int]]] | None = None
    # The row's own arguments for the chat template, which win over the config's.
    template_kwargs: dict[str, Any] | None = None
    # The last message is the beginning of a reply, from which the model is to go on.
    ends_open: bool = False
    # A flag in the row asks for loss on a message that is no reply.
    asks_loss_on_prompt: bool = False
    images: tuple["Image", ...] = ()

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
    images: tuple["Image", ...] = ()


@dataclass(slots=True)
class Tokens:
    """Ids that are already made, with a flag of loss for each (None: all carry loss)."""

    ids: Any  # a one-dimensional numpy array of integers
    loss_mask: Any = None  # a numpy array of bools, as long as `ids`
    verbatim: bool = False  # a trainer made them, and would train on them even if they teach nothing
    prompt: list[dict[str, Any]] | None = None  # the messages that the prompt's hashes are taken from, if not the ids

    def prompt_length(self) -> int:
        """The ids before the answer, which is the last run of tokens with loss. If all carry loss, there is none."""
        mask = self.loss_mask
        if mask is None or mask.all() or not mask.any():
            return len(self.ids)
        without_loss = (~mask[: mask.nonzero()[0][-1]]).nonzero()[0]
        return int(without_loss[-1]) + 1 if len(without_loss) else 0


Side = Chat | Plain | Tokens


@dataclass(slots=True)
class Example:
    """One record, as a task reads it.

    Attributes:
        sides: One sequence, or chosen then rejected for a pair. Both sides of a pair are of one kind and start with
            the same prompt: equal `Plain.prompt`s, or equal leading messages that are all `untrained`.
        extras: The columns that are handed on to `Batch.extras`.
        notes: Short fixed phrases, such as "tool calls with no tool list", which the report counts.
        values: What the task reads from the record's label: `desirable`, or `scores` with NaN for a missing one.
        unused_columns: The record's columns that the schema did not read.
        group: The value of the column that `hold_out_by` names, in one spelling for all file formats.
        votes: The row's part in the verdicts on its source's unread columns.
        own_sides: The sides without the source's system prompt and tools, if it has any. They are no part of a row.
        hashed_prompt: The text of the prompt hash, if it is not the first user turn's.
    """

    sides: tuple[Side, ...]
    extras: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    values: dict[str, Any] = field(default_factory=dict)
    unused_columns: tuple[str, ...] = field(default=(), compare=False)
    group: str | None = None
    votes: dict[str, int] | None = field(default=None, compare=False)
    own_sides: tuple[Side, ...] | None = field(default=None, compare=False)
    hashed_prompt: str | None = field(default=None, compare=False)
