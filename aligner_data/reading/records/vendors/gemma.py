"""Gemma's replies, which hold their calls, the `tool_responses` to them, and the text that follows those."""

from aligner_data.errors import BadRow
from aligner_data.reading.records.chat.flags import flags_of
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import as_list, as_object, by_lower_case_keys, is_empty
from aligner_data.reading.records.vendors.interface import Fields, without


def messages(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """Such a reply as the message that calls, one for each result, and the one that answers."""
    if is_empty(fields.get("tool_responses")):
        return None
    what, results = f"the tool_responses of {where}", []
    for entry in as_list(fields["tool_responses"], what):
        result = by_lower_case_keys(as_object(entry, what))
        if "response" not in result:
            raise BadRow(f'an entry of {what} has no "response".')
        results.append(without(result, "response") | {"role": "tool", "content": result["response"]})
    rest, text = without(fields, "tool_responses", "content"), fields.get("content")
    if is_empty(fields.get("tool_calls")):
        return results if is_empty(text) else [*results, rest | {"content": text}]
    answer = [] if is_empty(text) else [flags_of(fields) | {"role": "assistant", "content": text}]
    return [rest, *results, *answer]
