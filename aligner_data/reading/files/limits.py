"""What every record must satisfy, whatever its format: a size, a depth, and text that is Unicode."""

import math
import re
from collections.abc import Mapping
from typing import Any

import orjson

from aligner_data.errors import FOR_SAVED_RUNS, BadRow

# A million tokens of text are about 4 MiB, and real tool definitions nest about 15 deep.
MAX_RECORD_BYTES = 64 * 2**20
# The deepest value that orjson writes, which lets `check_row` leave the walk to it.
MAX_DEPTH = 254
# A value takes up to 100 bytes in Python, so without this a record of empty lists could take gigabytes.
MAX_VALUES = 2**22
_CHARACTERS_AT_A_TIME = 2**20

TOO_MANY_VALUES = f"the record has more values than the limit of {MAX_VALUES:,}. Split it. {FOR_SAVED_RUNS}"
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB."
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels."

# Files are decoded with `surrogateescape`, which turns each byte that is not UTF-8 into one of these.
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def wrong_encoding(encoding: str = "utf-8") -> str:
    """The message for bytes that the encoding does not fit."""
    name = "UTF-8" if encoding == "utf-8" else encoding
    return (
        f"the text is not {name}. Save the file as UTF-8, or set the source's `encoding` to the file's own, as in "
        "{path: FILE, encoding: cp1252}. Windows programs often write cp1252 or utf-16."
    )


def most_values(rules_version: int) -> float:
    """The limit on the strings, numbers, lists and objects of one record."""
    return MAX_VALUES if rules_version > 1 else math.inf


def has_more_values(text: str, most: float) -> bool:
    """Whether JSON text, which may be cut short, holds more than `most` values. It builds none of them."""
    if len(text) <= most or text.count(",") + text.count("[") + text.count("{") <= most:
        return False
    text, count, is_in_string = text.replace("\\\\", "").replace('\\"', ""), 0, 0
    for start in range(0, len(text), _CHARACTERS_AT_A_TIME):
        parts = text[start : start + _CHARACTERS_AT_A_TIME].split('"')
        count += sum(map("".join(parts[is_in_string::2]).count, ",[{"))
        is_in_string = (is_in_string + len(parts) - 1) % 2
        if count > most:
            return True
    return False


def check_row(row: Any) -> None:
    """Raise `BadRow` if a value is too large or too deep, or holds text that no tokenizer can take."""
    try:
        size = len(orjson.dumps(row, default=lambda _: None))
    except TypeError:
        # orjson also refuses harmless values, such as integers of over 64 bits.
        size = _checked_size(row, depth=1)
    if size > MAX_RECORD_BYTES:
        raise BadRow(TOO_LARGE)


def approximate_size(row: Any) -> int:
    """About how many bytes a record in memory holds."""
    try:
        return len(orjson.dumps(row, default=lambda other: " " * getattr(other, "nbytes", 0)))
    except TypeError:
        try:
            return _checked_size(row, depth=1)
        except BadRow:
            return 0


def _checked_size(value: Any, depth: int) -> int:
    if isinstance(value, str):
        if found := _SURROGATE.search(value):
            code = ord(found[0])
            if UNDECODED_BYTE.match(found[0]):
                raise BadRow(f"at the byte 0x{code & 0xFF:02x}, {wrong_encoding()}")
            raise BadRow(f"the text holds \\u{code:04x}, a lone surrogate: half of a character that was cut in two.")
        return len(value.encode())
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if not isinstance(value, list | tuple):
        return 1
    if depth > MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    return sum([_checked_size(item, depth + 1) for item in value])
