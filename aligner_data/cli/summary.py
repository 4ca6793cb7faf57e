"""What `prepare` tells of the prepared data. Unlike a start of training, it reads every row's length and hash."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

import numpy as np
from rich.console import Console
from rich.filesize import decimal

from aligner_data.cache.cleaning import size_in_bytes
from aligner_data.cli.terminal import legend, print_sample, print_table, printable
from aligner_data.dataset.opened import described_in_blocks
from aligner_data.inspection import describe_sample
from aligner_data.loaders.run import Run

_BAR_WIDTH = 40
_SAMPLES_FOR_FILL = 10_000
_COUNTED = {
    "equal_rows": "rows repeat an earlier one",
    "held_out_unused": "held-out rows are not validated on, because another row trains on their prompt or text",
    "trained_prompts": "validation rows have a prompt that is also trained on",
}


def print_summary(console: Console, run: Run, steps: int) -> None:
    """The fate of each source's rows, the mix in a run of `steps` steps, the lengths, and one sample."""
    report = run.report()
    numbers = ["rows", "kept", "cut", "held out", "dropped", "samples", "tokens", "with loss"]
    print_table(console, ["source"], numbers, _rows(report))
    for line in (*_details(report), *describe_preparation(run)):
        console.print(printable(line))
    for heading, rows in _planned_mix(run, steps):
        console.print(f"\n{heading}")
        print_table(console, ["source"], ["samples", "tokens", "loss tokens", "passes", "an epoch"], rows)
    if run.corpus.tokenized:
        console.print()
        print_table(console, [], ["tokens up to", "samples"], _histogram(run))
    console.print()
    console.print("One training sample.", legend(console))
    print_sample(console, describe_sample(run, run.split_of(None).training.describe(np.array([0])), 0))


def describe_preparation(run: Run) -> Iterator[str]:
    """Sentences on the tokenizer, on what splitting and `decontaminate` did, and on the cache."""
    corpus, config = run.corpus, run.config
    if config.tokenizer == "builtin" and corpus.tokenized:
        yield (
            "The builtin tokenizer is in use, so lengths are counted in bytes. For your model's tokens and chat "
            "template, set data.tokenizer to its name or folder."
        )
    for name, source in corpus.tokenized.items():
        if added := source.counts.totals.get("added_samples"):
            yield f"{name}: splitting adds {added:,} samples and {source.counts.totals['added_tokens']:,} tokens."
    if corpus.trains_on_text:
        steps = takewhile(lambda step: step.first_sample < _SAMPLES_FOR_FILL, run.timeline(run.start).steps())
        fill = run.planner.fill(own := list(steps), run.split_of(None).training)
        yield f"The fill is {fill:.1%}: that share of the slots holds real tokens in the first {len(own):,} steps."
    if corpus.banned_prompts:
        matched = sum(len(rows.dropped.get("contaminated", ())) for rows in run.split_of(None).trained.values())
        prompts = len(corpus.banned_prompts.hashes)
        yield f"decontaminate gave {prompts:,} prompts, and {matched:,} training rows matched."
    if sources := corpus.tokenized.values():
        units, reused = sum(each.units for each in sources), sum(each.reused_units for each in sources)
        size = sum(each.index.metadata["size"] for each in sources)
        repaired = sum(each.repaired_units for each in sources)
        verified = f" Every byte was checked, and {repaired:,} damaged units were rebuilt." if corpus.verify else ""
        whole = decimal(size_in_bytes(corpus.cache_dir))
        yield f"The cache has {decimal(size)} for this data, in {config.cache_dir}, and {whole} in all."
        yield f"Reused {reused:,} of {units:,} units.{verified}"


def _rows(report: Mapping[str, Any]) -> Iterator[list[str]]:
    for name, counts in report.items():
        numbers = [counts[key] for key in ("rows", "kept", "cut", "held_out")]
        cells = [f"{number:,}" for number in (*numbers, sum(counts["dropped"].values()), counts["samples"])]
        if counts["tokens"]:
            cells += [f"{counts['tokens']:,}", f"{counts['loss_tokens'] / counts['tokens']:.1%}"]
        yield [name, *cells]


def _details(report: Mapping[str, Any]) -> Iterator[str]:
    for name, counts in report.items():
        for reason, locations in counts["locations"].items():
            if count := counts["cut"] if reason == "cut" else counts["dropped"].get(reason):
                outcome = "cut" if reason == "cut" else f"dropped as {reason}"
                yield "\n  ".join([f"{name}: {count:,} {outcome}, first at", *locations])
        for reason, count in counts["dropped_parts"].items():
            yield f"{name}: {count:,} parts of rows dropped as {reason}."
        if "images" in counts:
            yield f"{name}: {counts['images']:,} images take {counts['image_tokens']:,} tokens."
        if counts["held_out"]:
            yield f"{name}: {counts['held_out_share']:.1%} of the rows are held out."
        for key, text in _COUNTED.items():
            if counts[key]:
                yield f"{name}: {counts[key]:,} {text}."
        for note, count in counts["notes"].items():
            yield f"{name}: {count:,} rows: {note}."
        for file, reason in counts["files_left_out"].items():
            yield f"{name}: {file} is left out: {reason}."
        if unused := counts["unused_columns"]:
            yield f"{name}: unused columns, which are only passed on in extras: {', '.join(unused)}."


def _planned_mix(run: Run, steps: int) -> Iterator[tuple[str, list[list[str]]]]:
    """For each phase, a heading and what each source gives. Tokens are expected values, from its mean lengths."""
    timeline, totals = run.timeline(run.start), {name: rows.totals for name, rows in run.split_of(None).trained.items()}
    end, epoch = timeline.skip(steps).consumed_samples, timeline.schedule.samples_per_epoch
    phases = timeline.phases
    starts = [min(start if run.budget else timeline.reaching(start).consumed_samples, end) for start, _ in phases]
    for number, ((start, shares), draws) in enumerate(zip(phases, np.diff([*starts, end]).tolist(), strict=True), 1):
        heading = f"The mix in {steps:,} steps, with {epoch:,} samples an epoch"
        if len(phases) > 1:
            heading += f": phase {number}, from {start:,} samples on" + ("" if draws else ", which they do not reach")
        passes = {name: share / totals[name]["samples"] for name, share in shares.items()}  # for one draw
        per_draw = {
            key: {name: passes[name] * (totals[name][key] or 0) for name in shares}
            for key in ("samples", "tokens", "loss_tokens")
        }
        rows = []
        for name in shares:
            amounts = (
                f"{round(own[name] * draws):,} ({float(own[name] / total):.1%})" if (total := sum(own.values())) else ""
                for own in per_draw.values()
            )
            rows.append([name, *amounts, *(f"{float(passes[name] * each):,.2f}" for each in (draws, epoch))])
        yield f"{heading}:", rows


def _histogram(run: Run) -> Iterator[list[str]]:
    """Samples by their longest sequence, in bins that double."""
    counts = np.zeros(64, np.int64)
    for source in run.corpus.tokenized.values():
        for described in described_in_blocks(source, range(len(source))):
            counts += np.bincount(np.ceil(np.log2(described.lengths.max(axis=1))).astype(int), minlength=len(counts))
    used = np.flatnonzero(counts)
    for bit in range(used[0], used[-1] + 1):
        yield [f"{2**bit:,}", f"{counts[bit]:,}", "█" * -(-_BAR_WIDTH * counts[bit] // counts.max())]
