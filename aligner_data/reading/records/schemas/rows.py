"""Reads each record of one file into an example, with its corrections and its notes."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from aligner_data.errors import BadRow, ConfigError, Dropped
from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.joining import with_system
from aligner_data.reading.records.chat.mistakes import has_unclosed_think, mistakes_in
from aligner_data.reading.records.example import Chat, Example, Plain, Side
from aligner_data.reading.records.labels import LABELS
from aligner_data.reading.records.lookup import folded, key_for
from aligner_data.reading.records.reading import Reading
from aligner_data.reading.records.schemas.build import REPLIES, Builder
from aligner_data.reading.records.schemas.columns import Binding, FileSchema, vendor_fields
from aligner_data.reading.records.schemas.corrections import Corrections, template_kwargs
from aligner_data.reading.records.schemas.unused import notes_on_unused
from aligner_data.reading.records.values import is_empty, parse_json
from aligner_data.reading.records.vendors import bedrock
from aligner_data.reading.records.vendors.interface import VendorSchema, columns_of, holds_objects

_KEY_SETS_FOR_THE_QUICK_PATH = 256
# Where these hold strings, there is nothing to correct.
_TEXT_FIELDS = frozenset({"prompt", "instruction", "input", "text", *REPLIES})
_MESSAGE_KEY = r"""["'](?:role|from|content|value)["']\s*:"""
_WRITTEN_OUT_MESSAGES = re.compile(rf"\s*\[?\s*\{{\s*{_MESSAGE_KEY}.*?{_MESSAGE_KEY}", re.DOTALL | re.IGNORECASE)
_ROLE_OR_ITEM = re.compile(r'"role":\s*"(system|user|assistant)"|"type":\s*"function_call"')
_SCORES = re.compile(r"(?![01]\.0$)-?\d+\.\d+|\[(?=\D*\d)([-+\d\s.,e]|nan|none|null)+\]")


@dataclass(frozen=True, slots=True)
class Defaults:
    """What a source gives to the chats that have none of their own."""

    system: str | None = None
    tools: list[dict[str, Any]] | None = None


class RowReader:
    """Reads the records of one file for one task.

    Args:
        schema: The file's schema.
        reading: What the task takes.
        string_prompts: The config's value.
        cells_are_strings: The file is a table, in which a list is written as JSON and a missing value is empty.
        defaults: The source's system prompt and tools.
    """

    def __init__(
        self, schema: FileSchema, reading: Reading, *, string_prompts: str, cells_are_strings: bool, defaults: Defaults
    ) -> None:
        self.schema = schema
        # The sets of keys that were seen and that `quick_example` can take, each with its binding.
        self.plain_chats: dict[tuple[str, ...], Binding] = {}
        self._label = LABELS.get(reading.takes)
        self._builder = Builder("reply" if self._label else reading.takes, string_prompts)
        self._cells_are_strings = cells_are_strings
        self._defaults = defaults if defaults.system or defaults.tools else None

    def example(self, row: Mapping[str, Any]) -> Example:
        """The record's example, with the columns that the schema did not use as its extras.

        Raises:
            BadRow: The record is malformed.
            Dropped: It has nothing to learn.
            ConfigError: The source's keys do not fit it.
            DataError: It shows that the file can be read in several ways.
        """
        binding = self.schema.bind(row)
        if binding.plain_chat_key and not self._defaults and len(self.plain_chats) < _KEY_SETS_FOR_THE_QUICK_PATH:
            self.plain_chats[tuple(row)] = binding
        found: list[str] = []
        fields = self._fields(row, binding, self.schema.vendor, found)
        example = self._corrected(fields, row, binding, found)
        side = example.sides[0]
        read_columns: Collection[str] = ()
        if isinstance(side, Chat):
            read_columns = binding.settings.values()
            if self._builder.takes == "reply" and side.messages[-1]["role"] != "assistant":
                _refuse_reply_column(row, binding)
        if self._label:
            example.values = self._label.read(row[str(binding.label_key)], side)
            if example.uncorrected:
                example.uncorrected.values = example.values
        elif self._builder.takes == "reply" and (binding.label_key or binding.preference_key):
            found += self._notes_on_label(row, binding)
        rival = self._rival(row, binding, example) if binding.rivals else None
        if rival:
            columns = ", ".join(column for column in rival.columns if key_for(column, row) is not None)
            found.append(f"{notes.OTHER_SCHEMA}: {rival.name} ({columns})")
        if self._defaults:
            example = self._with_defaults(example, self._defaults, found)
        if binding.suspects:
            read_by_rival = rival.columns if rival else ()
            watched = [
                each
                for each in binding.suspects
                if each[0] not in read_columns and folded(each[0]) not in read_by_rival
            ]
            found += notes_on_unused(row, watched, example.sides[0])
        for side in example.sides:
            if isinstance(side, Chat):
                found += mistakes_in(side)
            elif isinstance(side, Plain) and side.prompt and has_unclosed_think(side.completion):
                found.append(notes.UNCLOSED_THINK)
        if found:
            example.notes = tuple(dict.fromkeys([*found, *example.notes]))
        example.unused_columns = binding.unused_columns
        if read_columns:
            example.unused_columns = tuple(key for key in binding.unused_columns if key not in read_columns)
        return example

    def _fields(
        self, row: Mapping[str, Any], binding: Binding, vendor: VendorSchema | None, found: list[str]
    ) -> dict[str, Any]:
        fields = binding.fields_of(row)
        if vendor:
            own = {field: value for field, value in fields.items() if field not in binding.required}
            fields = own | vendor_fields(row, vendor, found)
            if self._builder.takes == "prompt":
                fields.pop("completion", None)
        for field in ("prompt", *REPLIES):
            if isinstance(value := fields.get(field), str):
                if self._cells_are_strings and field == "prompt" and not value:
                    raise BadRow("the prompt is empty.")  # a table has no other way to leave a value out
                if "{" not in value:
                    continue
                starts_as_messages = bool(_WRITTEN_OUT_MESSAGES.match(value))
                has_messages = starts_as_messages or (holds_objects(value) and _ROLE_OR_ITEM.search(value))
                if (vendor and has_messages) or (self._cells_are_strings and starts_as_messages):
                    fields[field] = parse_json(value, f"the {field} cell")
                elif has_messages:
                    found.append(notes.MESSAGES_IN_A_STRING)
        return fields

    def _corrected(self, fields: dict[str, Any], row: Mapping[str, Any], binding: Binding, found: list[str]) -> Example:
        """The example with all corrections. If they fail on a record that the release read, it is untranslated."""
        if not binding.settings and fields.keys() <= _TEXT_FIELDS and {*map(type, fields.values())} == {str}:
            return self._build(fields, row, binding)
        corrections, settings, example = Corrections(), binding.settings, None
        try:
            tool_config = row[settings[bedrock.TOOLS_COLUMN]] if bedrock.TOOLS_COLUMN in settings else None
            example = self._build(corrections.apply(fields, tool_config), row, binding)
        except (BadRow, ConfigError) as error:
            if not (uncorrected := self._uncorrected(fields, row, binding)):
                raise error from None
        else:
            uncorrected = self._uncorrected(fields, row, binding) if corrections.changed else example
        if example is None or (corrections.trains_flagged_reasoning and uncorrected):
            corrections = Corrections(translates=False)
            example = self._build(corrections.apply(fields), row, binding)
            found.append(notes.NOT_TRANSLATED)
        if corrections.changed:
            example.uncorrected = uncorrected
        found += corrections.findings.notes
        kwargs: dict[str, Any] = {}
        if isinstance(example.sides[0], Chat) and (settings or corrections.findings.template_kwargs):
            kwargs = corrections.findings.template_kwargs | template_kwargs(row, settings, found)
            if kwargs:
                chats = [side for side in example.sides if isinstance(side, Chat)]
                example.sides = tuple(replace(chat, template_kwargs=kwargs) for chat in chats)
        is_as_released = not (self._label or self._defaults or self.schema.vendor)
        if (corrections.changed or kwargs) and uncorrected and is_as_released:
            example.fallbacks = partial(self._fallbacks, fields, row, binding)
        return example

    def _fallbacks(self, fields: dict[str, Any], row: Mapping[str, Any], binding: Binding) -> list[Example]:
        """The record untranslated: with all its loss flags, and then with only those on whole messages."""
        sides = self._build(Corrections(translates=False).apply(fields), row, binding).sides
        whole = tuple(replace(side, untrained_ranges=None) if isinstance(side, Chat) else side for side in sides)
        return [Example(each, notes=(notes.NOT_RENDERED,)) for each in (sides, whole)]

    def _uncorrected(self, fields: dict[str, Any], row: Mapping[str, Any], binding: Binding) -> Example | None:
        """The record as the first release read it, or None if that gave no example."""
        try:
            return None if self.schema.vendor else self._build(fields, row, binding)
        except (BadRow, Dropped, ConfigError):
            return None

    def _build(self, fields: dict[str, Any], row: Mapping[str, Any], binding: Binding) -> Example:
        is_question = "prompt" in binding.required and binding.required["prompt"].name == "question"
        example = self._builder.example(fields, {key: row[key] for key in binding.extra_keys}, is_question)
        if notes.CONTEXT_LEFT_OUT in example.notes:
            example.extras |= {key: row[key] for _, key in binding.optional}
        return example

    def _notes_on_label(self, row: Mapping[str, Any], binding: Binding) -> list[str]:
        """For a task that reads no label, whether the record's label says that it is not for imitating."""
        label = folded(row[binding.label_key]) if binding.label_key else ""
        if label in self.schema.false_labels or (
            binding.preference_key and folded(row[binding.preference_key]) == "rejected"
        ):
            return [notes.FALSE_LABEL]
        return [notes.SCORED] if self.schema.name != "tokens" and _SCORES.fullmatch(label) else []

    def _rival(self, row: Mapping[str, Any], binding: Binding, example: Example) -> VendorSchema | None:
        """A vendor's schema that the record fits too, and under which the model would see something else."""
        columns = columns_of(row)
        for rival in (each for each in binding.rivals if each.fits(columns)):
            with suppress(BadRow, Dropped, ConfigError):
                other = self._builder.example(Corrections().apply(self._fields(row, binding, rival, [])), {})
                if [*map(_shown, other.sides)] != [*map(_shown, example.sides)]:
                    return rival
        return None

    def _with_defaults(self, example: Example, defaults: Defaults, found: list[str]) -> Example:
        """The example with the source's system prompt and tools, which are no part of its stored hashes."""
        if self.schema.name == "tokens" or (self.schema.name == "text" and self._builder.takes != "prompt"):
            raise ConfigError(
                f"the source has a system prompt or tools, but rows of the schema {self.schema.name} get no chat "
                "template that could write them. Remove these keys from the source."
            )
        sides = []
        for side in example.sides:
            if isinstance(side, Chat):
                if defaults.system and all(message["role"] != "system" for message in side.messages):
                    side = with_system(defaults.system, side)
                side = replace(side, tools=side.tools or defaults.tools)
            else:
                found.append(self._builder.context_left_out("the source has a system prompt or tools for the row"))
            sides.append(side)
        return replace(example, sides=tuple(sides), uncorrected=example.uncorrected or example)


def _shown(side: Side) -> Any:
    """What a model sees of a side."""
    return (side.messages, side.tools) if isinstance(side, Chat) else side if isinstance(side, Plain) else None


def _refuse_reply_column(row: Mapping[str, Any], binding: Binding) -> None:
    conversation = binding.required.get("messages") or binding.required.get("conversations")
    for key in binding.reply_keys:
        if conversation and "chosen" not in binding.required and not is_empty(row[key]):
            raise BadRow(
                f'the conversation ends without a reply, and the column "{key}" would not be trained on. '
                f"To make it the reply, set data.columns.prompt={conversation.key} data.columns.completion={key}."
            )
