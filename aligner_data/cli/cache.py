"""`aligner-data cache`: list the cache's entries, and remove those that were used longest ago."""

import json
import logging
import math
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from rich.filesize import decimal

from aligner_data.cache import cleaning
from aligner_data.cli.terminal import new_console, print_table, printable
from aligner_data.config.paths import cache_folder
from aligner_data.errors import ConfigError, DataError

logger = logging.getLogger("aligner_data")


def run(config: DictConfig) -> None:
    """List the cache, after cleaning it if `keep_days` or `keep_gb` is set."""
    limits = {key: config[key] for key in ("keep_days", "keep_gb") if config[key] is not None}
    for key, limit in limits.items():
        if math.isnan(limit) or limit < 0:
            raise ConfigError(f"{key}={limit} must be a number of 0 or more.")
    if not isinstance(given := config.data.get("cache_dir"), str | None):
        raise ConfigError(f"data.cache_dir={given} must be a folder.")
    folder = Path(cache_folder(given))
    try:
        if limits:
            before = cleaning.size_in_bytes(folder)
            cleaning.clean(folder, **limits)
            logger.info("Removed %s.", decimal(max(0, before - cleaning.size_in_bytes(folder))))
        # A preparation that stopped before its first unit, as at a bad row, has left nothing to list.
        found = (each for each in cleaning.entries(folder) if len(each.files) > 1 or each.is_in_use())
        entries, size = [_described(entry) for entry in found], cleaning.size_in_bytes(folder)
    except OSError as error:
        raise DataError(
            f"The cache in {folder} cannot be read or cleaned: {error.strerror}: {error.filename}."
        ) from None
    if config.format == "json":
        print(json.dumps(entries))
        return
    console = new_console()
    if entries:
        print_table(console, ["source", "tokenizer"], ["size", "last used"], map(_cells, entries))
    console.print(printable(f"The cache in {folder} holds {decimal(size)}."))


def _described(entry: cleaning.Entry) -> dict[str, Any]:
    return {
        "source": entry.source,
        "tokenizer": entry.tokenizer,
        "bytes": sum(entry.files.values()),
        "last_used": datetime.fromtimestamp(entry.last_used).astimezone().isoformat(timespec="seconds"),
        "in_use": entry.is_in_use(),
        "finished": entry.is_finished,
    }


def _cells(entry: dict[str, Any]) -> list[str]:
    source = entry["source"] + ("" if entry["finished"] else " (unfinished)")
    used = "in use" if entry["in_use"] else entry["last_used"][:16].replace("T", " ")
    return [source, entry["tokenizer"], decimal(entry["bytes"]), used]
