"""OpenAI's Responses API, in which calls, their outputs and reasoning are items beside the messages."""

from aligner_data.errors import BadRow, show
from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.flags import flags_of, refuse_if_off
from aligner_data.reading.records.rules import Findings
from aligner_data.reading.records.values import as_text, is_empty, parts_of
from aligner_data.reading.records.vendors.interface import Fields, VendorSchema, holds_objects, without

_BOOKKEEPING = ("type", "id", "status", "phase")


def messages(fields: Fields, where: str, found: Findings) -> list[Fields] | None:
    """An item as the usual messages. A refusal, which the chat API has too, is the reply's text."""
    kind, item = str(fields.get("type", "")), without(fields, *_BOOKKEEPING)
    if "role" in fields or "from" in fields:
        message = _with_refusal_as_text(item if kind == "message" else fields)
        return [message] if kind == "message" or message is not fields else None
    if kind == "function_call":
        call = {"name": item.get("name"), "arguments": item.get("arguments", {}), "id": item.get("call_id")}
        return [without(item, "name", "arguments", "call_id") | {"role": "function_call", "tool_calls": [call]}]
    if kind == "function_call_output":
        result = {"role": "tool", "content": item.get("output", ""), "tool_call_id": item.get("call_id", "")}
        return [without(item, "output", "call_id") | result]
    if kind == "reasoning":
        # The API gives a summary in place of the reasoning itself, except for models whose weights are open.
        parts = parts_of(item.get("content")) or parts_of(item.get("summary"))
        if not parts:
            found.notes += (notes.HIDDEN_REASONING,)
            return []
        text = "\n\n".join(as_text(part.get("text"), f"the reasoning of {where}") for part in parts)
        for part in parts:
            refuse_if_off(part, f"a part of the reasoning or the call in {where}", found.rules)
        others = without(item, "summary", "encrypted_content")
        return [others | {"role": "reasoning", "content": "", "reasoning_content": text}]
    if kind.endswith(("_call", "_output", "_reference")):
        raise BadRow(
            f"{where} is an item of the type {show(kind)}. Only messages, reasoning, function calls and their outputs "
            "can be read."
        )
    return None


def read_request(request: Fields) -> Fields:
    """The fields that a request means, with its `output` if it has one."""
    given = request.get("input")
    conversation = (
        [{"role": "user", "content": given}] if isinstance(given, str) and not holds_objects(given) else given
    )
    fields = {"system": request.get("instructions"), "tools": request.get("tools")}
    if "output" not in request:
        return fields | {"messages": conversation}
    return fields | {"prompt": conversation, "completion": request["output"]}


def _with_refusal_as_text(message: Fields) -> Fields:
    parts = parts_of(message.get("content"))
    if any("refusal" in part for part in parts):
        texts = [{"text": part["refusal"]} | flags_of(part) if "refusal" in part else part for part in parts]
        return message | {"content": texts}
    if isinstance(message.get("refusal"), str) and message["refusal"] and is_empty(message.get("content")):
        return without(message, "refusal") | {"content": message["refusal"]}
    return message


SCHEMA = VendorSchema(
    name="openai_responses",
    columns=("input", "instructions", "output", "tools"),
    takes=("reply", "prompt"),
    answers=("output",),
    gives_way_to=("alpaca", "messages", "sharegpt", "text"),
    fits=lambda row: holds_objects(row.get("input")) or ("input" in row and "instructions" in row),
    read=read_request,
)
