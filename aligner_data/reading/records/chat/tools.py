"""Brings tool definitions and tool calls, in any of their usual forms, into the one that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

import numpy
import orjson

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.values import as_fields, as_list, as_object, is_empty, parse_json

_CALL_KEYS = {"id", "type", "function"}
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Each tool as `{"type": "function", "function": {...}}`, or None if there is none."""
    if is_empty(value):
        return None
    tools = plain_json(as_list(value, "the tools"), "the tools")
    return [tool if is_usual_tool(tool) else _tool(tool, f"tool {n}") for n, tool in enumerate(tools, 1)] or None


def is_usual_tool(tool: Any) -> bool:
    """Whether the tool is in the form that templates take, and so is no other vendor's."""
    function = tool.get("function") if type(tool) is dict and tool.get("type") == "function" else None
    return type(function) is dict and type(function.get("name")) is str and type(function.get("parameters")) is dict


def usual_call(call: Any) -> dict[str, Any] | None:
    """A call as OpenAI's chat API or transformers writes it, with nothing else in it. Otherwise None."""
    if type(call) is not dict or not call.keys() <= _CALL_KEYS or type(function := call.get("function")) is not dict:
        return None
    name, arguments, identifier = function.get("name", ""), function.get("arguments"), call.get("id", "")
    try:
        arguments = parse_json(arguments, "") if type(arguments) is str else plain_json(arguments, "")
    except BadRow:
        return None
    is_usual = name and type(name) is type(identifier) is str and type(arguments) is dict and len(function) == 2
    return _call(name, arguments, identifier) if is_usual else None


def read_tool_calls(value: Any, where: str) -> list[dict[str, Any]]:
    """One call or several, each with its arguments as an object."""
    if is_empty(value):
        return []
    what = f"the tool call of {where}"
    return [_tool_call(call, what) for call in as_list(value, what)]


def as_json_text(value: Any, what: str) -> str:
    """The value written as JSON, the way that chat templates write it."""
    return json.dumps(plain_json(value, what), ensure_ascii=False)


def _tool(value: Any, what: str) -> dict[str, Any]:
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        raise BadRow(f"{what} is {show(value)}, but must be an object. List a column of metadata in data.ignore.")
    tool = dict(as_object(value, what))
    kind = tool.get("type")
    if kind not in (None, "function") and "name" not in tool:
        return tool  # built into the model, such as {"type": "code_interpreter"}
    if tool.get("function") is None:
        tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
    elif kind is None:
        tool = {"type": "function", "function": tool["function"]}
    function = tool["function"] = dict(as_object(tool["function"], what))
    if not isinstance(function.get("name"), str):
        raise BadRow(f'{what} has no "name": {show(value)}.')
    if isinstance(function.get("parameters"), str):
        function["parameters"] = as_object(function["parameters"] or {}, f"the parameters of {what}")
    return tool


def _tool_call(value: Any, what: str) -> dict[str, Any]:
    call = as_fields(value, what)
    function = as_fields(call["function"], what) if "function" in call else call
    name = function.get("name")
    if not isinstance(name, str) or not name:
        raise BadRow(f'{what} has no "name": {show(value)}.')
    arguments = next((function[key] for key in _ARGUMENT_KEYS if key in function), None)
    if arguments is None and (others := function.keys() - {"name", "id", "call_id", "type", "index"}):
        raise BadRow(f'{what} has {show(min(others))} but no "arguments".')
    what = f"the arguments in {what}"
    if isinstance(arguments, str) and arguments.startswith('"'):
        arguments = parse_json(arguments, what)  # a converter encoded what was JSON already
    arguments = {} if is_empty(arguments) else plain_json(as_object(arguments, what), what)
    return _call(name, arguments, str(call.get("call_id", call.get("id", ""))))


def _call(name: str, arguments: dict[str, Any], identifier: str) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call | {"id": identifier} if identifier else call


def plain_json(value: Any, what: str) -> Any:
    """The value made of JSON's types only, which a template can write."""
    try:
        is_plain = orjson.loads(orjson.dumps(value, option=orjson.OPT_PASSTHROUGH_SUBCLASS)) == value
    except (TypeError, ValueError):
        is_plain = False
    return value if is_plain else _converted(value, what)


def _converted(value: Any, what: str) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (dict, Mapping)):
        return {key: _converted(item, what) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_converted(item, what) for item in value]
    if isinstance(value, numpy.ndarray | numpy.number | numpy.bool_):
        return _converted(value.tolist(), what)
    raise BadRow(f"{what}: JSON cannot hold {show(value)}. Store it as a string.")
