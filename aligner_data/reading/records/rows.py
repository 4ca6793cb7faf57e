"""Reads each record of one file: it is translated into the usual form, and then built into an example."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

from aligner_data.errors import FOR_SAVED_RUNS, BadRow, ConfigError, Dropped, setting, show
from aligner_data.reading.records import notes
from aligner_data.reading.records.building.builder import build_sides
from aligner_data.reading.records.building.prompts import leave_out_context
from aligner_data.reading.records.chat.joining import with_system
from aligner_data.reading.records.chat.tools import is_usual_tool, plain_json
from aligner_data.reading.records.conversations import usual_message
from aligner_data.reading.records.example import Chat, Example, Plain, Side
from aligner_data.reading.records.groups import group_of
from aligner_data.reading.records.images import adopt_images
from aligner_data.reading.records.keys import SYSTEM_ROLES
from aligner_data.reading.records.labels import is_desirable, read_scores
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.repairs import repaired
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.schemas.columns import CONVERSATIONS, NAMES
from aligner_data.reading.records.schemas.detection import FileSchema
from aligner_data.reading.records.translate import template_kwargs, translate
from aligner_data.reading.records.unread.adopted import adopt, adopt_reasoning
from aligner_data.reading.records.unread.looks import look_at_unread
from aligner_data.reading.records.unread.verdicts import vote_on_label
from aligner_data.reading.records.values import Fields, is_empty

Row = Mapping[str, Any]
_LIKELY_A_REPLY = (*NAMES["completion"], "reply", "target")


class Defaults(NamedTuple):
    """What a source gives to the chats that have none of their own."""

    system: str | None = None
    tools: list[dict[str, Any]] | None = None


class RowReader:
    """Reads the records of one file for one task. `group_column` is the column that `hold_out_by` names, if any."""

    def __init__(self, schema: FileSchema, rules: Rules, defaults: Defaults, group_column: str | None) -> None:
        self.schema, self.rules, self.needs, self._group_column = schema, rules, rules.needs, group_column
        self.defaults = defaults if any(defaults) else None
        self._imitated = None if self.needs.label or self.needs.takes == "prompt" else "all"
        self._adds_nothing = self.needs.imitates and not (self.defaults or group_column)

    def examples(self, row: Row) -> list[Example | Dropped]:
        """The record's example, or several if it ranks more than two replies. Unread columns are its extras.

        Raises `BadRow` for a malformed record, `Dropped` for one with nothing to learn, `ConfigError` if the source's
        keys do not fit it, and `DataError` if it shows that the file can be read in several ways.
        """
        binding = self.schema.bind(row)
        if binding.only_chat and self._adds_nothing and (example := self._usual_chat(row, binding)):
            return [example]
        if binding.rivals and self.rules.act:
            binding = self._winner(row, binding)
        fields = binding.fields_of(row, self.needs.takes)
        if "all_rejected" in fields and self.needs.takes == "pair" and self.rules.act:
            return [self.example(fields | {"rejected": other}, row, binding) for other in fields["all_rejected"]]
        return [self.example(fields, row, binding)]

    def _usual_chat(self, row: Row, binding: Binding) -> Example | None:
        """Most rows are in the usual form already, and are spared the steps that have nothing to do."""
        entries, tools = row[binding.only_chat], row[binding.optional[0][1]] if binding.optional else []
        if type(entries) is not list or type(tools) is not list or (tools and not all(map(is_usual_tool, tools))):
            return None
        messages: list[Any] = [*map(usual_message, entries, repeat(self.rules))]
        if not (messages and all(messages) and messages[-1]["role"] == "assistant"):
            return None
        found = Findings(self.rules)
        extras = {key: row[key] for key in binding.extra_keys} if binding.extra_keys else {}
        side = repaired(Chat(messages, plain_json(tools, "the tools") if tools else None), found, "all")
        return Example((side,), extras, found.notes, {}, binding.unused_columns)

    def example(self, fields: Fields, row: Row, binding: Binding) -> Example:
        """The example that these fields of the record mean."""
        found = Findings(self.rules)
        try:
            usual = translate(fields, row, binding, found)
            return self.finish(self.build(usual, row, binding, found), usual, row, binding, found)
        except BadRow as error:
            # Rules version 1 does without these, or falls back to the row as it is written.
            is_translated = found.has_vendors_messages or found.has_written_out_messages or found.read_columns
            if (is_translated or binding.schema != self.schema.name) and not str(error).endswith(FOR_SAVED_RUNS):
                raise BadRow(f"{error} {FOR_SAVED_RUNS}") from None
            raise

    def build(self, usual: Fields, row: Row, binding: Binding, found: Findings) -> Example:
        """The sequences and the extras, from fields in the usual form."""
        if binding.watched and self.rules.act:
            adopt(usual, row, binding, found)
        extras = {key: row[key] for key in binding.extra_keys} if binding.extra_keys else {}
        is_question = "prompt" in binding.required and binding.required["prompt"].name == "question"
        sides = build_sides(usual, extras, is_question, found)
        if notes.CONTEXT_LEFT_OUT in found.notes:
            extras |= {key: row[key] for _, key in binding.optional}
        return Example(sides, extras)

    def finish(self, example: Example, usual: Fields, row: Row, binding: Binding, found: Findings) -> Example:
        """Adds the label, the source's defaults and what was found, and lets the remaining row rules act."""
        if found.images is not None or binding.watched or "images" in usual:
            adopt_images(example, row, binding, found)
        first = example.sides[0]
        if type(first) is Chat:
            self._finish_chats(example, first, row, binding, found)
        if binding.watched and self.rules.act:
            look_at_unread(row, binding, usual, first, found)
        if binding.label_key is not None:
            self._read_label(example, row[binding.label_key], binding.label_key, found)
        if self.defaults:
            example.own_sides = self._repaired(example, Findings(self.rules))
            example.sides = tuple(self._with_defaults(side, self.defaults, found) for side in example.sides)
        example.sides = self._repaired(example, found)
        example.notes, example.votes, example.unused_columns = found.notes, found.votes, binding.unused_columns
        if found.read_columns:
            example.unused_columns = tuple(key for key in binding.unused_columns if key not in found.read_columns)
        if self._group_column:
            example.group = group_of(row, self._group_column)
        return example

    def _finish_chats(self, example: Example, first: Chat, row: Row, binding: Binding, found: Findings) -> None:
        if binding.unused_columns and first.messages[-1]["role"] != "assistant" and self.needs.takes == "reply":
            _refuse_reply_column(row, binding)
        if binding.watched and self.rules.act:
            adopt_reasoning(first, row, binding, found)
        if binding.settings:
            found.template_kwargs |= template_kwargs(row, binding.settings, self.rules)
            found.read_columns += (*binding.settings.values(),)
        for side in example.sides if found.template_kwargs or found.asks_loss_on_prompt else ():
            if isinstance(side, Chat):
                side.template_kwargs = found.template_kwargs or None
                side.asks_loss_on_prompt = found.asks_loss_on_prompt and self.rules.act and self.needs.imitates
        if found.joined_parts and not first.images:
            example.hashed_prompt = _first_question(first, found.joined_parts)

    def _repaired(self, example: Example, found: Findings) -> tuple[Side, ...]:
        first = repaired(example.sides[0], found, "last" if example.values.get("desirable") else self._imitated)
        return (first,) if len(example.sides) == 1 else (first, repaired(example.sides[1], found, None))

    def _read_label(self, example: Example, label: Any, key: str, found: Findings) -> None:
        side, has_rules = example.sides[0], self.needs.imitates and self.rules.act
        if self.needs.label == "scores":
            example.values = {"scores": read_scores(label)}
        elif self.needs.label:
            example.values = {"desirable": is_desirable(label, side)}
        elif has_rules and self.schema.names_label:
            found.read_columns += (key,)
            if not is_desirable(label, side):
                raise Dropped("false_label")
        elif has_rules and not is_empty(label):
            vote_on_label(found, key, label, side)

    def _winner(self, row: Row, binding: Binding) -> Binding:
        """A vendor's schema that fits wins over the general one, unless the user has named that one's columns."""
        for rival in binding.rivals:
            try:
                shown = self._shown(row, rival)
            except (BadRow, Dropped, ConfigError):
                if rival.is_unmistakable(row) and not self.schema.names_fields:
                    return rival
                continue
            if self.needs.takes == "reply" and shown[0][0][-1]["role"] != "assistant":
                continue
            if not self.schema.names_fields:
                return rival
            if shown != self._shown(row, binding):
                raise ConfigError(
                    f"the row has the columns of the schema {rival.schema}, which reads it otherwise than data.columns "
                    f"does. Set data.schema={rival.schema} in place of data.columns, or keep your reading with "
                    f"data.schema={binding.schema}. {FOR_SAVED_RUNS}"
                )
        return binding

    def _shown(self, row: Row, binding: Binding) -> list[Any]:
        """What a model would see of each side under this binding."""
        fields, found = binding.fields_of(row, self.needs.takes), Findings(self.rules)
        sides = self.build(translate(fields, row, binding, found), row, binding, found).sides
        return [(side.messages, side.tools) if isinstance(side, Chat) else ([{"role": ""}], side) for side in sides]

    def _with_defaults(self, side: Side, defaults: Defaults, found: Findings) -> Side:
        if isinstance(side, Chat):
            if defaults.system and all(message["role"] not in SYSTEM_ROLES for message in side.messages):
                side = with_system(defaults.system, side)
            return replace(side, tools=side.tools or defaults.tools)
        if not (isinstance(side, Plain) and (self.schema.name != "text" or self.needs.takes == "prompt")):
            raise ConfigError(
                f"the source has a system prompt or tools, but rows of the schema {self.schema.name} get no chat "
                "template that could write them. Remove these keys from the source."
            )
        leave_out_context("the source has a system prompt or tools for the row", found)
        return side


def _refuse_reply_column(row: Row, binding: Binding) -> None:
    conversation = next(filter(None, map(binding.required.get, CONVERSATIONS)), None)
    for key in binding.unused_columns:
        is_reply = folded(key) in _LIKELY_A_REPLY and key not in binding.ignored and not is_empty(row[key])
        if conversation and is_reply and "chosen" not in binding.required:
            columns = [setting("data.columns.prompt", conversation.key), setting("data.columns.completion", key)]
            raise BadRow(
                f"the conversation ends without a reply, and the column {show(key)} would not be trained on. "
                f"To make it the reply, set {' '.join(columns)}."
            )


def _first_question(chat: Chat, joined_parts: tuple[list[str], ...]) -> str | None:
    """The first user turn with nothing between its parts, so that its hash is the same for every template."""
    question = next((message["content"] for message in chat.messages if message["role"] == "user"), "")
    for texts in joined_parts:
        if question.endswith(joined := "\n".join(texts)):
            return question.removesuffix(joined) + "".join(texts)
    return None
