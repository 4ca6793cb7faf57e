"""Reads what the first release passed over or refused: vendors' messages and tools, and more loss flags.

A record's hashes are a stored format, and are those of the record without these corrections. So `Corrections` only
hands back other fields and says whether they differ, and the caller can build the example from either.
"""

from collections.abc import Mapping
from typing import Any

from aligner_data.errors import BadRow
from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.common import common_function
from aligner_data.reading.records.chat.flags import follow_flags, note_if_off
from aligner_data.reading.records.chat.keys import ignored_keys
from aligner_data.reading.records.chat.messages import Turn, content_parts, read_messages, read_turn
from aligner_data.reading.records.chat.tools import plain_json
from aligner_data.reading.records.example import Chat
from aligner_data.reading.records.schemas.prompts import is_messages
from aligner_data.reading.records.values import as_flag, as_list, as_object, by_lower_case_keys, is_empty
from aligner_data.reading.records.vendors import MESSAGE_TRANSLATORS, TOOL_TRANSLATORS, bedrock
from aligner_data.reading.records.vendors.interface import Fields, Findings, holds_objects, parts_of

_CONVERSATIONS = ("messages", "conversations")
_BARE_MESSAGES = ({"role", "content"}, {"from", "value"})
_TEXT_OR_MESSAGES = {
    "prompt": "the prompt",
    "completion": "the completion",
    "chosen": "the chosen side",
    "rejected": "the rejected side",
}


class Corrections:
    """The corrections of one record.

    Args:
        translates: Whether to translate what vendors write. Without that, only the loss flags are corrected.

    Attributes:
        findings: The notes on its messages, and what they say about the whole chat.
        changed: Whether the fields that `apply` gave mean something else than those that it took.
        trains_flagged_reasoning: Whether reasoning that was switched off has joined a reply that carries loss.
    """

    def __init__(self, translates: bool = True) -> None:
        self._translates = translates
        self.findings = Findings()
        self.changed = self.trains_flagged_reasoning = False
        self._is_translated = self._follows_untrained_reasoning = False

    def apply(self, fields: dict[str, Any], tool_config: Any = None) -> dict[str, Any]:
        """The fields, with each conversation read into a `Chat`, and the tools and system prompt in the usual form.

        Args:
            fields: A record's values by field.
            tool_config: Its `toolConfig` column, which Bedrock's rows have in place of tools.

        Raises:
            BadRow: A message or a tool is malformed.
        """
        corrected = dict(fields)
        for field, value in fields.items():
            if field in _CONVERSATIONS and "prompt" not in fields:  # beside a prompt, it repeats the chosen side
                corrected[field] = self._chat(value, "the conversation")
            elif field in _TEXT_OR_MESSAGES and is_messages(value):
                corrected[field] = self._chat(value, _TEXT_OR_MESSAGES[field])
            elif not self._translates:
                continue
            elif field == "history" and holds_objects(value):
                corrected[field] = self._chat(value, "the history")
            elif field == "system" and (parts := _system_blocks(value)):
                self.changed = True
                blocks = [part for part in parts if "cachepoint" not in part]
                corrected[field] = content_parts(blocks, "the system prompt")[0]
        if not self._translates:
            return corrected
        tools = as_list(fields["tools"], "the tools") if "tools" in fields else []
        if not tools and (self.findings.tools or not is_empty(tool_config)):
            tools = self.findings.tools or self._tools_of_config(tool_config)
            self.changed |= bool(tools)
        if tools:
            corrected["tools"] = [each for tool in tools for each in self._tools(tool)]
        return corrected

    def _tools_of_config(self, tool_config: Any) -> list[Any]:
        try:
            return bedrock.tools_of_column(tool_config)
        except BadRow:
            self.findings.notes.append(notes.NOT_TRANSLATED)
            return []

    def _tools(self, tool: Any) -> list[Any]:
        if common_function(tool):
            return [tool]
        if isinstance(tool, Mapping) or (isinstance(tool, str) and tool.lstrip().startswith("{")):
            fields = by_lower_case_keys(as_object(tool, "a tool"))
            for translate in TOOL_TRANSLATORS:
                if (translated := translate(fields)) is not None:
                    self.changed = True
                    return translated
        return [tool]

    def _chat(self, value: Any, what: str) -> Chat:
        chat = read_messages(value, what, self._turns)
        if self._is_translated:
            # Vendors tie a result to its call by the id alone, and many templates print the tool's name.
            names: dict[str, str] = {}
            for message in chat.messages:
                names |= {
                    call["id"]: call["function"]["name"] for call in message.get("tool_calls", ()) if "id" in call
                }
                if message.get("tool_call_id") in names:
                    message.setdefault("name", names[message["tool_call_id"]])
        return chat

    def _turns(self, fields: Fields, where: str) -> list[Turn]:
        if fields.keys() in _BARE_MESSAGES and isinstance(fields.get("content", fields.get("value")), str):
            return [read_turn(fields, where)]
        for translate in MESSAGE_TRANSLATORS if self._translates else ():
            if (messages := translate(fields, where, self.findings)) is not None:
                self.changed = self._is_translated = True
                return [self._turn(by_lower_case_keys(message), where, True) for message in messages]
        return [self._turn(fields, where, False)]

    def _turn(self, fields: Fields, where: str, is_translated: bool) -> Turn:
        is_reasoning = is_translated and str(fields.get("role")) == "reasoning"
        turn = read_turn(fields | {"role": "assistant"} if is_reasoning else fields, where)
        role, was_trained = turn.message["role"], turn.trained
        parts = parts_of(fields.get("content", fields.get("value")))
        is_data = role == "tool" and not all(str(part.get("type")).endswith("text") for part in parts)
        if (
            is_data
            or (role == "tool" and isinstance(fields.get("content", fields.get("value")), Mapping))
            or turn.piece
        ):
            parts = []
        follow_flags(turn, fields, parts, self.findings.notes)
        for call in parts_of(fields.get("tool_calls")) if turn.trained else ():
            note_if_off(call, self.findings.notes)
        self.findings.notes += ignored_keys(role, fields, parts)
        self.changed |= turn.trained != was_trained or bool(turn.untrained_ranges)
        if self._follows_untrained_reasoning and turn.trained and role == "assistant":
            self.trains_flagged_reasoning = True
            self.findings.notes.append(notes.about(notes.UNFOLLOWED_FLAG, "weight"))
        self._follows_untrained_reasoning = is_reasoning and not turn.trained
        if is_reasoning:
            turn.piece = "reasoning"
        return turn


def _system_blocks(value: Any) -> list[Fields]:
    """The blocks of a system prompt that is no string, or that is a list of them written as JSON, as in a table."""
    if not isinstance(value, str):
        return [block for part in parts_of(value) for block in parts_of(part.get("parts")) or [part]]
    try:
        parts = parts_of(as_list(value, "the system prompt")) if holds_objects(value) else []
    except BadRow:
        return []
    return parts if all(part.keys() <= {"type", "text", "cache_control", "cachepoint"} for part in parts) else []


def template_kwargs(row: Mapping[str, Any], settings: Mapping[str, str], found: list[str]) -> dict[str, Any]:
    """A record's own arguments for the chat template.

    Args:
        row: The record.
        settings: The keys of its `chat_template_kwargs` and `enable_thinking` columns, by those names.
        found: Takes a note if a column's value is of the wrong kind.
    """
    kwargs: dict[str, Any] = {}
    for name in ("enable_thinking", "chat_template_kwargs"):
        if name not in settings or is_empty(value := row[settings[name]]):
            continue
        try:
            if name == "chat_template_kwargs":
                given = plain_json(as_object(value, name), name)
                kwargs |= {str(key): item for key, item in given.items() if item is not None}
            elif (flag := as_flag(value)) is not None:
                kwargs[name] = flag
            else:
                found.append(notes.BAD_TEMPLATE_KWARGS)
        except BadRow:
            found.append(notes.BAD_TEMPLATE_KWARGS)
    return kwargs
