"""Loss flags as other trainers spell them: on a message, on a content part, and on a range of characters."""

from collections.abc import Mapping
from typing import Any

from aligner_data.errors import BadRow
from aligner_data.reading.records import notes
from aligner_data.reading.records.chat.messages import TEXT_PARTS, WEIGHT_KEYS, Turn, kind_and_value
from aligner_data.reading.records.values import as_flag, as_list, as_object, by_lower_case_keys, is_empty

# True under these keys means that the text carries no loss.
_SKIP_KEYS = ("masked", "no_loss", "skip_loss", "ignore_loss", "mask_loss")
# True under these is a decision to train. Under the others it may be a default that a converter wrote everywhere.
_TRAIN_KEYS = ("train", "training", "trainable", "is_trainable", "should_train", "train_on")
FLAG_KEYS = frozenset(
    (*WEIGHT_KEYS, *_SKIP_KEYS, *_TRAIN_KEYS, "loss_mask", "step_loss_mask", "loss_scale", "compute_loss", "learn")
)
RANGE_KEYS = ("train_detail", "training_detail")

Range = tuple[int, int]


def follow_flags(turn: Turn, fields: dict[str, Any], parts: list[dict[str, Any]], found: list[str]) -> None:
    """Sets what of a turn carries loss.

    Args:
        turn: The message as it was read.
        fields: Its keys in the file, in lower case.
        parts: Its content parts, likewise, if it has any.
        found: Takes a note for each flag that cannot be followed.
    """
    if not _is_on(fields, found):
        turn.trained = False
    if not turn.trained:
        return
    message = turn.message
    if message["role"] != "assistant" and any(as_flag(fields.get(key)) for key in _TRAIN_KEYS):
        found.append(notes.FLAG_ON_PROMPT)
    switches = [_is_on(part, found) for part in parts]
    ranges = [] if all(switches) else _ranges_of_parts(parts, switches, found)
    for key in RANGE_KEYS:
        if key in fields and not is_empty(fields[key]):
            try:
                ranges += _ranges_of_details(fields[key], len(message["content"]), found)
            except BadRow:
                found.append(notes.about(notes.UNFOLLOWED_FLAG, key))
    is_only_text = "tool_calls" not in message and "reasoning_content" not in message
    if (switches and not any(switches)) or (ranges and is_only_text and not _gaps(ranges, len(message["content"]))):
        turn.trained = False
    elif ranges:
        turn.untrained_ranges = _gaps(_gaps(ranges, len(message["content"])), len(message["content"]))


def flags_of(part: Mapping[str, Any]) -> dict[str, Any]:
    """The loss flags among a content part's keys, for the part that it is translated into."""
    return {key: value for key, value in part.items() if key in FLAG_KEYS}


def note_if_off(piece: dict[str, Any], found: list[str]) -> None:
    """Adds a note to `found` if a flag switches off one call or the reasoning, which cannot lose their loss alone."""
    if not _is_on(piece, found):
        found.append(notes.about(notes.UNFOLLOWED_FLAG, min(FLAG_KEYS.intersection(piece))))


def _is_on(fields: Mapping[str, Any], found: list[str]) -> bool:
    is_on = True
    for key in sorted(FLAG_KEYS.intersection(fields)):
        flag = as_flag(fields[key])
        if flag is not None:
            is_on = is_on and flag != (key in _SKIP_KEYS)
        elif not is_empty(fields[key]):
            found.append(notes.about(notes.UNFOLLOWED_FLAG, key))
    return is_on


def _ranges_of_parts(parts: list[dict[str, Any]], switches: list[bool], found: list[str]) -> list[Range]:
    ranges, start = [], 0
    for part, is_on in zip(parts, switches, strict=True):
        kind, value = kind_and_value(part)
        if kind in TEXT_PARTS:
            end = start + len(str(value))
            ranges += [] if is_on or start == end else [(start, end)]
            start = end
        elif any(switches):
            note_if_off(part, found)
    return ranges


def _ranges_of_details(value: Any, length: int, found: list[str]) -> list[Range]:
    """Axolotl's ranges. Each includes its `end_offset`, and it trains only on those that are marked for training."""
    marked: dict[bool, list[Range]] = {True: [], False: []}
    for entry in as_list(value, "the ranges"):
        detail = by_lower_case_keys(as_object(entry, "a range"))
        first, last, flag = detail.get("begin_offset"), detail.get("end_offset"), as_flag(detail.get("train"))
        if flag is None or not all(str(offset).isdecimal() for offset in (first, last)):
            raise BadRow("a range needs begin_offset, end_offset and train.")
        start, end = int(str(first)), min(int(str(last)) + 1, length)
        if start >= end:
            raise BadRow("a range holds no character of its message.")
        marked[flag].append((start, end))
    if marked[True]:
        return marked[False] + _gaps(marked[True], length)
    if _gaps(marked[False], length):
        found.append(notes.RANGES_WITH_GAPS)
    return marked[False]


def _gaps(ranges: list[Range], length: int) -> list[Range]:
    """The ranges of a text that none of `ranges` covers, in order."""
    gaps, covered = [], 0
    for start, end in [*sorted(ranges), (length, length)]:
        if start > covered:
            gaps.append((covered, start))
        covered = max(covered, end)
    return gaps
