"""The errors that a user's mistake raises. Each message gives the place, the value, the rule and a fix."""

import difflib
from collections.abc import Iterable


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


def suggest(wrong: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or lists them all if none is near."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(wrong), names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use one of: {', '.join(names)}."
