"""Printing tables and masked samples. A user's text stays text: it is never markup, and drives no terminal."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_LOSS, _NO_LOSS = "bold green", "dim"
_REPEATED_TAG = re.compile(r"(<[^<>]{1,40}>|\[\w{1,40}\])\1{3,}")
_OPEN, _CLOSE = "⟦", "⟧"


def printable(text: str) -> str:
    """`text` with its control characters escaped."""
    return "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text)


def new_console() -> Console:
    """Standard output, with none of rich's markup, emoji codes or highlighting. Only a terminal has a width."""
    width = None if sys.stdout.isatty() else 10_000
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, width=width)


def print_table(console: Console, texts: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A table with the columns `texts` and then `numbers`. Whole cells are shown, however narrow the terminal is."""
    table = Table(box=None, pad_edge=False)
    for heading in (*texts, *numbers):
        table.add_column(heading, justify="right" if heading in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table, soft_wrap=False)


def print_sample(console: Console, sample: dict[str, Any]) -> None:
    """A heading, then the text. The tokens that carry loss are green or, without colour, in brackets."""
    heading = [f"{sample['source']} row {sample['row']}"]
    heading += [f"part {sample['part']}"] if sample["parts"] > 1 or sample["part"] else []
    heading += [f"{sample['file']}:{sample['line']}"] if sample["file"] else []
    heading += [f"rank {sample['rank']}"] if "rank" in sample else []
    heading += [f"{name} {json.dumps(value)}" for name, value in sample.get("values", {}).items()]
    console.print(Text(printable("── " + ", ".join(heading)), "cyan"))
    for image in sample.get("images", ()):
        line = f"image {image['name']}, {image['width']} x {image['height']}, {image['tokens']:,} tokens"
        console.print(Text(printable(line), "cyan"))
    for side, spans in sample["spans"].items():
        text = Text.assemble((f"{side}: ", "cyan")) if len(sample["spans"]) > 1 else Text()
        for span in spans:
            shown = printable(_REPEATED_TAG.sub(_counted, span["text"]) if "images" in sample else span["text"])
            marked = f"{_OPEN}{shown}{_CLOSE}" if span["loss"] and not _has_colour(console) else shown
            text.append(marked, _LOSS if span["loss"] else _NO_LOSS)
        console.print(text)


def legend(console: Console) -> Text:
    """How `print_sample` marks the loss on this console."""
    return Text.assemble(
        "Loss falls on the ", ("green" if _has_colour(console) else f"{_OPEN}marked{_CLOSE}", _LOSS), " text."
    )


def _counted(run: re.Match[str]) -> str:
    return f"{run[1]}×{len(run[0]) // len(run[1])}"


def _has_colour(console: Console) -> bool:
    return console.color_system is not None and not console.no_color
