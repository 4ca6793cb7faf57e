"""Takes in the unread columns whose meaning is plain: a system prompt, a list of tools, and a reply's reasoning."""

from collections.abc import Mapping
from typing import Any

from aligner_data.errors import BadRow
from aligner_data.reading.records.example import Chat
from aligner_data.reading.records.keys import SYSTEM_ROLES
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.schemas.binding import Binding
from aligner_data.reading.records.translate import system_text
from aligner_data.reading.records.unread.looks import holds
from aligner_data.reading.records.unread.verdicts import vote
from aligner_data.reading.records.values import Fields, parsed, parts_of
from aligner_data.reading.records.vendors import usual_tools

_SCHEMA_KEYS = {"parameters", "input_schema", "inputschema", "description"}
_WRAPPER_KEYS = {"function", "toolspec", "functiondeclarations", "function_declarations"}


def adopt(fields: Fields, row: Mapping[str, Any], binding: Binding, found: Findings) -> None:
    """Adds such columns to the translated fields, where the row is no document and has nothing in their place."""
    if "text" in fields and found.rules.needs.takes != "prompt":
        return
    for kind, key in binding.watched:
        if kind not in ("system", "tools") or kind in fields or folded(key) == "instructions":
            continue
        if value := _system(row[key], fields, found) if kind == "system" else _tools(parsed(row[key])):
            fields[kind] = value
            found.read_columns += (key,)
            vote(found, kind, key, is_harmful=False)


def adopt_reasoning(chat: Chat, row: Mapping[str, Any], binding: Binding, found: Findings) -> None:
    """Gives the last reply the row's `reasoning_content`, unless it has reasoning already."""
    reply = chat.messages[-1]
    has_room = reply["role"] == "assistant" and "reasoning_content" not in reply and "</think>" not in reply["content"]
    for _, key in binding.watched if has_room else ():
        if folded(key) == "reasoning_content" and isinstance(row[key], str) and row[key].strip():
            reply["reasoning_content"] = row[key]
            found.read_columns += (key,)
            vote(found, "reasoning", key, is_harmful=False)


def _system(value: Any, fields: Fields, found: Findings) -> str | None:
    """The text, if the row has no system message and its prompt does not show it otherwise."""
    try:
        text = system_text(value, found)
    except BadRow:
        return None
    messages = [message for each in fields.values() if isinstance(each, Chat) for message in each.messages]
    if not isinstance(text, str) or not text.strip() or any(each["role"] in SYSTEM_ROLES for each in messages):
        return None
    shown = [*map(fields.get, ("prompt", "instruction", "text"))]
    shown += [message["content"] for message in messages if message["role"] == "user"]
    return None if any(isinstance(each, str) and holds(each, text) for each in shown) else text


def _tools(value: Any) -> list[Any] | None:
    value = value.get("tools") if isinstance(value, Mapping) else value
    tools = [] if isinstance(value, Mapping) else parts_of(value)
    return usual_tools(list(value)) if tools and all(map(_is_a_schema, tools)) else None


def _is_a_schema(tool: Fields) -> bool:
    is_wrapped = any(not isinstance(tool[key], str) for key in _WRAPPER_KEYS & tool.keys())
    return is_wrapped or ("name" in tool and not _SCHEMA_KEYS.isdisjoint(tool))
