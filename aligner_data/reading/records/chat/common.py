"""A quick path for messages and tools in their most common shapes, which need no correction and give no note.

Each function gives exactly what the general reader gives, or None, and the general reader then decides.
"""

from typing import Any

from aligner_data.errors import BadRow
from aligner_data.reading.records.values import is_plain_json, parse_json

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_REPLY_KEYS = frozenset({"role", "content", "reasoning_content", "tool_calls"})
_RESULT_KEYS = frozenset({"role", "content", "name", "tool_call_id"})
_CALL_KEYS = frozenset({"id", "type", "function"})
_FUNCTION_KEYS = frozenset({"name", "description", "parameters", "strict"})


def common_messages(entries: list[Any]) -> list[dict[str, Any]] | None:
    """The messages, if each is a role and a text, or a reply or a tool's result as OpenAI's chat API writes it."""
    messages = []
    for entry in entries:
        if type(entry) is not dict:
            return None
        if len(entry) == 2:
            speaker, content = entry.get("role"), entry.get("content")
            if speaker is None:
                speaker, content = entry.get("from"), entry.get("value")
            if type(content) is str and type(speaker) is str and (role := ROLES.get(speaker)):
                messages.append({"role": role, "content": content})
                continue
        speaker = entry.get("role")
        if type(speaker) is not str:
            return None
        message = _reply(entry) if speaker == "assistant" else _result(entry) if speaker == "tool" else None
        if message is None:
            return None
        messages.append(message)
    return messages


def common_tools(tools: list[Any]) -> list[dict[str, Any]] | None:
    """The tools, if each is a function with the usual keys, bare or inside `{"type": "function", "function": ...}`."""
    functions = [common_function(tool) for tool in tools]
    if None in functions or not is_plain_json(tools):
        return None
    return [
        {"type": "function", "function": tool} if tool is function else tool
        for tool, function in zip(tools, functions, strict=True)
    ]


def common_function(tool: Any) -> dict[str, Any] | None:
    """The function that a tool of a common shape describes."""
    if type(tool) is not dict:
        return None
    function = tool.get("function") if tool.get("type") == "function" else tool
    if type(function) is not dict or not function.keys() <= _FUNCTION_KEYS:
        return None
    return function if type(function.get("name")) is str and type(function.get("parameters")) is not str else None


def _reply(entry: dict[str, Any]) -> dict[str, Any] | None:
    content, reasoning, calls = entry.get("content"), entry.get("reasoning_content"), entry.get("tool_calls")
    if content is None and type(calls) is list and calls:
        content = ""
    if type(content) is not str or not entry.keys() <= _REPLY_KEYS:
        return None
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if type(reasoning) is str and reasoning:
        message["reasoning_content"] = reasoning
    elif reasoning is not None:
        return None
    if type(calls) is list and calls:
        message["tool_calls"] = [_call(call) for call in calls]
        return message if all(message["tool_calls"]) else None
    return message if calls is None else None


def _call(call: Any) -> dict[str, Any] | None:
    if type(call) is not dict or not call.keys() <= _CALL_KEYS:
        return None
    function, identifier = call.get("function"), call.get("id", "")
    if type(function) is not dict or len(function) != 2 or type(identifier) is not str:
        return None
    name, arguments = function.get("name"), function.get("arguments")
    if type(arguments) is str:
        try:
            arguments = parse_json(arguments, "the arguments")
        except BadRow:
            return None
    elif not is_plain_json(arguments):
        return None
    if type(name) is not str or not name or type(arguments) is not dict:
        return None
    result: dict[str, Any] = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if identifier:
        result["id"] = identifier
    return result


def _result(entry: dict[str, Any]) -> dict[str, Any] | None:
    if type(entry.get("content")) is not str or not entry.keys() <= _RESULT_KEYS:
        return None
    message = {"role": "tool", "content": entry["content"]}
    for key in ("name", "tool_call_id"):
        if key in entry:
            if type(entry[key]) is not str or not entry[key]:
                return None
            message[key] = entry[key]
    return message
