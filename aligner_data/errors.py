"""The errors that a user's mistake raises. Each message gives the place, the value, the rule and a fix."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import Any

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60
_short.maxlevel = 2


class AlignerDataError(ValueError):
    """Base of every error that bad input raises."""


class ConfigError(AlignerDataError):
    """A key or an argument has a value that cannot work."""


class NoStepFitsError(ConfigError):
    """An epoch is shorter than a step. The rows themselves can still be looked at."""


class DataError(AlignerDataError):
    """A file, a row or the cache cannot be read or written."""


class ResumeError(AlignerDataError):
    """A data state does not belong to this data or to this batch."""


class Dropped(Exception):
    """A well-formed row that is left out. The argument is a short fixed reason, which the report counts."""


class BadRow(Exception):
    """A malformed row, which `bad_rows` turns into an error or a counted drop.

    The argument says what is wrong in whole sentences. The caller adds the location and the way to skip it.
    """


def show(value: Any) -> str:
    """The value for a message: short, and with control characters escaped."""
    shown = _short.repr(value)
    return f'"{shown[1:-1]}"' if isinstance(value, str) and '"' not in shown else shown


def suggest(wrong: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or lists them all if none is near."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(wrong), names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use one of: {', '.join(names)}."
