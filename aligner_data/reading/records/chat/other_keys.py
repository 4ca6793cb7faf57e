"""The keys of a message that nothing reads. Each is counted, and one that may be about the loss is refused."""

import re
from typing import Any

from aligner_data.errors import show
from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.keys import FLAG_KEYS, MEDIA_KEYS, RANGE_KEYS, REASONING_KEYS, TEXT_PARTS
from aligner_data.reading.records.chat.messages import kind_and_value
from aligner_data.reading.records.lookup import printable
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.values import is_empty

# An API's instructions to itself and its receipts, which say nothing to a model.
_TRANSPORT_KEYS = ("cache_control", "annotations", "citations", "logprobs", "signature")
_MESSAGE_KEYS = frozenset(
    {"role", "from", "content", "value", "tool_calls", "function_call", "tools", "functions"}
    | {*REASONING_KEYS, *MEDIA_KEYS, *FLAG_KEYS, *RANGE_KEYS, *_TRANSPORT_KEYS}
)
_RESULT_KEYS = _MESSAGE_KEYS | {"name", "tool_call_id"}
_PART_KEYS = frozenset({"type", "text", "value", "content", *FLAG_KEYS, *_TRANSPORT_KEYS})
# What we assume anyway. torchtune writes the first two on every message.
_DEFAULTS = {("eot", "True"), ("ipython", "False"), ("prefix", "False"), ("is_error", "False")}
_WORDS_OF_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # in snake case and in camel case
_ABOUT_LOSS = {"loss", "mask", "train", "weight"}
# Any other label, such as an intent, is a class.
_GRADE = re.compile(
    r".*:\s*-?\d.*|[-\d.,\s\[\]]+|true|false|good|bad|chosen|rejected|(in)?correct|wrong|(un)?desirable", re.DOTALL
)


def check_other_keys(
    role: str, fields: dict[str, Any], parts: list[dict[str, Any]], where: str, found: Findings
) -> None:
    """Looks at each key of a message and its text parts that holds something and is not read."""
    known, rules = _RESULT_KEYS if role == "tool" else _MESSAGE_KEYS, found.rules
    others = [(key, value) for key, value in fields.items() if key not in known]
    for part in parts:
        if (kind := kind_and_value(part)[0]) in TEXT_PARTS or kind in REASONING_KEYS:
            others += [(key, value) for key, value in part.items() if key not in _PART_KEYS and key != kind]
    for key, value in others:
        if is_empty(value) or key in rules.ignore or (key, str(value)) in _DEFAULTS:
            continue
        refuse_unknown_flag(key, where, rules)
        if key == "label" and _GRADE.fullmatch(str(value).lower()):
            rules.refuse_flag(
                f"{where} has the label {show(value)}, which grades it, as in SteerLM. Every reply would be learned "
                "alike. Write the label into the text, or drop the poor replies, with data.transform.",
                key,
            )
        found.notes += (f"{notes.IGNORED_KEY}: {printable(key)}",)


def refuse_unknown_flag(key: str, where: str, rules: Rules) -> None:
    """Refuses a key that nothing reads if it has a word such as `loss` in its name."""
    if key.lower() not in _MESSAGE_KEYS and _ABOUT_LOSS.intersection(map(str.lower, _WORDS_OF_A_NAME.findall(key))):
        rules.refuse_flag(
            f"{where} has the key {show(key)}, which is named like a loss flag but is not one that can be read. "
            'If it marks text to skip, turn it into "weight": 0 with data.transform.',
            key,
        )
