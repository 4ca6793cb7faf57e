"""Amazon Bedrock's Converse API, in which a content block has no type and is named by its one key."""

from typing import Any

from aligner_data.reading.records.chat.flags import flags_of
from aligner_data.reading.records.chat.keys import FLAG_KEYS
from aligner_data.reading.records.chat.tools import as_json_text
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import as_list, as_object, by_lower_case_keys, parts_of
from aligner_data.reading.records.vendors.anthropic import messages_of_blocks
from aligner_data.reading.records.vendors.interface import Fields

TOOLS_COLUMN = "toolconfig"
_MEDIA = ("image", "document", "video", "audio")
_BLOCKS = frozenset({"tooluse", "toolresult", "reasoningcontent", "guardcontent", "cachepoint", *_MEDIA})


def messages(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """A message with blocks other than `text`, as the usual messages."""
    blocks = parts_of(fields.get("content"))
    names = (block.keys() - FLAG_KEYS for block in blocks)
    if not any(len(name) == 1 and name <= _BLOCKS for name in names):
        return None
    kept = [block for block in blocks if block.keys() != {"cachepoint"}]
    typed = [_typed(block, f"a block of {where}") | flags_of(block) for block in kept]
    return messages_of_blocks(fields, typed, found)


def tools(tool: Fields) -> list[Any] | None:
    """A `toolSpec`, or nothing for a cache point among them."""
    if "toolspec" not in tool:
        return [] if tool.keys() == {"cachepoint"} else None
    spec = _inner(tool, "toolspec", "a tool")
    function: Fields = {key: spec[key] for key in ("name", "description") if key in spec}
    if "inputschema" in spec:
        schema = as_object(spec["inputschema"], "a tool's inputSchema")
        function["parameters"] = schema.get("json", schema)
    return [function]


def tools_of_column(value: Any) -> list[Any]:
    """The tool list in a row's `toolConfig`."""
    return as_list(by_lower_case_keys(as_object(value, "toolConfig")).get("tools", []), "the tools of toolConfig")


def _inner(block: Fields, key: str, what: str) -> Fields:
    return by_lower_case_keys(as_object(block.get(key), f"the {key} of {what}"))


def _typed(block: Fields, what: str) -> Fields:
    """The block as Anthropic's API writes it."""
    if "tooluse" in block:
        use = _inner(block, "tooluse", what)
        return {"type": "tool_use", "id": use.get("tooluseid"), "name": use.get("name"), "input": use.get("input", {})}
    if "toolresult" in block:
        result = _inner(block, "toolresult", what)
        content = [_typed(each, what) for each in parts_of(result.get("content"))] or result.get("content")
        return {
            "type": "tool_result",
            "tool_use_id": result.get("tooluseid", ""),
            "content": content,
            "is_error": str(result.get("status")) == "error",
        }
    if "reasoningcontent" in block:
        reasoning = _inner(block, "reasoningcontent", what)
        if "redactedcontent" in reasoning:
            return {"type": "redacted_thinking"}
        return {"type": "thinking", "text": _inner(reasoning, "reasoningtext", what).get("text")}
    if "guardcontent" in block:
        return {"type": "text", "text": _inner(_inner(block, "guardcontent", what), "text", what).get("text")}
    if "image" in block and not block.keys() & {"json", "text"}:
        return {"type": "image", "image": block["image"]}
    if "json" in block:
        return {"type": "text", "text": as_json_text(block["json"], what)}
    return {"type": "text", **block} if "text" in block else {"type": next(iter(block), "empty")}
