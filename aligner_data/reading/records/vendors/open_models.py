"""The messages that the data sets of open models and their trainers have."""

import ast
import re
from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.keys import CALL_ROLES, FLAG_KEYS, content_of, flags_of, speaker_of
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import Fields, as_fields, as_list, as_text, is_empty, parse_python, without

_CALL_START = re.compile(r"\s*([\w.-]+)(?=\()")
_JSON_WORDS = {"true": True, "false": False, "null": None}
_THOUGHT_AND_CALL = re.compile(r"\s*(<think>.*?</think>)\s*(?:<tool_call>(.*)</tool_call>\s*|(.*))", re.DOTALL)
_ASKING = ("human", "user", "instruction", "question", "query", "prompt", "input")
_ANSWERING = ("assistant", "gpt", "bot", "answer", "response", "completion", "output")


def olmo(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """A message with `function_calls` that are written as Python, or a result of the role `environment`."""
    if speaker_of(fields) == "environment":
        return [fields | {"role": "tool"}]
    calls = fields.get("function_calls")
    if is_empty(calls) or not is_empty(fields.get("tool_calls")):
        return None
    if isinstance(calls, str) and not calls.lstrip().startswith(("[", "{")):
        try:
            calls = _python_calls(calls)
        except (ValueError, TypeError):
            found.rules.refuse(
                f'the function_calls of {where} are {show(calls)}, but each must be a call such as tide(bay="Elm"), '
                "with named arguments that are plain values. Turn them into tool_calls with data.transform.",
                "function_calls",
            )
    return [without(fields, "function_calls") | {"tool_calls": calls}]


def _python_calls(text: str) -> list[dict[str, Any]]:
    calls, pending = [], ""
    for line in text.split("\n"):
        pending += f"{line}\n"
        if line.rstrip().endswith(")") and (start := _CALL_START.match(pending)):
            try:
                call = _JsonWords().visit(parse_python(f"f{pending[start.end() :].rstrip()}"))
            except ValueError:
                continue  # the call goes on in the next line
            if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                raise ValueError(pending)
            arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            calls.append({"name": start[1], "arguments": arguments})
            pending = ""
    if pending.strip():
        raise ValueError(pending)
    return calls


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def gemma(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """A reply that holds its calls, the `tool_responses` to them, and the text that follows those."""
    if is_empty(fields.get("tool_responses")):
        return None
    what, results = f"the tool_responses of {where}", []
    for entry in as_list(fields["tool_responses"], what):
        if "response" not in (result := as_fields(entry, what)):
            raise BadRow(f'an entry of {what} has no "response".')
        results.append(without(result, "response") | {"role": "tool", "content": result["response"]})
    rest, text = without(fields, "tool_responses", "content"), fields.get("content")
    if is_empty(fields.get("tool_calls")):
        return results if is_empty(text) else [*results, rest | {"content": text}]
    answer = [] if is_empty(text) else [flags_of(fields) | {"role": "assistant", "content": text}]
    return [rest, *results, *answer]


def llama_factory(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """A `function_call` turn with a think block before the call. It stays in the text, where the encoder finds it."""
    if speaker_of(fields) not in CALL_ROLES or not isinstance(text := content_of(fields), str):
        return None
    if not (match := _THOUGHT_AND_CALL.fullmatch(text)) or not (call := (match[2] or match[3] or "").strip()):
        return None
    return [without(fields, "from", "value") | {"role": "assistant", "content": match[1], "tool_calls": call}]


def exchange(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """A question with its answer, as XTuner and Firefly write it. Its other keys, such as a flag, go to the reply."""
    asking, answering = ([key for key in keys if key in fields] for keys in (_ASKING, _ANSWERING))
    has_one_question = len(asking) == 1 or asking == ["instruction", "input"]
    if "role" in fields or "from" in fields or len(answering) > 1 or not has_one_question:
        return None
    pieces = [as_text(fields[key], f"the {key} of {where}") for key in asking]
    if not (question := "\n\n".join(piece for piece in pieces if piece.strip())):
        raise BadRow(f"the {asking[0]} of {where} is empty.")
    others = without(fields, "system", *asking, *answering)
    turns = [] if is_empty(fields.get("system")) else [{"role": "system", "content": fields["system"]}]
    turns.append({"role": "user", "content": question})
    if not answering:  # the last entry of a prompt, unless its answer has a name that is not known
        return turns if others.keys() <= FLAG_KEYS else None
    return [*turns, others | {"role": "assistant", "content": fields[answering[0]]}]
