"""Reads each record of one file: it is translated into the usual form, and then built into an example."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from aligner_data.errors import FOR_SAVED_RUNS, BadRow, ConfigError, Dropped, setting, show
from aligner_data.reading.records import notes
from aligner_data.reading.records.building.builder import Builder
from aligner_data.reading.records.building.prompts import StringPrompts
from aligner_data.reading.records.chat.joining import with_system
from aligner_data.reading.records.chat.keys import SYSTEM_ROLES
from aligner_data.reading.records.example import Chat, Example, Plain, Side
from aligner_data.reading.records.labels import LABELS, judgement
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.needs import Needs
from aligner_data.reading.records.repairs import repaired
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.schemas.columns import NAMES
from aligner_data.reading.records.schemas.detection import FileSchema
from aligner_data.reading.records.translate import Translator
from aligner_data.reading.records.unread.adopted import adopt, with_reasoning_column
from aligner_data.reading.records.unread.looks import look_at_unread
from aligner_data.reading.records.unread.pictures import adopt_images
from aligner_data.reading.records.unread.verdicts import vote_on_label
from aligner_data.reading.records.values import is_empty
from aligner_data.reading.records.vendors.interface import Fields

_LIKELY_A_REPLY = (*NAMES["completion"], "reply", "target")
_CONVERSATIONS = ("messages", "conversations")


class Defaults(NamedTuple):
    """What a source gives to the chats that have none of their own."""

    system: str | None = None
    tools: list[dict[str, Any]] | None = None


class RowReader:
    """Reads the records of one file for one task. In a table, `cells_are_strings`."""

    def __init__(
        self,
        schema: FileSchema,
        needs: Needs,
        rules: Rules,
        *,
        string_prompts: str | None,
        cells_are_strings: bool,
        defaults: Defaults,
    ) -> None:
        self.schema, self.rules, self.takes = schema, rules, needs.takes
        self.label = LABELS.get(needs.takes)
        self._imitated = "all" if self.takes in ("reply", "pair") else None
        self.defaults = defaults if any(defaults) else None
        self.translator = Translator(rules, cells_are_strings=cells_are_strings)
        self._strings = StringPrompts(string_prompts, rules)
        self._builder = Builder("reply" if self.label else needs.takes, self._strings, rules)

    def examples(self, row: Mapping[str, Any]) -> list[Example | Dropped]:
        """The record's example, or several if it ranks more than two replies. Unread columns are its extras.

        Raises `BadRow` for a malformed record, `Dropped` for one with nothing to learn, `ConfigError` if the source's
        keys do not fit it, and `DataError` if it shows that the file can be read in several ways.
        """
        binding = self.schema.bind(row)
        if binding.rivals and self.rules.act:
            binding = self._winner(row, binding)
        fields = binding.fields_of(row)
        if binding.vendor:
            if self.takes == "prompt":
                fields.pop("completion", None)
            others = fields.pop("all_rejected", [])
            if self.takes == "pair" and self.rules.act and len(others) > 1:
                return [self.example(fields | {"rejected": other}, row, binding) for other in others]
        return [self.example(fields, row, binding)]

    def example(self, fields: Fields, row: Mapping[str, Any], binding: Binding) -> Example:
        """The example that these fields of the record mean."""
        found = Findings(self.rules)
        usual = self.translator.translate(fields, row, binding, found)
        return self.finish(self.build(usual, row, binding, found), usual, row, binding, found)

    def build(self, usual: Fields, row: Mapping[str, Any], binding: Binding, found: Findings) -> Example:
        """The sequences and the extras, from fields in the usual form."""
        if binding.watched and self.rules.act:
            adopt(usual, row, binding, found)
        extras = {key: row[key] for key in binding.extra_keys} if binding.extra_keys else {}
        sides = self._builder.sides(usual, extras, found, binding.is_question)
        if found.notes and notes.CONTEXT_LEFT_OUT in found.notes:
            extras |= {key: row[key] for _, key in binding.optional}
        return Example(sides, extras)

    def finish(
        self, example: Example, usual: Fields, row: Mapping[str, Any], binding: Binding, found: Findings
    ) -> Example:
        """Adds the label, the source's defaults and what was found, and lets the remaining row rules act."""
        if found.images is not None or binding.watched or "images" in usual:
            adopt_images(example, row, binding, found)
        first, rules = example.sides[0], self.rules
        if binding.unread and type(first) is Chat and first.messages[-1]["role"] != "assistant":
            self._refuse_reply_column(row, binding)
        if binding.watched and rules.act:
            if type(first) is Chat:
                with_reasoning_column(first, row, binding, found)
            is_whole_chat = any(type(usual.get(field)) is Chat for field in ("prompt", *_CONVERSATIONS))
            look_at_unread(row, binding, first, is_whole_chat, found)
        if binding.label_key is not None:
            self._read_label(example, row[binding.label_key], binding.label_key, found)
        if found.template_kwargs or found.asks_loss_on_prompt:
            asks = found.asks_loss_on_prompt and rules.act and self.takes == "reply"
            for side in example.sides:
                if type(side) is Chat:
                    side.template_kwargs, side.asks_loss_on_prompt = found.template_kwargs or None, asks
        if found.joined_parts and type(first) is Chat and not first.images:
            example.hashed_prompt = _first_question(first, found.joined_parts)
        if self.defaults:
            example.own_sides = self._repaired(example.sides, example.values, Findings(rules))
            example.sides = tuple(self._with_defaults(side, self.defaults, found) for side in example.sides)
        example.sides = self._repaired(example.sides, example.values, found)
        example.notes, example.votes, example.unused_columns = found.notes, found.votes, binding.unused_columns
        if found.read_columns or (binding.settings and type(first) is Chat):
            read = {*found.read_columns, *binding.settings.values()}
            example.unused_columns = tuple(key for key in binding.unused_columns if key not in read)
        return example

    def _repaired(self, sides: tuple[Side, ...], values: dict[str, Any], found: Findings) -> tuple[Side, ...]:
        first = repaired(sides[0], found, "last" if values and values.get("desirable") else self._imitated)
        return (first,) if len(sides) == 1 else (first, repaired(sides[1], found, None))

    def _read_label(self, example: Example, label: Any, key: str, found: Findings) -> None:
        side = example.sides[0]
        if self.label:
            example.values = self.label.read(label, side)
        elif self.takes == "reply" and self.rules.act and self.schema.names_label:
            try:
                is_good = judgement.read(label, side)["desirable"]
            except BadRow as error:
                raise BadRow(f"{error} Here data.columns.label keeps the good rows. {FOR_SAVED_RUNS}") from None
            if not is_good:
                raise Dropped("false_label")
            found.read_columns += (key,)
        elif self.takes == "reply" and self.rules.act and not is_empty(label):
            vote_on_label(found, key, label, side)

    def _winner(self, row: Mapping[str, Any], binding: Binding) -> Binding:
        """A vendor's schema that fits wins over the general one, unless the user has named that one's columns."""
        for rival in binding.rivals:
            if not (vendor := rival.vendor) or not vendor.fits(rival.vendors_columns(row)):
                continue
            try:
                shown = self._shown(row, rival)
            except (BadRow, Dropped, ConfigError):
                if vendor.is_unmistakable and not self.schema.names_fields:
                    return rival
                continue
            if self.takes not in ("prompt", "pair") and shown[0][0][-1]["role"] != "assistant":
                continue
            if not self.schema.names_fields:
                return rival
            if shown != self._shown(row, binding):
                raise ConfigError(
                    f"the row has the columns of the schema {vendor.name}, which reads it otherwise than data.columns "
                    f"does. Set {setting('data.schema', vendor.name)} in place of data.columns, or keep your reading "
                    f"with {setting('data.schema', binding.schema)}. {FOR_SAVED_RUNS}"
                )
        return binding

    def _shown(self, row: Mapping[str, Any], binding: Binding) -> list[Any]:
        """What a model would see of each side under this binding."""
        fields, found = binding.fields_of(row), Findings(self.rules)
        if self.takes == "prompt":
            fields.pop("completion", None)
        sides = self.build(self.translator.translate(fields, row, binding, found), row, binding, found).sides
        return [(side.messages, side.tools) if isinstance(side, Chat) else ([{"role": ""}], side) for side in sides]

    def _with_defaults(self, side: Side, defaults: Defaults, found: Findings) -> Side:
        if isinstance(side, Chat):
            if defaults.system and all(message["role"] not in SYSTEM_ROLES for message in side.messages):
                side = with_system(defaults.system, side)
            return replace(side, tools=side.tools or defaults.tools)
        if not (isinstance(side, Plain) and (self.schema.name != "text" or self.takes == "prompt")):
            raise ConfigError(
                f"the source has a system prompt or tools, but rows of the schema {self.schema.name} get no chat "
                "template that could write them. Remove these keys from the source."
            )
        found.notes += (self._strings.context_left_out("the source has a system prompt or tools for the row"),)
        return side

    def _refuse_reply_column(self, row: Mapping[str, Any], binding: Binding) -> None:
        conversation = next((binding.required[field] for field in _CONVERSATIONS if field in binding.required), None)
        if not conversation or "chosen" in binding.required or not (self.label or self.takes == "reply"):
            return
        for key in binding.unread:
            if folded(key) in _LIKELY_A_REPLY and not is_empty(row[key]):
                columns = [setting("data.columns.prompt", conversation.key), setting("data.columns.completion", key)]
                raise BadRow(
                    f"the conversation ends without a reply, and the column {show(key)} would not be trained on. "
                    f"To make it the reply, set {' '.join(columns)}."
                )


def _first_question(chat: Chat, joined_parts: tuple[list[str], ...]) -> str | None:
    """The first user turn with nothing between its parts, so that its hash is the same for every template."""
    question = next((message["content"] for message in chat.messages if message["role"] == "user"), None)
    for texts in joined_parts if question else ():
        if question.endswith(joined := "\n".join(texts)):
            return question.removesuffix(joined) + "".join(texts)
    return None
