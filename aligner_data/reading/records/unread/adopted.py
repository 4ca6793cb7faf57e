"""Takes in the unread columns whose meaning is plain: a system prompt, a list of tools, and a reply's reasoning."""

from collections.abc import Mapping
from typing import Any

from aligner_data.reading.records.chat.keys import SYSTEM_ROLES
from aligner_data.reading.records.example import Chat
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.translate import system_text, usual_tools
from aligner_data.reading.records.unread.looks import holds, parsed
from aligner_data.reading.records.values import parts_of
from aligner_data.reading.records.vendors.interface import Fields

_SCHEMA_KEYS = {"parameters", "input_schema", "inputschema", "description"}
_WRAPPER_KEYS = {"function", "toolspec", "functiondeclarations", "function_declarations"}


def adopt(fields: Fields, row: Mapping[str, Any], binding: Binding, found: Findings) -> None:
    """Adds such columns to the translated fields, where the row has nothing else in their place."""
    for kind, key in binding.watched:
        value = None
        if kind == "system" and "system" not in fields:
            value = _system(system_text(row[key], found), fields)
        elif kind == "tools" and "tools" not in fields:
            value = _tools(parsed(row[key]))
        if value:
            fields[kind] = value
            found.read_columns += (key,)


def with_reasoning_column(chat: Chat, row: Mapping[str, Any], binding: Binding, found: Findings) -> None:
    """Gives the last reply the row's `reasoning_content`, unless it has reasoning already."""
    reply = chat.messages[-1]
    has_room = reply["role"] == "assistant" and "reasoning_content" not in reply and "</think>" not in reply["content"]
    for kind, key in binding.watched if has_room else ():
        if kind == "reasoning_content" and isinstance(row[key], str) and row[key].strip():
            chat.messages = [*chat.messages[:-1], reply | {"reasoning_content": row[key]}]
            found.read_columns += (key,)


def _system(value: Any, fields: Fields) -> str | None:
    """The text, if the row has no system message and does not show it otherwise."""
    if not isinstance(value, str) or not value.strip():
        return None
    for field, given in fields.items():
        if isinstance(given, Chat):
            if any(each["role"] in SYSTEM_ROLES or holds(each["content"], value) for each in given.messages):
                return None
        elif field in ("prompt", "instruction", "text") and isinstance(given, str) and holds(given, value):
            return None
    return value


def _tools(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        value = value.get("tools")
    tools = parts_of(value) if not isinstance(value, Mapping) else []
    are_schemas = all(("name" in tool and _SCHEMA_KEYS & tool.keys()) or _is_wrapped(tool) for tool in tools)
    return usual_tools(list(value)) if tools and are_schemas else None


def _is_wrapped(tool: Fields) -> bool:
    return any(not isinstance(tool[key], str) for key in _WRAPPER_KEYS & tool.keys())
