"""Anthropic's Messages API, in which a tool's result is a block of a user's message.

Its `text`, `thinking` and `tool_use` blocks are among the usual content parts already.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.messages import content_parts
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import is_empty, parts_of
from aligner_data.reading.records.vendors.interface import Fields, without


def messages(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """A message with `tool_result` or `redacted_thinking` blocks, as the usual messages."""
    blocks = parts_of(fields.get("content"))
    if not any(str(block.get("type")) in ("tool_result", "redacted_thinking") for block in blocks):
        return None
    return messages_of_blocks(fields, blocks, found)


def messages_of_blocks(fields: Fields, blocks: list[Fields], found: Findings) -> list[Fields]:
    """A tool's message for each result, and the speaker's for each run of other blocks. All keep its other keys."""
    readable = [block for block in blocks if str(block.get("type")) != "redacted_thinking"]
    if len(readable) < len(blocks):
        found.notes += (notes.HIDDEN_REASONING,)
    translated: list[Fields] = []
    for are_results, run in groupby(readable, key=lambda block: str(block.get("type")) == "tool_result"):
        alike = list(run)
        translated += (
            [fields | _result(block, found) for block in alike] if are_results else [fields | {"content": alike}]
        )
    return translated or [fields | {"content": ""}]


def tools(tool: Fields) -> list[Any] | None:
    """A tool whose parameters are in `input_schema`, or in `inputSchema` as the Model Context Protocol spells it."""
    (function,) = parts_of(tool.get("function"))[:1] or [tool]
    schema = function.get("input_schema", function.get("inputschema"))
    if schema is None or "parameters" in function:
        return None
    return [{key: function[key] for key in ("name", "description") if key in function} | {"parameters": schema}]


def _result(block: Fields, found: Findings) -> Fields:
    content = "" if is_empty(block.get("content")) else block["content"]
    # A list of unknown blocks would pass as a tool's data, so they are read here, where they are refused.
    if not isinstance(content, Mapping) and parts_of(content):
        content = content_parts(content, "a tool result", found)[0]
    result = {"role": "tool", "content": content, "tool_call_id": block.get("tool_use_id", "")}
    return without(block, "type", "tool_use_id") | result
