"""Brings tool definitions and tool calls, in any of their usual forms, into the one that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

import numpy

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.values import (
    as_list,
    as_object,
    by_lower_case_keys,
    is_empty,
    is_plain_json,
    parse_json,
)

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Each tool as `{"type": "function", "function": {...}}`, or None if there is none."""
    if is_empty(value):
        return None
    tools = plain_json(as_list(value, "the tools"), "the tools")
    return [_tool(tool, f"tool {number}") for number, tool in enumerate(tools, 1)] or None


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
    call = by_lower_case_keys(as_object(value, what))
    function = by_lower_case_keys(as_object(call["function"], what)) if "function" in call else call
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
    result: dict[str, Any] = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if (identifier := call.get("call_id", call.get("id", ""))) != "":
        result["id"] = str(identifier)
    return result


def plain_json(value: Any, what: str) -> Any:
    """The value made of JSON's types only, which a template can write."""
    return value if is_plain_json(value) else _converted(value, what)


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
