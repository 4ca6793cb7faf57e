"""`aligner-data cache`: list the cache's entries, and remove those that were used longest ago."""

import json
import logging
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from aligner_data.cli import app
from aligner_data.cli.terminal import new_console, printable
from aligner_data.errors import ConfigError, DataError

logger = logging.getLogger("aligner_data")


def main() -> None:
    """List the cache, after cleaning it if `keep_days` or `keep_gb` is set."""
    app.run(_cache)


def _cache(config: DictConfig) -> None:
    from aligner_data.cache import cleaning
    from aligner_data.config.paths import cache_folder

    for key in ("keep_days", "keep_gb"):
        if config[key] is not None and not config[key] >= 0:
            raise ConfigError(f"{key}={config[key]} must be a number of 0 or more.")
    if not isinstance(given := config.data.get("cache_dir"), str | None):
        raise ConfigError(f"data.cache_dir={given} must be a folder.")
    folder = Path(cache_folder(given))
    try:
        if config.keep_days is not None or config.keep_gb is not None:
            before = cleaning.size_in_bytes(folder)
            cleaning.clean(folder, keep_days=config.keep_days, keep_bytes=config.keep_gb and config.keep_gb * 1e9)
            logger.info("Removed %s.", decimal(max(0, before - cleaning.size_in_bytes(folder))))
        entries = [_described(entry) for entry in cleaning.entries(folder)]
        size = cleaning.size_in_bytes(folder)
    except OSError as error:
        raise DataError(
            f"The cache in {folder} cannot be read or cleaned: {error.strerror}: {error.filename}."
        ) from None
    if config.format == "json":
        print(json.dumps(entries))
        return
    console = new_console()
    if entries:
        console.print(_table(entries))
    console.print(Text(printable(f"The cache in {folder} holds {decimal(size)}.")), soft_wrap=True)


def _described(entry: Any) -> dict[str, Any]:
    return {
        "source": entry.source,
        "tokenizer": entry.tokenizer,
        "bytes": sum(entry.files.values()),
        "last_used": datetime.fromtimestamp(entry.last_used).astimezone().isoformat(timespec="seconds"),
        "in_use": entry.is_in_use(),
        "finished": entry.is_finished,
    }


def _table(entries: list[dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("Source", "Tokenizer", "Size", "Last used"):
        table.add_column(title, overflow="fold", justify="right" if title == "Size" else "left")
    for entry in entries:
        used = "in use" if entry["in_use"] else entry["last_used"][:16].replace("T", " ")
        source = entry["source"] + ("" if entry["finished"] else " (unfinished)")
        table.add_row(*(Text(printable(cell)) for cell in (source, entry["tokenizer"], decimal(entry["bytes"]), used)))
    return table
