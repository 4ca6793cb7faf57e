"""`make bench`: our speed as a ratio to a peer's in the same run. Needs Linux, 2 cores and about 8 GiB."""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoTokenizer

from tests.benchmarks import ours, peers
from tests.benchmarks.chart import draw_chart
from tests.benchmarks.chats import DEFAULT_FILES, distinct_chats, write_chats
from tests.benchmarks.meter import measure
from tests.real_data import SMOLLM


class Bench(NamedTuple):
    chats: list
    folder: Path
    repeats: int
    ratios: dict

    def file(self, rows=None):
        path = self.folder / f"chats-{rows}.jsonl"
        return path if path.exists() else write_chats(path, self.chats, rows)

    @property
    def cache(self):
        return str(self.folder / "cache")

    def compare(self, repeats=None, pick=statistics.median, **sides):
        costs = measure(sides.values(), repeats or self.repeats, pick)
        for name, cost in zip(sides, costs, strict=True):
            print(f"  {name:<16}{cost.cpu * 1e3:12,.2f} ms CPU{cost.wall * 1e3:12,.2f} ms wall{cost.memory:9,.1f} MiB")
        return costs

    def ratio(self, label, value, target):
        self.ratios[label] = value, target
        print(f"  => {label}: {value:.2f}x (target {target}x)")


def same_work(agree, what):
    if not agree:
        raise SystemExit(f"The sides did not do the same work: {what}.")


def prepare(bench):
    """Chats to a finished cache, with masks: the real chats alone, then 20,000 rows that each join two of them."""
    _prepare(bench, bench.file(), f"{len(bench.chats):,} chats to a cache, against TRL")
    _prepare(bench, bench.file(20_000), "20,000 chats to a cache, against TRL")


def _prepare(bench, path, label):
    our, trl = bench.compare(ours=(ours.prepare, path), trl=(peers.trl_prepare, path))
    (ids, mask), (their_ids, their_mask) = our.output, trl.output
    same_work(np.array_equal(ids, their_ids), "the ids differ")
    differing = AutoTokenizer.from_pretrained(SMOLLM).decode(ids[mask != their_mask].tolist())
    same_work(not differing.strip(), "the masks differ on more than the white space around a turn")
    print(f"  {len(ids):,} tokens; ours {len(ids) / our.cpu / 1e6:.2f} M a CPU second")
    bench.ratio(label, trl.cpu / our.cpu, 10)


def batches(bench):
    """An epoch of padded batches of 32 from a warm cache."""
    our, trl, bare = bench.compare(
        pick=min,
        ours=(ours.padded_batches, bench.file(), bench.cache),
        trl=(peers.trl_padded_batches, bench.file()),
        bare_copy=(ours.bare_copy, bench.file(), bench.cache),
    )
    # The filler of each epoch's last step is two attended tokens a row.
    same_work(our.output - 2 * (-len(bench.chats) % 32) == trl.output == bare.output, "the tokens differ")
    print(f"  ours {trl.output / our.cpu / 1e6:.1f} M tokens a CPU second, {bare.cpu / our.cpu:.0%} of a bare copy")
    bench.ratio("Padded batches, against TRL", trl.cpu / our.cpu, 8)


def first(bench):
    """First indices at 90% of an epoch, 512 a step on 8 ranks."""

    def late(total):
        return total, total * 9 // 10 // 512 * 512

    small, our, huge, grain = costs = bench.compare(
        pick=min,
        **{f"ours_1e{power}": (ours.first_indices, *late(10**power)) for power in (6, 8, 12)},
        grain_1e8=(peers.grain_first_indices, *late(10**8)),
    )
    costs += bench.compare(1, torchdata_1e8=(peers.torchdata_first_indices, *late(10**8)))
    same_work({len(set(cost.output)) for cost in costs} == {64}, "the batches differ in size")
    print(f"  1e12 samples take {huge.cpu / small.cpu:.2f} times as long as 1e6")
    bench.ratio("First indices, against Grain", grain.cpu / our.cpu, 5)


def steady(bench):
    """An epoch of 1e7 samples' indices, for one rank of 8."""
    our, peer = bench.compare(ours=(ours.steady_indices, 10**7), torchdata=(peers.torchdata_steady_indices, 10**7))
    same_work(our.output == peer.output, "the counts differ")
    print(f"  ours {our.output / our.cpu / 1e6:.1f} M indices a CPU second")
    bench.ratio("Steady indices, against torchdata", peer.cpu / our.cpu, 8)


def cores(bench):
    """Preparing 100,000 rows on 1 core and on 2."""
    one, two = bench.compare(**{f"cores_{n}": (ours.prepare, bench.file(100_000), n, False) for n in (1, 2)})
    same_work(one.output == two.output, "the tokens differ")
    bench.ratio("Preparing on 2 cores, against 1", one.wall / two.wall, 1.6)


def growth(bench):
    """Preparing 20,000 rows and 200,000."""
    few, many = bench.compare(1, **{f"rows_{n}": (ours.prepare, bench.file(n), None, False) for n in (20_000, 200_000)})
    print(f"  => {many.wall / few.wall:.1f} times as long, and {many.memory - few.memory:.0f} MiB more")


def warm(bench):
    """From a config to the first batch at 90% of an epoch, with a warm cache and a hold-out."""
    short = [chat for chat in bench.chats if sum(len(message["content"]) for message in chat) < 300]
    paths = {rows: write_chats(bench.folder / f"short-{rows}.jsonl", short, rows) for rows in (10_000, 1_000_000)}
    sides = {f"rows_{rows}": (ours.warm_start, path, bench.cache) for rows, path in paths.items()}
    measure(sides.values(), 1)
    few, many = bench.compare(**sides)
    print(f"  => {many.wall / few.wall:.2f} times as long (target at most 2)")


def blend(bench):
    """Planning a step of 512 from 100 sources at draw 1e12, from a state to its dealt indices."""
    bench.compare(pick=min, ours=(ours.blended_step, 10**12))


def padding(bench):
    """128 chats a step on 8 ranks, over 20 steps."""
    for name, keys in {
        "as drawn": {"balance": False},
        "balanced": {},
        "packed to 4096": {"pack_to": 4096},
        "packed to a fixed 4096": {"pack_to": 4096, "pack_fixed_shape": True},
    }.items():
        figures = ours.dealt(bench.file(), bench.cache, 20, **keys)
        print(f"  {name}: " + "; ".join(f"{label} {value:.3f}" for label, value in figures.items()))


def main():
    benchmarks = {
        each.__name__: each for each in (prepare, batches, first, steady, cores, growth, warm, blend, padding)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--chats", nargs="+", type=Path, help="files of real chats, in any SFT format")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="where to draw the ratios")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # idle threads spin, which would count against a peer
    logging.getLogger("aligner_data").setLevel(logging.ERROR)
    files = [(path, "sft") for path in arguments.chats] if arguments.chats else DEFAULT_FILES
    if missing := [str(path) for path, _ in files if not path.exists()]:
        parser.error(f"{missing[0]} is missing. Name files of real chats: make bench ARGS='--chats FILE ...'")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(distinct_chats(files), Path(folder), arguments.repeats, {})
        for name in arguments.only:
            print(benchmarks[name].__doc__, flush=True)
            benchmarks[name](bench)
    if arguments.chart:
        draw_chart(bench.ratios, arguments.chart)


main()
