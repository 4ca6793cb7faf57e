"""The errors that a user's mistake raises. Each message gives the place, the value, the rule and a fix."""

import difflib
import re
import reprlib
import shlex
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

HIDDEN = "***"
# It ends each refusal that rules version 1 does not have.
FOR_SAVED_RUNS = "For a saved run, set data.rules_version=1."
# A `Path` keeps only one of a URL's two slashes. A password may hold a slash or a space that was not escaped, so what
# follows the colon is a port only if it is a number.
_LOGIN = re.compile(r"(\w\w://?)(?:[^\s/?#:@\[]*:(?![:\s]|\d+(?:[/?#:,\s'\")]|$))[^@\n]*@(?:[^\s/?#]*@)?|[^\s/?#]*@)")
# Outside the web, "?" is also a glob's wildcard.
_QUERY = re.compile(r"(https?:/[^\s?#]*[?#]|\w\w:/[^\s?]*\?(?=[\w.-]+=))\S*[^\s.,:;'\")\]}]", re.IGNORECASE)
# Hydra reads such a value as the text that it is.
_BARE_VALUE = re.compile(r"(?!(?:null|true|false|inf|nan)$)[a-z_/][\w./:@+-]*", re.ASCII | re.IGNORECASE)


class AlignerDataError(ValueError):
    """Base of every error that bad input raises. Its message never holds a URL's password or query."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*(hide_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class ConfigError(AlignerDataError):
    """A key or an argument has a value that cannot work."""


class NothingHeldOutError(ConfigError):
    """No row can be kept apart for validation."""


class NoStepFitsError(ConfigError):
    """An epoch is shorter than a step."""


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


def hide_secrets(text: str) -> str:
    """`text` with stars for the login and the query of each URL in it."""
    return _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub(rf"\1{HIDDEN}@", text))


def safe_cause(error: Exception) -> Exception | None:
    """A library's error to raise ours from, or None if a traceback would print a URL's secret with it."""
    return error if hide_secrets(str(error)) == str(error) else None


def setting(key: str, value: object) -> str:
    """`key=value` as advice that is safe to paste into a shell, and that Hydra reads back as this text or list."""
    return shlex.quote(f"{key}={_for_hydra(value)}")


def _for_hydra(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_for_hydra, value))}]"
    if not isinstance(value, str) or _BARE_VALUE.fullmatch(value):
        return str(value)
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # OmegaConf would take it for an interpolation
    return QuotedString(text, Quote.double).with_quotes()


class _Short(reprlib.Repr):
    """Hides secrets before it shortens a text, since half a URL is not recognized."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(hide_secrets(x if len(x) <= 2000 else x[:1000] + x[-1000:]), level)

    def repr_instance(self, x: Any, level: int) -> str:
        return self.repr_str(str(x), level) if isinstance(x, PurePath) else super().repr_instance(x, level)


_short = _Short()
_short.maxstring = _short.maxother = 60
_short.maxlevel = 2


def show(value: Any) -> str:
    """The value for a message: short, and with control characters escaped."""
    shown = _short.repr(value)
    return f'"{shown[1:-1]}"' if isinstance(value, str) and '"' not in shown else shown


def suggest(wrong: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or lists them all if none is near."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(wrong), names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use one of: {', '.join(names)}."
