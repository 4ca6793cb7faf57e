"""OpenAI's harmony format, in which a reply is several messages, each with a channel and perhaps a recipient."""

from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.chat.flags import refuse_if_off
from aligner_data.reading.records.chat.keys import ROLES
from aligner_data.reading.records.chat.messages import content_parts
from aligner_data.reading.records.chat.tools import read_tool_calls
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import as_list, as_object, as_text, parts_of
from aligner_data.reading.records.vendors.interface import Fields, without

_CHANNELS = ("analysis", "commentary", "final")
_NAMESPACE = "functions."
_BUILTIN_TOOLS = ("python", "browser", "container")
_NO_TOOL = ("", "all", "user", "assistant")


def messages(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """The analysis channel as reasoning, a message to a tool as a call, and the two structured openings."""
    authors = [] if "role" in fields or "from" in fields else parts_of(fields.get("author"))
    if authors:
        fields = authors[0] | without(fields, "author")
    parts = parts_of(fields.get("content"))
    if len(parts) == 1 and str(parts[0].get("type")) in ("system_content", "developer_content"):
        return _opening(fields, parts[0], found)
    channel, recipient = folded(fields.get("channel", "")), str(fields.get("recipient", ""))
    role = ROLES.get(folded(fields.get("role", fields.get("from"))))
    is_result = role == "tool" and recipient == "assistant"
    is_call = recipient.startswith(_NAMESPACE) or (found.rules.act and recipient.partition(".")[0] in _BUILTIN_TOOLS)
    if channel not in _CHANNELS and not is_call and not is_result:
        return [fields] if authors else None
    message = without(fields, "channel", "recipient", "content_type")
    if role == "tool" and isinstance(message.get("name"), str):
        return [message | {"name": message["name"].removeprefix(_NAMESPACE)}]
    if role != "assistant" or (recipient in _NO_TOOL and channel != "analysis") or "tool_calls" in fields:
        return [message]
    content = message.get("content", message.get("value"))
    text = content_parts(content, where, found)[0] if parts else as_text(content, f"the content of {where}")
    for part in parts:
        refuse_if_off(part, f"a part of the reasoning or the call in {where}", found.rules)
    message = without(message, "from", "value") | {"content": ""}
    if recipient in _NO_TOOL:
        return [message | {"role": "reasoning", "reasoning_content": text}]
    try:
        calls = read_tool_calls({"name": recipient.removeprefix(_NAMESPACE), "arguments": text}, where)
    except BadRow:
        found.rules.refuse(
            f"{where} goes to the recipient {show(recipient)}, so it is a tool call, but its text is no JSON object of "
            "arguments. Rewrite it as a call with data.transform.",
            *sorted({"channel", "recipient"} & fields.keys()),
        )
        raise
    return [message | {"role": "function_call", "tool_calls": calls}]


def _opening(fields: Fields, part: Fields, found: Findings) -> list[Fields]:
    """The template writes the system message from its arguments, and the developer's from a system prompt and tools."""
    namespaces: Any = as_object(part.get("tools", {}), "the tools of a harmony message")
    if part["type"] == "developer_content":
        for namespace in namespaces.values():
            found.tools += (*as_list(as_object(namespace, "a namespace of tools").get("tools", []), "its tools"),)
        return [fields | {"content": part["instructions"]}] if "instructions" in part else []
    if "reasoning_effort" in part:
        found.template_kwargs["reasoning_effort"] = folded(part["reasoning_effort"])
    if "model_identity" in part:
        found.template_kwargs["model_identity"] = as_text(part["model_identity"], "model_identity")
    if namespaces:
        found.template_kwargs["builtin_tools"] = list(namespaces)
    return []
