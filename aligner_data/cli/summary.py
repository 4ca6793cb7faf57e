"""What `prepare` tells of the prepared data. Unlike a start of training, it reads every row's length and hash."""

import warnings
from collections.abc import Iterable

import numpy as np
from rich.console import Console
from rich.table import Table

from aligner_data.cache.rows import CachedRows
from aligner_data.cli.terminal import legend, print_sample, printable
from aligner_data.inspection import describe_sample
from aligner_data.module import DataModule

_BAR_WIDTH = 40


def print_summary(console: Console, data: DataModule, steps: int) -> None:
    """The fate of each source's rows, their shares in a run of `steps` steps, the lengths, and one sample."""
    report, tokenized = data.report(), _tokenized(data)
    table = _table("source", "rows", "kept", "of which cut", "held out", "dropped", "tokens", "with loss")
    for name, counts in report.items():
        numbers = [counts[key] for key in ("rows", "kept", "cut", "held_out")] + [sum(counts["dropped"].values())]
        cells = [f"{number:,}" for number in numbers]
        if name in tokenized:
            tokens, targets = len(tokenized[name].tokens), tokenized[name].targets().sum()
            cells += [f"{tokens:,}", f"{targets / tokens:.1%}"]
        table.add_row(printable(name), *cells)
    console.print(table, soft_wrap=False)
    for name, counts in report.items():
        for reason, locations in counts["locations"].items():
            outcome = (
                f"{counts['cut']:,} cut" if reason == "cut" else f"{counts['dropped'][reason]:,} dropped as {reason}"
            )
            console.print(printable("\n  ".join([f"{name}: {outcome}, first at", *locations])))

    console.print()
    console.print(_shares(data, steps), soft_wrap=False)
    if tokenized:
        console.print()
        console.print(_histogram(rows.lengths().max(axis=1) for rows in tokenized.values()), soft_wrap=False)
    console.print()
    console.print("One training sample.", legend(console))
    print_sample(console, describe_sample(data, data._division_of(None).training.describe(np.array([0])), 0))


def warn_of_overlap(data: DataModule) -> None:
    """Warn of each validation source with rows that are also trained on. A hold-out never has any."""
    tokenized, splits = _tokenized(data), data._division_of(None).splits
    trained = [tokenized[name].hashes()[split.trained] for name, split in splits.items() if name in tokenized]
    all_trained = np.concatenate(trained or [np.empty(0, np.uint64)])
    for name, rows in tokenized.items():
        if name not in splits and len(shared := np.flatnonzero(np.isin(rows.hashes(), all_trained))):
            warnings.warn(
                f"{len(shared)} of the {len(rows)} validation rows of source {name} are also in training, first "
                f"{rows.where(int(shared[0]))}. Their loss will look too good: remove them from one side.",
                stacklevel=1,
            )


def _tokenized(data: DataModule) -> dict[str, CachedRows]:
    return {name: rows for name, rows in data._corpus.rows.items() if isinstance(rows, CachedRows)}


def _table(first: str, *numeric: str) -> Table:
    table = Table(first, box=None, pad_edge=False)
    for heading in numeric:
        table.add_column(heading, justify="right")
    return table


def _shares(data: DataModule, steps: int) -> Table:
    division, tokenized, state = data._division_of(None), _tokenized(data), data.initial_state()
    start = state._changes[0]
    targets = {
        source.name: float(source.share * tokenized[source.name].targets()[division.splits[source.name].trained].mean())
        for source in start.mix
        if source.name in tokenized
    }
    draws = start.pace.samples_per_epoch, data.skip(state, steps).consumed_samples
    table = _table("training source", "samples", "loss tokens", "times seen an epoch", f"in {steps:,} steps")
    for source in start.mix:
        loss_share = f"{targets[source.name] / sum(targets.values()):.1%}" if any(targets.values()) else ""
        times = (f"{float(source.share * count / source.size):,.2f}" for count in draws)
        table.add_row(printable(source.name), f"{float(source.share):.1%}", loss_share, *times)
    return table


def _histogram(lengths: Iterable[np.ndarray]) -> Table:
    """Rows by their longest side, in bins that double."""
    bits = np.ceil(np.log2(np.concatenate(list(lengths)))).astype(int)
    counts = np.bincount(bits)
    table = _table("tokens up to", "rows")
    for bit in range(bits.min(), len(counts)):
        table.add_row(f"{2**bit:,}", f"{counts[bit]:,}", "█" * -(-_BAR_WIDTH * counts[bit] // counts.max()))
    return table
