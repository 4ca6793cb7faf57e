"""Counts the keys of a message that nothing reads, so that none is ignored silently."""

from typing import Any

from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.flags import FLAG_KEYS, RANGE_KEYS
from aligner_data.reading.records.chat.messages import MEDIA_KEYS, REASONING_KEYS, TEXT_PARTS, kind_and_value
from aligner_data.reading.records.values import is_empty

# An API's instructions to itself and its receipts, which say nothing to a model.
_TRANSPORT_KEYS = ("cache_control", "annotations", "citations", "logprobs", "signature")
_MESSAGE_KEYS = frozenset(
    {"role", "from", "content", "value", "tool_calls", "function_call", "tools", "functions"}
    | {*REASONING_KEYS, *MEDIA_KEYS, *FLAG_KEYS, *RANGE_KEYS, *_TRANSPORT_KEYS}
)
_RESULT_KEYS = _MESSAGE_KEYS | {"name", "tool_call_id"}
_PART_KEYS = frozenset({"type", "text", "value", "content", *FLAG_KEYS, *_TRANSPORT_KEYS})


def ignored_keys(role: str, fields: dict[str, Any], parts: list[dict[str, Any]]) -> list[str]:
    """A note for each key that holds something and is not read.

    Args:
        role: The message's role, as it was read.
        fields: Its keys in the file, in lower case.
        parts: Its content parts, likewise, if it has any.
    """
    known = _RESULT_KEYS if role == "tool" else _MESSAGE_KEYS
    others = [(key, value) for key, value in fields.items() if key not in known]
    for part in parts:
        if (kind := kind_and_value(part)[0]) in TEXT_PARTS or kind in REASONING_KEYS:
            others += [(key, value) for key, value in part.items() if key not in _PART_KEYS and key != kind]
    return [
        notes.STEERLM_LABEL if key == "label" else notes.about(notes.IGNORED_KEY, key)
        for key, value in others
        if not is_empty(value) and not _is_default(key, value)
    ]


def _is_default(key: str, value: Any) -> bool:
    """Whether the key says what we assume anyway. torchtune writes the first two on every message."""
    return (key, str(value)) in {("eot", "True"), ("ipython", "False"), ("prefix", "False"), ("is_error", "False")}
