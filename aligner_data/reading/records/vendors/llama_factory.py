"""LLaMA-Factory's `function_call` turns, in which a think block may stand before the call."""

import re

from aligner_data.reading.records.chat.keys import CALL_ROLES
from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.vendors.interface import Fields, without

_THOUGHT_AND_CALL = re.compile(r"\s*(<think>.*?</think>)\s*(?:<tool_call>(.*)</tool_call>\s*|(.*))", re.DOTALL)


def messages(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """Such a turn as a reply with the call. The block stays in its text, where the encoder finds it."""
    text = fields.get("content", fields.get("value"))
    if folded(fields.get("role", fields.get("from"))) not in CALL_ROLES or not isinstance(text, str):
        return None
    if not (match := _THOUGHT_AND_CALL.fullmatch(text)) or not (call := (match[2] or match[3] or "").strip()):
        return None
    return [without(fields, "from", "value") | {"role": "assistant", "content": match[1], "tool_calls": call}]
