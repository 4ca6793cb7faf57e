"""Tells a URL from a path, and takes the secrets out of one."""

import re
from typing import NamedTuple

# fsspec chains file systems with "::", as in simplecache::s3://bucket/key or zip://a.jsonl::s3://bucket/a.zip.
_URL_START = re.compile(r"(?:[A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
# A password may hold a slash that was not escaped. What follows the colon is a port only if it is a number.
_LOGIN = re.compile(r"(?<=://)(?:[^/?#:@\[]*:(?!\d+(?:[/?#]|$))[^@]*@(?:[^/?#]*@)?|[^/?#]*@)")
# Outside the web, "?" is also a glob's wildcard.
_WEB_QUERY = re.compile(r"[?#].*", re.DOTALL)
_OTHER_QUERY = re.compile(r"\?[\w.-]+=.*", re.DOTALL)
_LINK_SEPARATOR = re.compile(r"::(?=[A-Za-z][\w+.-]+:[:/])")


class UrlParts(NamedTuple):
    """A URL in parts, which give it back when they are joined."""

    scheme: str  # with its "://", and any caches chained before it
    login: str  # with its "@"
    location: str  # the host or bucket, and the path
    query: str  # with its "?"
    container: str  # with its "::": the URL of the archive that the path lies in


def is_url(path: object) -> bool:
    """Whether a source's path is for fsspec."""
    return isinstance(path, str) and _URL_START.match(path) is not None


def split_url(url: str) -> UrlParts:
    start = url.index("://") + len("://")
    separator = _LINK_SEPARATOR.search(url, start)
    link = url[: separator.start()] if separator else url
    login = found[0] if (found := _LOGIN.match(link, start)) else ""
    is_web = link[:start].lower().endswith(("http://", "https://"))
    query = found[0] if (found := (_WEB_QUERY if is_web else _OTHER_QUERY).search(link, start + len(login))) else ""
    return UrlParts(link[:start], login, link[start + len(login) : len(link) - len(query)], query, url[len(link) :])


def public_url(path: str) -> str:
    """A path as it may be shown and stored."""
    if not is_url(path):
        return path
    parts = split_url(path)
    return parts.scheme + parts.location + (parts.container and "::" + public_url(parts.container[2:]))
