"""The row rules in force, and what they find in one record.

A rule finds something in a row, and then acts or, under rules version 1, does not.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from aligner_data.errors import FOR_SAVED_RUNS, BadRow, setting
from aligner_data.reading.records.keys import ROLES
from aligner_data.reading.records.needs import Needs

if TYPE_CHECKING:
    from aligner_data.images.image import Image, ImageReader


class ModelFormat(NamedTuple):
    """What reading needs to know of the tokenizer and its template. The defaults are those of `builtin`."""

    has_template: bool = True
    is_chat_model: bool = False
    control_tokens: tuple[str, ...] = ()  # a text that holds one has been through the template
    takes_parts: bool = False  # the template joins a message's text parts by itself


@dataclass(slots=True, kw_only=True)
class Rules:
    """How one file's rows are read for one task."""

    act: bool  # false under rules version 1
    needs: Needs
    ignore: frozenset[str]  # the columns and message keys that are only metadata, in lower case
    model: ModelFormat
    string_prompts: str | None
    cells_are_strings: bool  # the file is a table, in which a list is JSON and a missing value is empty
    images: "ImageReader | str | None" = None  # or why they cannot be read, or None until a row has one
    image_folder: Path | None = None
    roles: dict[str, str] = field(init=False)  # of each speaker's name

    def __post_init__(self) -> None:
        # A developer stays one, since some templates tell that role from `system`.
        self.roles = ROLES | {"developer": "developer"} if self.act else ROLES

    def refuse(self, problem: str, *keys: str) -> None:
        """Makes the row bad if the rules act. `keys` are those that the user could declare to be metadata."""
        if self.act:
            raise BadRow(f"{problem}{how_to_ignore(keys, self.ignore)} {FOR_SAVED_RUNS}")

    def refuse_flag(self, problem: str, *keys: str) -> None:
        """Like `refuse`, for a problem that matters only if some tokens carry loss."""
        if self.needs.takes != "prompt" and self.needs.label != "scores":
            self.refuse(problem, *keys)


def how_to_ignore(keys: Iterable[str], ignored: Iterable[str]) -> str:
    """A sentence of advice to add to a message, which keeps what is ignored already."""
    return f" If that is only metadata, set {setting('data.ignore', [*sorted(ignored), *keys])}." if keys else ""


class Findings:
    """What one record says beyond its fields, collected while it is read."""

    notes: tuple[str, ...] = ()
    tools: tuple[Any, ...] = ()  # those that stand inside a message
    asks_loss_on_prompt: bool = False
    has_vendors_messages: bool = False
    has_written_out_messages: bool = False
    trains_flagged_reasoning: bool = False  # reasoning that was switched off has joined a reply that was not
    channels: frozenset[str] = frozenset()  # those of its replies
    read_columns: tuple[str, ...] = ()  # those that were read although the schema has no field for them
    joined_parts: tuple[list[str], ...] = ()  # the texts of each content whose parts got line breaks between them
    images: list["Image"] | None = None  # the distinct ones, if the row has a place for any

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.template_kwargs: dict[str, Any] = {}
        self.votes: dict[str, int] = {}
