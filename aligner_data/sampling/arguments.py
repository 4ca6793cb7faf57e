"""Checks of the counts, sizes and flags that a caller passes."""

import operator
from typing import Any

from aligner_data.errors import ConfigError


def check_divisible(key: str, size: int, micro_key: str, micro_batch_size: int, ranks: int) -> None:
    """Refuse a global batch size that does not give every rank the same whole micro-batches."""
    unit = micro_batch_size * ranks
    if size % unit:
        below = size - size % unit
        choices = f"{below} or {below + unit}" if below else f"{unit}, or a smaller {micro_key}"
        raise ConfigError(
            f"{key}={size} is not a multiple of {micro_key} ({micro_batch_size}) x data-parallel size ({ranks}). "
            f"Use {choices}."
        )


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    """Read an argument as an int. Floats are refused, since they lose counts above 2^24 or 2^53."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ConfigError(f"{name}={value!r} is not a whole number. Pass an int.") from None
    if least is not None and number < least:
        raise ConfigError(f"{name}={number} is too small. Use {least} or more.")
    return number


def flag(name: str, value: object) -> bool:
    """Read an argument as a bool. Truthiness would not do, because the text "false" is true."""
    if value not in (True, False):
        raise ConfigError(f"{name}={value!r} is not a bool. Pass True or False.")
    return bool(value)
