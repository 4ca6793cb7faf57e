"""Turns what a storage driver raises into an error that is clear and holds no secret.

A driver's own message often quotes the URL or a credential, in any of several encodings. So it is never passed on: the
cause is told by the exception's type, its HTTP status, its error number or its first word.
"""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from aligner_data.errors import AlignerDataError, ConfigError, DataError

_ABOUT_LOGIN = re.compile("Permission|Credential|Authentication|Unauthorized|Forbidden|Gated")
# gcsfs raises a plain OSError, and only its first word says why.
_DENIAL = re.compile(r"(forbidden|unauthori[sz]ed|(access|permission) ?denied|anonymous caller)\b", re.IGNORECASE)
_UNKNOWN_OPTION = re.compile(r"unexpected keyword argument '(\w+)'")
_MUTING = threading.Lock()
_levels_before: list[int] = []  # one for each call under way, in any thread


class MissingObject(DataError):
    """The server answered that there is nothing at the URL."""


@contextmanager
def debug_logs_muted() -> Iterator[None]:
    """A driver's debug log would show URLs and credentials."""
    with _MUTING:
        _levels_before.append(logging.root.manager.disable)
        logging.disable(max(_levels_before[-1], logging.DEBUG))
    try:
        yield
    finally:
        with _MUTING:
            logging.disable(_levels_before.pop())


def missing_driver(protocol: str, shown: str, error: Exception) -> ConfigError:
    """The error for a URL that no installed package opens."""
    package = getattr(error.__cause__, "name", None)
    fix = f"Run `pip install {package.partition('.')[0]}`" if package else "Check the spelling, or install one"
    return ConfigError(f"{shown} needs an fsspec driver for {protocol}://, and none is installed. {fix}.")


def broken_download(shown: str, cause: str) -> DataError:
    """The error for a connection that ended in the middle of a file."""
    return DataError(f"{shown} cannot be read: the connection broke off before the end ({cause}). Run again.")


def explained(error: BaseException, shown: str, is_download: bool) -> AlignerDataError:
    """Our error for a driver's."""
    # fsspec reports every failed HTTP request as a missing file, with the real failure as its cause.
    causes = [error]
    while causes[-1].__cause__ is not None and len(causes) < 10:
        causes.append(causes[-1].__cause__)
    status = next(filter(None, map(_http_status, causes)), None)
    names = " ".join(type(each).__name__ for each in causes)
    deepest = causes[-1]
    cause = f"HTTP {status}" if status else type(deepest).__name__
    if not status and type(deepest).__module__ == "builtins" and isinstance(deepest, OSError) and deepest.errno:
        cause = os.strerror(deepest.errno)
    if option := isinstance(error, TypeError) and _UNKNOWN_OPTION.search(str(error)):
        return ConfigError(f"The driver for {shown} has no option {option[1]!r}. Correct the source's storage_options.")
    if status in (401, 403) or _ABOUT_LOGIN.search(names) or any(_DENIAL.match(str(each)) for each in causes):
        return DataError(
            f"{shown} cannot be read: access was denied ({cause}). The server refused the login. Check the credentials "
            "in the source's storage_options or in the environment, that they may read and list it, and that a signed "
            "URL is still valid."
        )
    if status in (404, 410) or (not status and ("NotFound" in type(deepest).__name__)):
        return MissingObject(f"{shown} does not exist. Check the URL.")
    if is_download and not status:
        return broken_download(shown, cause)
    return DataError(
        f"{shown} cannot be reached ({cause}). Check the URL, the source's storage_options and the network, "
        "and run again."
    )


def _http_status(error: BaseException) -> int | None:
    """The status as aiohttp, gcsfs, botocore or huggingface_hub keeps it."""
    response = getattr(error, "response", None)
    found = [vars(error).get("status"), vars(error).get("code"), getattr(response, "status_code", None)]
    if isinstance(response, dict):
        found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return next((status for status in found if isinstance(status, int) and status >= 400), None)
