"""Loss flags as other trainers spell them: on a message, on a content part, and on a range of characters.

A key that nothing reads is counted, and refused if it may be such a flag.
"""

import re
from collections.abc import Mapping
from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records import keys, notes
from aligner_data.reading.records.chat.image_parts import IMAGE_PARTS
from aligner_data.reading.records.chat.messages import Turn, kind_and_value, read_turn
from aligner_data.reading.records.lookup import printable
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.values import Fields, as_fields, as_flag, as_list, is_empty, parts_of

Range = tuple[int, int]

# An API's instructions to itself and its receipts, which say nothing to a model.
_TRANSPORT_KEYS = ("cache_control", "annotations", "citations", "logprobs", "signature")
_MESSAGE_KEYS = frozenset(
    {"role", "from", "content", "value", "tool_calls", "function_call", "tools", "functions"}
    | {*keys.REASONING_KEYS, *keys.MEDIA_KEYS, *keys.FLAG_KEYS, *keys.RANGE_KEYS, *_TRANSPORT_KEYS}
)
_RESULT_KEYS = _MESSAGE_KEYS | {"name", "tool_call_id", *keys.RESULT_KEYS}
_PART_KEYS = frozenset({"type", "text", "value", "content", *keys.FLAG_KEYS, *_TRANSPORT_KEYS})
# What we assume anyway. torchtune writes the first two on every message.
_DEFAULTS = {("eot", "True"), ("ipython", "False"), ("prefix", "False"), ("is_error", "False")}
_WORDS_OF_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # in snake case and in camel case
_ABOUT_LOSS = {"loss", "mask", "masked", "train", "trainable", "weight"}
# Any other label, such as an intent, is a class.
_GRADE = re.compile(
    r".*:\s*-?\d.*|[-\d.,\s\[\]]+|true|false|good|bad|chosen|rejected|(in)?correct|wrong|(un)?desirable", re.DOTALL
)


def flagged_turn(fields: Fields, where: str, found: Findings) -> Turn:
    """A message in the usual spelling, with its flags followed and its other keys counted."""
    turn, content = read_turn(fields, where, found), keys.content_of(fields)
    role, parts = turn.message["role"], [] if turn.only_calls else parts_of(content)
    is_text = not isinstance(content, Mapping) and all(str(part.get("type")).endswith("text") for part in parts)
    if role == "tool" and not is_text:
        parts = []  # a tool's data, whose keys are its own
    turn.trained &= not _keys_that_are_off(fields, where, found.rules)
    if turn.trained:
        _follow_inner_flags(turn, fields, parts, where, found)
    for call in parts_of(fields.get("tool_calls")) if turn.trained else ():
        refuse_if_off(call, f"a tool call of {where}", found.rules)
    others = [each for each in fields.items() if each[0] not in (_RESULT_KEYS if role == "tool" else _MESSAGE_KEYS)]
    for part in parts:
        if (kind := kind_and_value(part)[0]) in (*keys.TEXT_PARTS, *keys.REASONING_KEYS):
            others += [(key, value) for key, value in part.items() if key not in _PART_KEYS and key != kind]
    for key, value in others:
        if not (is_empty(value) or key in found.rules.ignore or (key, str(value)) in _DEFAULTS):
            refuse_unknown_flag(key, value, where, found.rules)
            found.notes += (f"{notes.IGNORED_KEY}: {printable(key)}",)
    return turn


def refuse_unknown_flag(key: str, value: Any, where: str, rules: Rules) -> None:
    """Refuses a key that nothing reads if it has a word such as `loss` in its name, or grades the message."""
    if key.lower() not in _MESSAGE_KEYS and _ABOUT_LOSS.intersection(map(str.lower, _WORDS_OF_A_NAME.findall(key))):
        rules.refuse_flag(
            f"{where} has the key {show(key)}, which is named like a loss flag but is not one that can be read. "
            'If it marks text to skip, turn it into "weight": 0 with data.transform.',
            key,
        )
    if key == "label" and _GRADE.fullmatch(str(value).lower()):
        rules.refuse_flag(
            f"{where} has the label {show(value)}, which grades it, as in SteerLM. Every reply would be learned "
            "alike. Write the label into the text, or drop the poor replies, with data.transform.",
            key,
        )


def refuse_if_off(piece: Fields, what: str, rules: Rules) -> None:
    """For one call or the reasoning, which cannot lose their loss alone."""
    if flags := _keys_that_are_off(piece, what, rules):
        refuse_lone_flag(flags, what, rules)


def refuse_lone_flag(flags: list[str], what: str, rules: Rules) -> None:
    """Refuses flags that switch off a reply's reasoning or one of its calls, and not the rest of it."""
    rules.refuse_flag(
        f"{show(flags[0])} takes the loss from {what} alone, but only a whole reply or a part of its visible text can "
        "lose it. Move the flag with data.transform.",
        *flags,
    )


def _keys_that_are_off(fields: Fields, where: str, rules: Rules) -> list[str]:
    flags = {key: as_flag(fields[key]) for key in sorted(keys.FLAG_KEYS.intersection(fields) - rules.ignore)}
    for key, flag in flags.items():
        if flag is None and not is_empty(fields[key]):
            rules.refuse_flag(f"{where} has the {key} {show(fields[key])}. Loss is on or off: use 1 or 0.", key)
    return [key for key, flag in flags.items() if flag == (key in keys.SKIP_KEYS)]


def _follow_inner_flags(turn: Turn, fields: Fields, parts: list[Fields], where: str, found: Findings) -> None:
    """Sets what of a trained turn loses its loss, by the flags on its content parts and on ranges."""
    rules, message, length = found.rules, turn.message, len(turn.message["content"])
    asks = any(as_flag(each.get(key)) for each in (fields, *parts) for key in {*keys.TRAIN_KEYS} - rules.ignore)
    switches = [not _keys_that_are_off(part, f"a part of {where}", rules) for part in parts]
    ranges = [] if all(switches) else _ranges_of_parts(parts, switches, where, rules)
    for key in keys.RANGE_KEYS:
        if not is_empty(fields.get(key)):
            trained, untrained = _marked_ranges(fields[key], length, key, where, rules)
            ranges += untrained + (_gaps(trained, length) if trained else [])
            asks = asks or bool(trained)
    found.asks_loss_on_prompt |= asks and message["role"] != "assistant"
    is_only_text = "tool_calls" not in message and "reasoning_content" not in message
    if (switches and not any(switches)) or (ranges and is_only_text and not _gaps(ranges, length)):
        turn.trained = False
    elif ranges:
        turn.untrained_ranges = _gaps(_gaps(ranges, length), length)


def _ranges_of_parts(parts: list[Fields], switches: list[bool], where: str, rules: Rules) -> list[Range]:
    ranges, start = [], 0
    for part, is_on in zip(parts, switches, strict=True):
        kind, value = kind_and_value(part)
        if kind in keys.TEXT_PARTS:
            end = start + len(str(value))
            ranges += [] if is_on or start == end else [(start, end)]
            start = end
        elif kind in IMAGE_PARTS:
            start += 1
        elif any(switches):
            refuse_if_off(part, f"the {kind} part of {where}", rules)
    return ranges


def _marked_ranges(value: Any, length: int, key: str, where: str, rules: Rules) -> tuple[list[Range], list[Range]]:
    """Axolotl's ranges that are marked for training, which are all that it trains on, and the others."""
    trained: list[Range] = []
    untrained: list[Range] = []
    try:
        for entry in as_list(value, "the ranges"):
            detail = as_fields(entry, "a range")
            first, last = str(detail.get("begin_offset")), str(detail.get("end_offset"))
            if (flag := as_flag(detail.get("train"))) is None or not (first.isdecimal() and last.isdecimal()):
                raise BadRow("a range needs begin_offset, end_offset and train.")
            if (start := int(first)) >= (end := min(int(last) + 1, length)):  # a range includes its end_offset
                raise BadRow("a range holds no character of its message.")
            (trained if flag else untrained).append((start, end))
    except BadRow as error:
        rules.refuse_flag(f"the {key} of {where} cannot be followed: {error}", key)
        return [], []
    if untrained and not trained and _gaps(untrained, length):
        rules.refuse_flag(
            f"the {key} of {where} marks no range for training, so it is unclear whether the text outside its ranges "
            "carries loss. Add a range with train: true.",
            key,
        )
    return trained, untrained


def _gaps(ranges: list[Range], length: int) -> list[Range]:
    """The ranges of a text that none of `ranges` covers, in order."""
    gaps, covered = [], 0
    for start, end in [*sorted(ranges), (length, length)]:
        if start > covered:
            gaps.append((covered, start))
        covered = max(covered, end)
    return gaps
