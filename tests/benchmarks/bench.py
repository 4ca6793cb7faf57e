"""What each benchmark is given: files of chats, a way to measure sides in turn, and a table of results."""

import statistics
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.chats import distinct_chats, tool_chats, write_chats, write_numbered
from tests.benchmarks.meter import measure


class Result(NamedTuple):
    label: str
    value: float
    at_least: float | None
    at_most: float | None
    unit: str

    @property
    def is_met(self):
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    def __str__(self):
        figure = f"{self.label}: {self.value:,.{0 if isinstance(self.value, int) else 2}f}{self.unit}"
        if self.at_least is None and self.at_most is None:
            return figure
        bound = f"at most {self.at_most:,}" if self.at_least is None else f"at least {self.at_least:,}"
        return f"{figure} (target {bound}{self.unit}: {'met' if self.is_met else 'MISSED'})"


@dataclass
class Bench:
    chat_files: list
    tool_file: Path
    folder: Path
    repeats: int = 3
    scale: float = 1.0
    results: list = field(default_factory=list)

    @cached_property
    def chats(self):
        return distinct_chats(self.chat_files)

    @property
    def cache(self):
        return str(self.folder / "cache")

    def scaled(self, count):
        return max(1, round(count * self.scale))

    def file(self, rows=None):
        """A file of plain chats: the real ones, or `rows` that each join two of them."""
        path = self.folder / f"chats-{rows}.jsonl"
        return path if path.exists() else write_chats(path, self.chats, rows)

    def file_with_tools(self, rows):
        path = self.folder / f"tools-{rows}.jsonl"
        return path if path.exists() else write_numbered(path, tool_chats(self.tool_file), rows)

    def short_file(self, rows):
        """A file of short chats, each with a prompt of its own."""
        path = self.folder / f"short-{rows}.jsonl"
        short = [{"messages": chat} for chat in self.chats if sum(len(turn["content"]) for turn in chat) < 400]
        return path if path.exists() else write_numbered(path, short, rows)

    def compare(self, repeats=None, pick=statistics.median, **sides):
        costs = measure(sides.values(), repeats or self.repeats, pick)
        for name, cost in zip(sides, costs, strict=True):
            print(f"  {name:<20}{cost.cpu * 1e3:12,.2f} ms CPU{cost.wall * 1e3:12,.2f} ms wall{cost.memory:9,.1f} MiB")
        return costs

    def result(self, label, value, *, at_least=None, at_most=None, unit="x"):
        self.results.append(Result(label, value, at_least, at_most, unit))
        print(f"  => {self.results[-1]}", flush=True)


def same_work(agree, what):
    if not agree:
        raise SystemExit(f"The sides did not do the same work: {what}.")
