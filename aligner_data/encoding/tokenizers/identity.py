"""Tell whether a tokenizer's files have changed, without loading them."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from aligner_data.encoding.tokenizers.loading import BUILTIN, chatml_template

_TOKENIZER_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".tiktoken", ".spm", ".py")
_LARGEST_HASHED_BYTES = 2**26


def files_identity(name: str, tokenizer_kwargs: Mapping[str, Any], *, ask_hub: bool) -> Any:
    """A JSON value that changes whenever a tokenizer's files do, or None if they cannot be found.

    With `ask_hub`, one request asks for a hub tokenizer's newest commit. Otherwise, or if the hub does not answer, the
    commit is the one that was last downloaded.
    """
    if name == BUILTIN:
        return chatml_template()
    if Path(name).is_dir():
        return _folder_identity(Path(name, tokenizer_kwargs.get("subfolder") or ""))
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or Path(name).exists():
        return None
    revision = str(tokenizer_kwargs.get("revision") or "")
    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    newest = _newest_commit(name, revision, tokenizer_kwargs) if ask_hub else None
    return newest or _downloaded_commit(name, revision or "main", tokenizer_kwargs)


def _folder_identity(folder: Path) -> list[Any] | None:
    def describe(path: Path) -> Any:
        status = path.stat()
        if path.suffix in _TOKENIZER_SUFFIXES and status.st_size <= _LARGEST_HASHED_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]  # mostly weights, which take long to read

    try:
        paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
        return [[str(path.relative_to(folder)), describe(path)] for path in paths if path.is_file()]
    except OSError:
        return None


def _newest_commit(name: str, revision: str, tokenizer_kwargs: Mapping[str, Any]) -> str | None:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE or tokenizer_kwargs.get("local_files_only"):
        return None
    # `HfApi.model_info` makes the same request, but importing it takes as long as all the rest of a warm start.
    from huggingface_hub.utils import build_hf_headers, get_session

    with suppress(Exception):  # Each HTTP library that the hub's client has used has errors of its own.
        response = get_session().get(
            f"{constants.ENDPOINT}/api/models/{name}" + (revision and f"/revision/{quote(revision, safe='')}"),
            headers=build_hf_headers(token=tokenizer_kwargs.get("token")),
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
        return str(response.json()["sha"])
    return None


def _downloaded_commit(name: str, revision: str, tokenizer_kwargs: Mapping[str, Any]) -> str | None:
    from huggingface_hub import constants

    hub_cache = Path(tokenizer_kwargs.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
    try:
        return (hub_cache / f"models--{name.replace('/', '--')}" / "refs" / revision).read_text().strip()
    except OSError:
        return None
