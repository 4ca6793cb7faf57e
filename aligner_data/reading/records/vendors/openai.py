"""OpenAI's two formats in which a reply is several entries: the Responses API's items, and harmony's channels."""

from aligner_data.errors import BadRow, show
from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.flags import refuse_if_off
from aligner_data.reading.records.chat.messages import content_parts
from aligner_data.reading.records.chat.tools import read_tool_calls
from aligner_data.reading.records.keys import ROLES, content_of, flags_of, speaker_of
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import Fields, as_list, as_object, as_text, is_empty, parts_of, without

_CHANNELS = frozenset({"analysis", "commentary", "final"})
_NAMESPACE = "functions."
_BUILTIN_TOOLS = ("python", "browser", "container")
_NO_TOOL = ("", "all", "user", "assistant")


def responses(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """An item of the Responses API. A refusal, which the chat API has too, is the reply's text."""
    kind, item = str(fields.get("type", "")), without(fields, "type", "id", "status", "phase")
    if "role" in fields or "from" in fields:
        message = _with_refusal_as_text(item if kind == "message" else fields)
        return None if message is fields else [message]
    if kind == "function_call":
        call = {"name": item.get("name"), "arguments": item.get("arguments", {}), "id": item.get("call_id")}
        return [without(item, "name", "arguments", "call_id") | {"role": "function_call", "tool_calls": [call]}]
    if kind == "function_call_output":
        result = {"role": "tool", "content": item.get("output", ""), "tool_call_id": item.get("call_id", "")}
        return [without(item, "output", "call_id") | result]
    if kind == "reasoning":
        # The API gives a summary in place of the reasoning itself, except for models whose weights are open.
        if not (parts := parts_of(item.get("content")) or parts_of(item.get("summary"))):
            found.notes += (notes.HIDDEN_REASONING,)
            return []
        text = "\n\n".join(as_text(part.get("text"), f"the reasoning of {where}") for part in parts)
        for part in parts:
            refuse_if_off(part, f"a part of the reasoning in {where}", found.rules)
        others = without(item, "summary", "encrypted_content")
        return [others | {"role": "reasoning", "content": "", "reasoning_content": text}]
    if kind.endswith(("_call", "_output", "_reference")):
        raise BadRow(
            f"{where} is an item of the type {show(kind)}. Only messages, reasoning, function calls and their outputs "
            "can be read."
        )
    return None


def _with_refusal_as_text(message: Fields) -> Fields:
    parts = parts_of(message.get("content"))
    if any("refusal" in part for part in parts):
        texts = [{"text": part["refusal"]} | flags_of(part) if "refusal" in part else part for part in parts]
        return message | {"content": texts}
    if isinstance(message.get("refusal"), str) and message["refusal"] and is_empty(message.get("content")):
        return without(message, "refusal") | {"content": message["refusal"]}
    return message


def harmony(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """The analysis channel as reasoning, a message to a tool as a call, and the two structured openings."""
    authors = [] if "role" in fields or "from" in fields else parts_of(fields.get("author"))
    if authors:
        fields = authors[0] | without(fields, "author")
    parts, rules = parts_of(fields.get("content")), found.rules
    if len(parts) == 1 and str(parts[0].get("type")) in ("system_content", "developer_content"):
        return _opening(fields, parts[0], found)
    channel, recipient = folded(fields.get("channel", "")), str(fields.get("recipient", ""))
    role = ROLES.get(speaker_of(fields))
    is_call = recipient.startswith(_NAMESPACE) or (rules.act and recipient.partition(".")[0] in _BUILTIN_TOOLS)
    if role == "assistant" and channel and not is_call:
        _check_channel(channel, found)
    if channel not in _CHANNELS and not is_call and (role, recipient) != ("tool", "assistant"):
        return [fields] if authors else None
    message, content = without(fields, "channel", "recipient", "content_type"), content_of(fields)
    if role == "tool" and isinstance(message.get("name"), str):
        return [message | {"name": message["name"].removeprefix(_NAMESPACE)}]
    is_reasoning, has_calls = recipient in _NO_TOOL and channel == "analysis", "tool_calls" in fields
    if has_calls and is_reasoning and rules.act and role == "assistant" and isinstance(content, str):
        return [{"reasoning_content": content} | message | {"content": ""}]
    if role != "assistant" or has_calls or (recipient in _NO_TOOL and not is_reasoning):
        return [message]
    text = content_parts(content, where, found)[0] if parts else as_text(content, f"the content of {where}")
    for part in parts:
        refuse_if_off(part, f"a part of the reasoning or the call in {where}", rules)
    message = without(message, "from", "value") | {"content": ""}
    if is_reasoning:
        return [message | {"role": "reasoning", "reasoning_content": text}]
    try:
        calls = read_tool_calls({"name": recipient.removeprefix(_NAMESPACE), "arguments": text}, where)
    except BadRow:
        rules.refuse(
            f"{where} goes to the recipient {show(recipient)}, so it is a tool call, but its text is no JSON object of "
            "arguments. Rewrite it as a call with data.transform.",
            *sorted({"channel", "recipient"} & fields.keys()),
        )
        raise
    return [message | {"role": "function_call", "tool_calls": calls}]


def _check_channel(channel: str, found: Findings) -> None:
    """A channel such as "email" is metadata, unless the row has harmony's too."""
    found.channels |= {channel}
    if found.channels & _CHANNELS and (others := found.channels - _CHANNELS):
        found.rules.refuse(
            f"a reply has the channel {show(min(others))}, which is not analysis, commentary or final, and would be "
            "trained as a visible answer. Rename or remove it with data.transform.",
            "channel",
        )


def _opening(fields: Fields, part: Fields, found: Findings) -> list[Fields]:
    """The template writes the system message from its arguments, and the developer's from a system prompt and tools."""
    namespaces = as_object(part.get("tools", {}), "the tools of a harmony message")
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
