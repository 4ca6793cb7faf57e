"""The first step of reading: a record's columns become fields in the usual form, whichever vendor wrote them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.chat.messages import content_parts
from aligner_data.reading.records.chat.tools import plain_json
from aligner_data.reading.records.conversations import TurnsOf, read_conversation, translated_turns
from aligner_data.reading.records.keys import CALL_ROLES, ROLES, content_of, speaker_of
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.schemas.columns import CONVERSATIONS
from aligner_data.reading.records.values import (
    Fields,
    as_fields,
    as_flag,
    as_list,
    as_object,
    holds_objects,
    is_empty,
    parse_json,
    parsed,
    parts_of,
)
from aligner_data.reading.records.vendors import usual_tools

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


def translate(fields: Fields, row: Mapping[str, Any], binding: Binding, found: Findings) -> Fields:
    """The fields, with a `Chat` for each list of messages, and the system prompt and the tools as usual."""
    usual = with_chats(fields, binding, found)
    if "system" in usual:
        usual["system"] = system_text(usual["system"], found)
    if "tools" in usual or found.tools or binding.settings:
        given = usual.pop("tools", [])
        tools = as_list([] if found.rules.act and _is_null_cell(given) else given, "the tools") or list(found.tools)
        if tools := tools or _tools_of_config(row, binding.settings.get("toolconfig"), found.rules):
            usual["tools"] = usual_tools(tools)
    return usual


def with_chats(fields: Fields, binding: Binding, found: Findings, turns_of: TurnsOf = translated_turns) -> Fields:
    """The fields, with a `Chat` for each list of messages. A history of pairs stays as it is."""
    usual: Fields = {}
    act = found.rules.act
    for field, value in fields.items():
        if field in CONVERSATIONS and "prompt" not in fields:  # beside a prompt, it repeats the chosen side
            value = read_conversation(parsed(value) if act else value, "the conversation", found, turns_of)
        elif field in _TEXT_OR_MESSAGES:
            if isinstance(value, str):
                value = _cell(field, value, usual.get("prompt", fields.get("instruction")), binding, found)
            if not isinstance(value, str | bytes) and hasattr(value, "__len__"):
                value = read_conversation(_messages_of(value, found), _TEXT_OR_MESSAGES[field], found, turns_of)
        elif field == "instruction" and "input" not in fields and (messages := _messages_in(value, found)):
            field, value = "prompt", read_conversation(_messages_of(messages, found), "the instruction", found)
        elif field == "text" and (messages := _messages_in(value, found)):
            field, value = "messages", read_conversation(_messages_of(messages, found), "the text", found)
        elif field == "history":
            value = parsed(value) if act else value
            if holds_objects(value) or isinstance(value, Mapping):
                value = read_conversation(value, "the history", found, turns_of)
        usual[field] = value
    return usual


def _cell(field: str, text: str, prompt: Any, binding: Binding, found: Findings) -> Any:
    """A string that may be a prompt or a reply, or else the messages that are written out in it."""
    rules = found.rules
    if rules.cells_are_strings and field == "prompt" and not text:
        raise BadRow("the prompt is empty.")  # a table has no other way to leave a value out
    if "{" not in text:
        return text
    if messages := _messages_in(text, found):
        is_asked_for = field == "completion" and isinstance(prompt, str) and _is_another_chat(messages, prompt)
        return text if is_asked_for else messages
    starts_as_messages = _STARTS_AS_MESSAGES.match(text)
    is_vendors = binding.vendor and (starts_as_messages or (holds_objects(text) and _ROLE_OR_ITEM.search(text)))
    if is_vendors or (rules.cells_are_strings and starts_as_messages and not (rules.act and _goes_on(text))):
        return parse_json(text, f"the {field} cell")  # which fails if a spreadsheet has cut the cell
    return text


def _messages_in(text: Any, found: Findings) -> Any:
    """The list of messages that the whole text is, or an object that holds one. Otherwise None."""
    if not (found.rules.act and isinstance(text, str) and _STARTS_AS_OBJECTS.match(text)):
        return None
    value = parsed(text)
    entries = value.get("messages") if isinstance(value, dict) and value.keys() <= {"messages", "tools"} else value
    if not (isinstance(entries, list) and (messages := parts_of(entries)) and all(map(_is_message, messages))):
        return None
    found.has_written_out_messages = True
    return value


def _is_message(fields: Fields) -> bool:
    has_text = not fields.keys().isdisjoint(("content", "value", "tool_calls", "function_call", "parts"))
    return has_text and speaker_of(fields) in (*ROLES, *CALL_ROLES, "environment")


def _is_another_chat(messages: Any, prompt: str) -> bool:
    """Whether a completion is a conversation of its own, which the prompt asked the model to write as JSON."""
    entries = parts_of(messages["messages"] if isinstance(messages, dict) else messages)
    return ROLES.get(speaker_of(entries[0])) in ("system", "user") and prompt not in map(content_of, entries)


def _goes_on(text: str) -> bool:
    """Whether the text has more after the JSON that it starts with."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text := text.strip())[1] < len(text)
    return False


def _messages_of(value: Any, found: Findings) -> Any:
    """The messages of a value that may be a whole request, with `messages` and `tools`."""
    if not (found.rules.act and isinstance(value, Mapping) and "messages" in value and "role" not in value):
        return value
    tools = () if is_empty(value.get("tools")) else tuple(as_list(value["tools"], "the tools"))
    if found.tools and tools != found.tools:
        raise BadRow("the sides have different tools, so they do not answer one prompt.")
    found.tools = tools
    return value["messages"]


def _is_null_cell(value: Any) -> bool:
    """A column of JSON strings has this where a row has no value."""
    return isinstance(value, str) and value == "null"


def _tools_of_config(row: Mapping[str, Any], key: str | None, rules: Rules) -> list[Any]:
    """The tool list in the column that Bedrock's rows have for it."""
    if key is not None and not is_empty(row[key]):
        try:
            return as_list(as_fields(row[key], "toolConfig").get("tools", []), "the tools of toolConfig")
        except BadRow as error:
            rules.refuse(str(error), key)
    return []


def system_text(value: Any, found: Findings) -> Any:
    """The text of a system prompt that is a list of blocks, perhaps as JSON in a cell. Any other stays as it is."""
    blocks = [block for part in parts_of(value) for block in parts_of(part.get("parts")) or [part]]
    if isinstance(value, str) and holds_objects(value):
        with suppress(BadRow):
            parts = parts_of(as_list(value, "the system prompt"))
            blocks = parts if all(part.keys() <= _SYSTEM_BLOCK_KEYS for part in parts) else []
    texts = [block for block in blocks if "cachepoint" not in block]
    return content_parts(texts, "the system prompt", found)[0] if blocks else value


def template_kwargs(row: Mapping[str, Any], settings: Mapping[str, str], rules: Rules) -> dict[str, Any]:
    """A record's own arguments for the chat template. `settings` gives the keys of their columns."""
    kwargs: dict[str, Any] = {}
    values = {name: row[key] for name, key in settings.items() if not is_empty(row[key])}
    if rules.act and isinstance(effort := values.get("reasoning_effort"), str | int | float):
        kwargs["reasoning_effort"] = effort
    if (name := "enable_thinking") in values:
        kwargs |= _thinking_switch(values[name], name, settings[name], rules)
    if (name := "chat_template_kwargs") not in values or _is_null_cell(values[name]):
        return kwargs
    try:
        given = plain_json(as_object(values[name], name), name)
    except BadRow as error:
        rules.refuse(str(error), settings[name])
        return kwargs
    for lost in ("tools", "messages"):
        if not is_empty(given.get(lost)):
            problem = f"the row's {name} cannot set {lost}, which would be lost."
            rules.refuse(f'{problem} Move them to the row\'s own "{lost}" column with data.transform.', settings[name])
    kwargs |= {str(key): item for key, item in given.items() if item is not None}
    if rules.act and (switch := given.get("enable_thinking")) is not None:
        kwargs |= _thinking_switch(switch, f"{name}.enable_thinking", settings[name], rules)
    return kwargs


def _thinking_switch(value: Any, what: str, column: str, rules: Rules) -> dict[str, bool]:
    if (flag := as_flag(value)) is None:
        rules.refuse(f"{what} is {show(value)}, but must be true or false.", column)
    return {} if flag is None else {"enable_thinking": flag}
