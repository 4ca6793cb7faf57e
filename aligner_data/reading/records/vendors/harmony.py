"""OpenAI's harmony format, in which a reply is several messages, each with a channel and perhaps a recipient."""

from typing import Any

from aligner_data.reading.records.chat.common import ROLES
from aligner_data.reading.records.chat.flags import note_if_off
from aligner_data.reading.records.chat.messages import content_parts
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.values import as_list, as_object, as_text
from aligner_data.reading.records.vendors.interface import Fields, Findings, parts_of, without

_CHANNELS = ("analysis", "commentary", "final")
_NAMESPACE = "functions."
_NO_TOOL = ("", "all", "user", "assistant")


def messages(fields: Fields, where: str, findings: Findings) -> list[Fields] | None:
    """The analysis channel as reasoning, a message to a tool as a call, and the two structured openings."""
    authors = [] if "role" in fields or "from" in fields else parts_of(fields.get("author"))
    if authors:
        fields = authors[0] | without(fields, "author")
    parts = parts_of(fields.get("content"))
    if len(parts) == 1 and str(parts[0].get("type")) in ("system_content", "developer_content"):
        return _opening(fields, parts[0], findings)
    channel, recipient = folded(fields.get("channel", "")), str(fields.get("recipient", ""))
    role = ROLES.get(folded(fields.get("role", fields.get("from"))))
    is_result = role == "tool" and recipient == "assistant"
    if channel not in _CHANNELS and not recipient.startswith(_NAMESPACE) and not is_result:
        return [fields] if authors else None
    message = without(fields, "channel", "recipient", "content_type")
    if role == "tool" and isinstance(message.get("name"), str):
        return [message | {"name": message["name"].removeprefix(_NAMESPACE)}]
    if role != "assistant" or (recipient in _NO_TOOL and channel != "analysis") or "tool_calls" in fields:
        return [message]
    content = message.get("content", message.get("value"))
    text = content_parts(content, where)[0] if parts else as_text(content, f"the content of {where}")
    for part in parts:
        note_if_off(part, findings.notes)
    message = without(message, "from", "value") | {"content": ""}
    if recipient in _NO_TOOL:
        return [message | {"role": "reasoning", "reasoning_content": text}]
    call = {"name": recipient.removeprefix(_NAMESPACE), "arguments": text}
    return [message | {"role": "function_call", "tool_calls": [call]}]


def _opening(fields: Fields, part: Fields, findings: Findings) -> list[Fields]:
    """The template writes the system message from its arguments, and the developer's from a system prompt and tools."""
    namespaces: Any = as_object(part.get("tools", {}), "the tools of a harmony message")
    if part["type"] == "developer_content":
        for namespace in namespaces.values():
            findings.tools += as_list(as_object(namespace, "a namespace of tools").get("tools", []), "its tools")
        return [fields | {"content": part["instructions"]}] if "instructions" in part else []
    if "reasoning_effort" in part:
        findings.template_kwargs["reasoning_effort"] = folded(part["reasoning_effort"])
    if "model_identity" in part:
        findings.template_kwargs["model_identity"] = as_text(part["model_identity"], "model_identity")
    if namespaces:
        findings.template_kwargs["builtin_tools"] = list(namespaces)
    return []
