"""OLMo's messages: `function_calls` that are written as Python, a line for each, and results of the role `environment`.

Its `functions` are a list of tools inside a message, which any message may have.
"""

import ast
import re
from typing import Any

from aligner_data.errors import show
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import is_empty, parse_python
from aligner_data.reading.records.vendors.interface import Fields, without

_CALL_START = re.compile(r"\s*([\w.-]+)(?=\()")
_JSON_WORDS = {"true": True, "false": False, "null": None}


def messages(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """The message with the usual role and `tool_calls`."""
    if folded(fields.get("role", fields.get("from"))) == "environment":
        return [fields | {"role": "tool"}]
    calls = fields.get("function_calls")
    if is_empty(calls) or not is_empty(fields.get("tool_calls")):
        return None
    if isinstance(calls, str) and not calls.lstrip().startswith(("[", "{")):
        try:
            calls = _calls(calls)
        except (ValueError, TypeError):
            found.rules.refuse(
                f'the function_calls of {where} are {show(calls)}, but each must be a call such as tide(bay="Elm"), '
                "with named arguments that are plain values. Turn them into tool_calls with data.transform.",
                "function_calls",
            )
    return [without(fields, "function_calls") | {"tool_calls": calls}]


def _calls(text: str) -> list[dict[str, Any]]:
    calls, pending = [], ""
    for line in text.split("\n"):
        pending += f"{line}\n"
        if line.rstrip().endswith(")") and (start := _CALL_START.match(pending)):
            try:
                call = parse_python(f"f{pending[start.end() :].rstrip()}")
            except ValueError:
                continue  # the call goes on in the next line
            if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                raise ValueError(pending)
            calls.append({"name": start[1], "arguments": {each.arg: _value(each.value) for each in call.keywords}})
            pending = ""
    if pending.strip():
        raise ValueError(pending)
    return calls


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _value(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonWords().visit(node))
