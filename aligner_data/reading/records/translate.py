"""The first step of reading: a record's columns become fields in the usual form, whichever vendor wrote them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.chat.keys import CALL_ROLES, ROLES
from aligner_data.reading.records.chat.messages import content_parts
from aligner_data.reading.records.chat.tools import plain_json
from aligner_data.reading.records.conversations import ConversationReader
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.values import (
    as_flag,
    as_list,
    as_object,
    by_lower_case_keys,
    is_empty,
    parse_json,
    parts_of,
    written_out,
)
from aligner_data.reading.records.vendors import TOOL_TRANSLATORS, bedrock
from aligner_data.reading.records.vendors.interface import Fields, holds_objects

_CONVERSATIONS = ("messages", "conversations")
_TEXT_OR_MESSAGES = {
    "prompt": "the prompt",
    "completion": "the completion",
    "chosen": "the chosen side",
    "rejected": "the rejected side",
}
_MESSAGE_KEY = r"""["'](?:role|from|content|value)["']\s*:"""
_STARTS_AS_MESSAGES = re.compile(rf"\s*\[?\s*\{{\s*{_MESSAGE_KEY}.*?{_MESSAGE_KEY}", re.DOTALL | re.IGNORECASE)
_ROLE_OR_ITEM = re.compile(r'"role":\s*"(system|user|assistant)"|"type":\s*"function_call"')
_STARTS_AS_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_SYSTEM_BLOCK_KEYS = {"type", "text", "cache_control", "cachepoint"}


class Translator:
    """Translates the records of one file. In a table, `cells_are_strings`: a list is JSON, and no value is empty."""

    def __init__(self, rules: Rules, *, cells_are_strings: bool) -> None:
        self.conversations = ConversationReader(rules)
        self._rules, self.cells_are_strings = rules, cells_are_strings

    def translate(self, fields: Fields, row: Mapping[str, Any], binding: Binding, found: Findings) -> Fields:
        """The fields, with a `Chat` for each list of messages, and the system prompt and the tools as usual."""
        usual = self.with_chats(fields, binding, found)
        if "system" in usual:
            usual["system"] = system_text(usual["system"], found)
        if binding.settings:
            found.template_kwargs |= template_kwargs(row, binding.settings, self._rules)
        if "tools" in usual or found.tools or binding.settings:
            tools = as_list(usual.get("tools", []), "the tools") or list(found.tools)
            if tools := tools or self._tools_of_config(row, binding):
                usual["tools"] = usual_tools(tools)
        return usual

    def with_chats(self, fields: Fields, binding: Binding, found: Findings) -> Fields:
        """The fields, with a `Chat` for each list of messages."""
        usual = {}
        for field, value in fields.items():
            if field in _CONVERSATIONS:
                if "prompt" not in fields:  # beside a prompt, it repeats the chosen side
                    if type(value) is str and self._rules.act:
                        value = written_out(value) or value
                    value = self.conversations.read(value, "the conversation", found)
            elif field in _TEXT_OR_MESSAGES:
                if isinstance(value, str):
                    value = self._cell(field, value, usual.get("prompt"), binding)
                if not isinstance(value, str | bytes) and hasattr(value, "__len__"):
                    value = self.conversations.read(self._messages_of(value, found), _TEXT_OR_MESSAGES[field], found)
            elif field == "text" and isinstance(value, str) and (messages := self._messages_in(value)):
                field, value = (
                    "messages",
                    self.conversations.read(self._messages_of(messages, found), "the text", found),
                )
            elif field == "history":
                value = self.history(value, found)
            usual[field] = value
        return usual

    def history(self, value: Any, found: Findings) -> Any:
        """A history of messages as a `Chat`. One of pairs stays as it is."""
        if self._rules.act and isinstance(value, str):
            value = written_out(value) or value
        is_messages = holds_objects(value) or isinstance(value, Mapping)
        return self.conversations.read(value, "the history", found) if is_messages else value

    def _cell(self, field: str, text: str, prompt: Any, binding: Binding) -> Any:
        """A string that may be a prompt or a reply, or else the messages that are written out in it."""
        if self.cells_are_strings and field == "prompt" and not text:
            raise BadRow("the prompt is empty.")  # a table has no other way to leave a value out
        if "{" not in text:
            return text
        if messages := self._messages_in(text):
            is_asked_for = field == "completion" and isinstance(prompt, str) and _is_another_chat(messages, prompt)
            return text if is_asked_for else messages
        starts_as_messages = _STARTS_AS_MESSAGES.match(text)
        is_vendors = binding.vendor and (starts_as_messages or (holds_objects(text) and _ROLE_OR_ITEM.search(text)))
        if is_vendors or (self.cells_are_strings and starts_as_messages and not (self._rules.act and _goes_on(text))):
            return parse_json(text, f"the {field} cell")  # which fails if a spreadsheet has cut the cell
        return text

    def _messages_in(self, text: str) -> Any:
        """The list of messages that the whole text is, or an object that holds one. Otherwise None."""
        if not (self._rules.act and _STARTS_AS_OBJECTS.match(text)):
            return None
        value = written_out(text)
        entries = value.get("messages") if isinstance(value, dict) and value.keys() <= {"messages", "tools"} else value
        messages = parts_of(entries) if isinstance(entries, list) else []
        return value if messages and all(map(_is_message, messages)) else None

    def _messages_of(self, value: Any, found: Findings) -> Any:
        """The messages of a value that may be a whole request, with `messages` and `tools`."""
        if not (self._rules.act and isinstance(value, Mapping) and "messages" in value and "role" not in value):
            return value
        tools = [] if is_empty(value.get("tools")) else as_list(value["tools"], "the tools")
        if found.tools and tuple(tools) != found.tools:
            raise BadRow("the sides have different tools, so they do not answer one prompt.")
        found.tools = tuple(tools)
        return value["messages"]

    def _tools_of_config(self, row: Mapping[str, Any], binding: Binding) -> list[Any]:
        if (key := binding.settings.get(bedrock.TOOLS_COLUMN)) is None or is_empty(row[key]):
            return []
        try:
            return bedrock.tools_of_column(row[key])
        except BadRow as error:
            self._rules.refuse(str(error), key)
            return []


def _is_message(fields: Fields) -> bool:
    speaker = folded(fields.get("role", fields.get("from")))
    has_text = not fields.keys().isdisjoint(("content", "value", "tool_calls", "function_call", "parts"))
    return has_text and (speaker in ROLES or speaker in CALL_ROLES or speaker == "environment")


def _is_another_chat(messages: Any, prompt: str) -> bool:
    """Whether a completion is a conversation of its own, which the prompt asked the model to write as JSON."""
    entries = parts_of(messages["messages"] if isinstance(messages, dict) else messages)
    opens_as_reply = ROLES.get(folded(entries[0].get("role", entries[0].get("from")))) not in ("system", "user")
    return not opens_as_reply and all(each.get("content", each.get("value")) != prompt for each in entries)


def _goes_on(text: str) -> bool:
    """Whether the text has more after the JSON that it starts with."""
    try:
        return json.JSONDecoder().raw_decode(text := text.strip())[1] < len(text)
    except (ValueError, RecursionError):
        return False


def usual_tools(tools: list[Any]) -> list[Any]:
    """A list of any vendor's tools in the usual spellings."""
    usual = []
    for tool in tools:
        translated = None
        if isinstance(tool, Mapping) or (isinstance(tool, str) and tool.lstrip().startswith("{")):
            fields = by_lower_case_keys(as_object(tool, "a tool"))
            translated = next((each for translate in TOOL_TRANSLATORS if (each := translate(fields)) is not None), None)
        usual += [tool] if translated is None else translated
    return usual


def system_text(value: Any, found: Findings) -> Any:
    """The text of a system prompt that is a list of blocks, perhaps as JSON in a cell. Any other stays as it is."""
    if not isinstance(value, str):
        blocks = [block for part in parts_of(value) for block in parts_of(part.get("parts")) or [part]]
    else:
        try:
            blocks = parts_of(as_list(value, "the system prompt")) if holds_objects(value) else []
        except BadRow:
            return value
        if not all(block.keys() <= _SYSTEM_BLOCK_KEYS for block in blocks):
            return value
    texts = [block for block in blocks if "cachepoint" not in block]
    return content_parts(texts, "the system prompt", found)[0] if blocks else value


def template_kwargs(row: Mapping[str, Any], settings: Mapping[str, str], rules: Rules) -> dict[str, Any]:
    """A record's own arguments for the chat template. `settings` gives the keys of their columns."""
    kwargs: dict[str, Any] = {}
    values = {name: row[key] for name, key in settings.items() if not is_empty(row[key])}
    if rules.act and isinstance(effort := values.get("reasoning_effort"), str | int | float):
        kwargs["reasoning_effort"] = effort
    if (switch := values.get("enable_thinking")) is not None:
        if (flag := as_flag(switch)) is None:
            rules.refuse(f"enable_thinking is {show(switch)}, but must be true or false.", settings["enable_thinking"])
        else:
            kwargs["enable_thinking"] = flag
    if (name := "chat_template_kwargs") in values:
        try:
            given = plain_json(as_object(values[name], name), name)
        except BadRow as error:
            rules.refuse(str(error), settings[name])
            return kwargs
        kwargs |= _checked_kwargs({str(key): item for key, item in given.items() if item is not None}, rules)
    return kwargs


def _checked_kwargs(kwargs: dict[str, Any], rules: Rules) -> dict[str, Any]:
    for name in ("tools", "messages"):
        if not is_empty(kwargs.get(name)):
            rules.refuse(
                f"the row's chat_template_kwargs cannot set {name}, which would be lost. Move them to the row's own "
                f'"{name}" column with data.transform.',
                "chat_template_kwargs",
            )
    if "enable_thinking" not in kwargs or not rules.act:
        return kwargs
    if (flag := as_flag(kwargs["enable_thinking"])) is None:
        problem = (
            f"chat_template_kwargs.enable_thinking is {show(kwargs['enable_thinking'])}, but must be true or false."
        )
        rules.refuse(problem, "chat_template_kwargs")
    return kwargs | {"enable_thinking": flag}
