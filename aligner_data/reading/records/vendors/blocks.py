"""The APIs whose messages are made of blocks, among which a tool's result is one in a user's message.

Bedrock's and Gemini's are turned into Anthropic's, whose `text`, `thinking` and `tool_use` are usual content parts.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.messages import content_parts
from aligner_data.reading.records.chat.tools import as_json_text
from aligner_data.reading.records.keys import FLAG_KEYS, flags_of
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import Fields, as_fields, as_list, as_object, is_empty, parts_of, without

_MEDIA = ("image", "video", "audio")
_BEDROCKS = frozenset({"tooluse", "toolresult", "reasoningcontent", "guardcontent", "cachepoint", "document", *_MEDIA})
_GEMINIS_TYPES = ("STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT", "NULL")


def anthropic(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """A message of the Messages API with `tool_result` or `redacted_thinking` blocks."""
    blocks = parts_of(fields.get("content"))
    if not any(str(block.get("type")) in ("tool_result", "redacted_thinking") for block in blocks):
        return None
    return _messages(fields, blocks, found)


def bedrock(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """A message of the Converse API with more than text. A block has no type, and is named by its one key."""
    blocks = parts_of(fields.get("content"))
    if not any(len(name := block.keys() - FLAG_KEYS) == 1 and name <= _BEDROCKS for block in blocks):
        return None
    kept = [block for block in blocks if block.keys() != {"cachepoint"}]
    return _messages(fields, [_from_bedrock(block, f"a block of {where}") | flags_of(block) for block in kept], found)


def gemini(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """A `Content`, which is made of `parts`. One without a role is the user's."""
    if "parts" not in fields or not fields.keys().isdisjoint(("content", "value", "tool_calls", "function_call")):
        return None
    parts = [fields["parts"]] if isinstance(fields["parts"], str) else as_list(fields["parts"], f"the parts of {where}")
    blocks = [_from_gemini(part, f"a part of {where}") for part in parts]
    return _messages(({} if "from" in fields else {"role": "user"}) | without(fields, "parts"), blocks, found)


def _messages(fields: Fields, blocks: list[Fields], found: Findings) -> list[Fields]:
    """A tool's message for each result, and the speaker's for each run of other blocks. All keep its other keys."""
    readable = [block for block in blocks if str(block.get("type")) != "redacted_thinking"]
    if len(readable) < len(blocks):
        found.notes += (notes.HIDDEN_REASONING,)
    own: list[Fields] = []
    for are_results, run in groupby(readable, key=lambda block: str(block.get("type")) == "tool_result"):
        alike = list(run)
        own += [_result(block, found) for block in alike] if are_results else [{"content": alike}]
    return [fields | each for each in own or [{"content": ""}]]


def _result(block: Fields, found: Findings) -> Fields:
    content = "" if is_empty(block.get("content")) else block["content"]
    # A list of unknown blocks would pass as a tool's data, so they are read here, where they are refused.
    if not isinstance(content, Mapping) and parts_of(content):
        content = content_parts(content, "a tool result", found)[0]
    result = {"role": "tool", "content": content, "tool_call_id": block.get("tool_use_id", "")}
    return without(block, "type", "tool_use_id") | result


def _from_bedrock(block: Fields, what: str) -> Fields:
    def inner(outer: Fields, key: str) -> Fields:
        return as_fields(outer.get(key), f"the {key} of {what}")

    if "tooluse" in block:
        use = inner(block, "tooluse")
        return {"type": "tool_use", "id": use.get("tooluseid"), "name": use.get("name"), "input": use.get("input", {})}
    if "toolresult" in block:
        result = inner(block, "toolresult")
        content = [_from_bedrock(each, what) for each in parts_of(result.get("content"))] or result.get("content")
        about = {"tool_use_id": result.get("tooluseid", ""), "is_error": str(result.get("status")) == "error"}
        return {"type": "tool_result", "content": content, **about}
    if "reasoningcontent" in block:
        if "redactedcontent" in (reasoning := inner(block, "reasoningcontent")):
            return {"type": "redacted_thinking"}
        return {"type": "thinking", "text": inner(reasoning, "reasoningtext").get("text")}
    if "guardcontent" in block:
        return {"type": "text", "text": inner(inner(block, "guardcontent"), "text").get("text")}
    if "json" in block:
        return {"type": "text", "text": as_json_text(block["json"], what)}
    if "text" in block:
        return {"type": "text", **block}
    return {"type": "image", "image": block["image"]} if "image" in block else {"type": next(iter(block), "empty")}


def _from_gemini(value: Any, what: str) -> Fields:
    if isinstance(value, str):
        return {"type": "text", "text": value}
    part, keys = _in_one_case(value, what), as_fields(value, what)
    if "functioncall" in part:
        call = _in_one_case(part["functioncall"], f"the functionCall in {what}")
        use = {"type": "tool_use", "id": call.get("id"), "name": call.get("name"), "input": call.get("args", {})}
        return use | flags_of(keys)
    if "functionresponse" in part:
        result = _in_one_case(part["functionresponse"], f"the functionResponse in {what}")
        response = result.get("response", "")
        content = response if isinstance(response, str) else as_json_text(response, what)
        about = {"tool_use_id": result.get("id", ""), "name": result.get("name", "")}
        return {"type": "tool_result", "content": content, **about} | flags_of(keys)
    if "text" in part:
        others = without(keys, "thought", "thoughtsignature", "thought_signature")
        return others | {"type": "thinking" if part.get("thought") is True else "text"}
    for key in {"inlinedata", "filedata"} & part.keys():
        blob = _in_one_case(part[key], f"the data in {what}")
        medium = str(blob.get("mimetype")).partition("/")[0]
        return blob | {"type": medium if medium in _MEDIA else key}
    return {"type": next(iter(part), "empty")}


def _in_one_case(value: Any, what: str) -> Fields:
    """Gemini takes keys in camel case and in snake case."""
    return {key.replace("_", ""): item for key, item in as_fields(value, what).items()}


def anthropic_tool(tool: Fields) -> list[Any] | None:
    """A tool whose parameters are in `input_schema`, or in `inputSchema` as the Model Context Protocol spells it."""
    (function,) = parts_of(tool.get("function"))[:1] or [tool]
    schema = function.get("input_schema", function.get("inputschema"))
    return None if schema is None or "parameters" in function else [_function(function, schema)]


def bedrock_tool(tool: Fields) -> list[Any] | None:
    """A `toolSpec`, or nothing for a cache point among them."""
    if "toolspec" not in tool:
        return [] if tool.keys() == {"cachepoint"} else None
    spec = as_fields(tool["toolspec"], "the toolspec of a tool")
    schema = as_object(spec.get("inputschema", {"json": None}), "a tool's inputSchema")
    return [_function(spec, schema.get("json", schema))]


def gemini_tools(tool: Fields) -> list[Any] | None:
    """The functions that a `Tool` declares."""
    if (entries := tool.get("functiondeclarations", tool.get("function_declarations"))) is None:
        return None
    functions = [_in_one_case(entry, "a function declaration") for entry in as_list(entries, "functionDeclarations")]
    schemas = [_as_json_schema(each.get("parameters", each.get("parametersjsonschema"))) for each in functions]
    return list(map(_function, functions, schemas))


def _function(declared: Fields, parameters: Any) -> Fields:
    function: Fields = {key: declared[key] for key in ("name", "description") if key in declared}
    return function if parameters is None else function | {"parameters": parameters}


def _as_json_schema(schema: Any) -> Any:
    """Gemini writes types in capitals, which templates that look at a type do not know."""
    if isinstance(schema, list):
        return [_as_json_schema(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    converted = {key: _as_json_schema(item) for key, item in schema.items()}
    kind = schema.get("type")
    return converted | {"type": kind.lower()} if isinstance(kind, str) and kind in _GEMINIS_TYPES else converted
