"""Loss flags as other trainers spell them: on a message, on a content part, and on a range of characters."""

from collections.abc import Mapping
from typing import Any

from aligner_data.errors import BadRow, show
from aligner_data.reading.records.chat.keys import FLAG_KEYS, RANGE_KEYS, SKIP_KEYS, TEXT_PARTS, TRAIN_KEYS
from aligner_data.reading.records.chat.messages import Turn, kind_and_value
from aligner_data.reading.records.images import IMAGE_PARTS
from aligner_data.reading.records.rules import Findings, Rules
from aligner_data.reading.records.values import as_flag, as_list, as_object, by_lower_case_keys, is_empty

Range = tuple[int, int]


def follow_flags(turn: Turn, fields: dict[str, Any], parts: list[dict[str, Any]], where: str, found: Findings) -> None:
    """Sets what of a turn carries loss, from the message's keys and those of its content parts."""
    rules, message = found.rules, turn.message
    turn.trained &= not _keys_that_are_off(fields, where, rules)
    if not turn.trained:
        return
    if message["role"] != "assistant":
        flags = (each.get(key) for each in (fields, *parts) for key in TRAIN_KEYS if key not in rules.ignore)
        found.asks_loss_on_prompt |= any(map(as_flag, flags))
    switches = [not _keys_that_are_off(part, f"a part of {where}", rules) for part in parts]
    ranges = _ranges_of_parts(parts, switches, where, rules) if not all(switches) else []
    length = len(message["content"])
    for key in RANGE_KEYS:
        if key in fields and not is_empty(fields[key]):
            ranges += _ranges_of_details(fields[key], length, key, where, rules)
    is_only_text = "tool_calls" not in message and "reasoning_content" not in message
    if (switches and not any(switches)) or (ranges and is_only_text and not _gaps(ranges, length)):
        turn.trained = False
    elif ranges:
        turn.untrained_ranges = _gaps(_gaps(ranges, length), length)


def flags_of(part: Mapping[str, Any]) -> dict[str, Any]:
    """The loss flags among a content part's keys, for the part that it is translated into."""
    return {key: value for key, value in part.items() if key in FLAG_KEYS}


def refuse_if_off(piece: Mapping[str, Any], what: str, rules: Rules) -> None:
    """For one call or the reasoning, which cannot lose their loss alone."""
    if keys := _keys_that_are_off(piece, what, rules):
        refuse_lone_flag(keys, what, rules)


def refuse_lone_flag(keys: list[str], what: str, rules: Rules) -> None:
    """Refuses flags that switch off a reply's reasoning or one of its calls, and not the rest of it."""
    rules.refuse_flag(
        f"{show(keys[0])} takes the loss from {what} alone, but only a whole reply or a part of its visible text can "
        "lose it. Move the flag with data.transform.",
        *keys,
    )


def _keys_that_are_off(fields: Mapping[str, Any], where: str, rules: Rules) -> list[str]:
    keys = []
    for key in sorted(FLAG_KEYS.intersection(fields) - rules.ignore):
        flag = as_flag(fields[key])
        if flag is None and not is_empty(fields[key]):
            rules.refuse_flag(f"{where} has the {key} {show(fields[key])}. Loss is on or off: use 1 or 0.", key)
        elif flag == (key in SKIP_KEYS):
            keys.append(key)
    return keys


def _ranges_of_parts(parts: list[dict[str, Any]], switches: list[bool], where: str, rules: Rules) -> list[Range]:
    ranges, start = [], 0
    for part, is_on in zip(parts, switches, strict=True):
        kind, value = kind_and_value(part)
        if kind in TEXT_PARTS:
            end = start + len(str(value))
            ranges += [] if is_on or start == end else [(start, end)]
            start = end
        elif kind in IMAGE_PARTS:
            start += 1
        elif any(switches):
            refuse_if_off(part, f"the {kind} part of {where}", rules)
    return ranges


def _ranges_of_details(value: Any, length: int, key: str, where: str, rules: Rules) -> list[Range]:
    """Axolotl's ranges. It trains only on those that are marked for training."""
    marked: dict[bool, list[Range]] = {True: [], False: []}
    try:
        for entry in as_list(value, "the ranges"):
            is_trained, start, end = _marked_range(entry, length)
            marked[is_trained].append((start, end))
    except BadRow as error:
        rules.refuse_flag(f"the {key} of {where} cannot be followed: {error}", key)
        return []
    if marked[True]:
        return marked[False] + _gaps(marked[True], length)
    if marked[False] and _gaps(marked[False], length):
        rules.refuse_flag(
            f"the {key} of {where} marks no range for training, so it is unclear whether the text outside its ranges "
            "carries loss. Add a range with train: true.",
            key,
        )
    return marked[False]


def _marked_range(entry: Any, length: int) -> tuple[bool, int, int]:
    detail = by_lower_case_keys(as_object(entry, "a range"))
    first, last, flag = detail.get("begin_offset"), detail.get("end_offset"), as_flag(detail.get("train"))
    if flag is None or not all(str(offset).isdecimal() for offset in (first, last)):
        raise BadRow("a range needs begin_offset, end_offset and train.")
    start, end = int(str(first)), min(int(str(last)) + 1, length)  # a range includes its end_offset
    if start >= end:
        raise BadRow("a range holds no character of its message.")
    return flag, start, end


def _gaps(ranges: list[Range], length: int) -> list[Range]:
    """The ranges of a text that none of `ranges` covers, in order."""
    gaps, covered = [], 0
    for start, end in [*sorted(ranges), (length, length)]:
        if start > covered:
            gaps.append((covered, start))
        covered = max(covered, end)
    return gaps
