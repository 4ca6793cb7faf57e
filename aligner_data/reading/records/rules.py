"""The row rules in force, and what they find in one record.

A rule finds something in a row, and then acts or, under rules version 1, does not.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from aligner_data.errors import FOR_SAVED_RUNS, BadRow, setting

if TYPE_CHECKING:
    from aligner_data.images.image import Image, ImageReader


class ModelFormat(NamedTuple):
    """What reading needs to know of the tokenizer and its template. The defaults are those of `builtin`."""

    has_template: bool = True
    is_chat_model: bool = False
    control_tokens: tuple[str, ...] = ()  # a text that holds one has been through the template
    takes_parts: bool = False  # the template joins a message's text parts by itself


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """How one source's rows are read for one task."""

    act: bool  # false under rules version 1
    ignore: frozenset[str]  # the columns and message keys that are only metadata, in lower case
    has_loss: bool  # some tokens carry loss, so loss flags matter
    model: ModelFormat
    images: "ImageReader | str | None" = None  # or why they cannot be read, or None until a row has one
    image_folder: Path | None = None

    def refuse(self, problem: str, *keys: str) -> None:
        """Makes the row bad if the rules act. `keys` are those that the user could declare to be metadata."""
        if self.act:
            raise BadRow(" ".join(filter(None, [problem, keys and self.how_to_ignore(*keys), FOR_SAVED_RUNS])))

    def refuse_flag(self, problem: str, *keys: str) -> None:
        """Like `refuse`, for a problem that concerns only the loss."""
        if self.has_loss:
            self.refuse(problem, *keys)

    def how_to_ignore(self, *keys: str) -> str:
        """A sentence of advice, which keeps what is ignored already."""
        return f"If that is only metadata, set {setting('data.ignore', [*sorted(self.ignore), *keys])}."


@dataclass(slots=True)
class Findings:
    """What one record says beyond its fields, collected while it is read."""

    rules: Rules
    notes: tuple[str, ...] = ()
    tools: tuple[Any, ...] = ()  # those that stand inside a message
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    asks_loss_on_prompt: bool = False
    read_columns: tuple[str, ...] = ()  # those that were read although the schema has no field for them
    joined_parts: tuple[list[str], ...] = ()  # the texts of each content whose parts got line breaks between them
    images: list["Image"] | None = None  # the distinct ones, if the row has a place for any
    votes: dict[str, int] = field(default_factory=dict)
