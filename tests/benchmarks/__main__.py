"""`make bench`: our speed as a ratio to a peer's in the same run. Needs Linux, 2 cores and about 8 GiB."""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import torch

import aligner_data.module  # noqa: F401 (so that no side counts the time to import it)
from tests.benchmarks import cache, changes, goodput, images, loading, ours, preparing
from tests.benchmarks.bench import Bench
from tests.benchmarks.chats import DEFAULT_FILES, DEFAULT_TOOL_FILE

BENCHMARKS = {
    each.__name__: each
    for module in (preparing, loading, cache, changes, goodput, images)
    for each in module.BENCHMARKS
}


def parse_arguments():
    listing = "\n".join(f"  {name:<14}{benchmark.__doc__}" for name, benchmark in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"benchmarks:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS), metavar="NAME", help="which to run")
    add("--scale", type=float, default=1.0, help="a factor on the sizes, such as 0.1; the targets are for 1")
    add("--repeats", type=int, default=3, help="how often each side runs")
    add("--chats", nargs="+", type=Path, help="files of real chats, in any SFT format")
    add("--tool-chats", type=Path, default=DEFAULT_TOOL_FILE, help="a file of real chats with tool calls")
    add("--chart", type=Path, help="where to draw the ratios")
    arguments = parser.parse_args()
    arguments.chats = [(path, "sft") for path in arguments.chats] if arguments.chats else DEFAULT_FILES
    if missing := [path for path, _ in arguments.chats if not path.exists()]:
        parser.error(f"{missing[0]} is missing. Name files of real chats: make bench ARGS='--chats FILE ...'")
    if {"tools", "inference", "small"} & {*arguments.only} and not arguments.tool_chats.exists():
        parser.error(f"{arguments.tool_chats} is missing. Name chats with tool calls: ARGS='--tool-chats FILE'")
    return arguments


def main():
    arguments = parse_arguments()
    torch.set_num_threads(1)  # idle threads spin, which would count against a peer
    logging.getLogger("aligner_data").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")  # notes on the data, which each side would repeat
    ours.smollm()  # Every side inherits it, loaded and not yet used.
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.chats, arguments.tool_chats, Path(folder), arguments.repeats, arguments.scale)
        for name in arguments.only:
            print(f"{name}: {BENCHMARKS[name].__doc__}", flush=True)
            BENCHMARKS[name](bench)
    print("\nAll results:", *bench.results, sep="\n  ")
    if arguments.chart:
        from tests.benchmarks.chart import draw_chart

        draw_chart(bench.results, arguments.chart)


main()
