"""Benchmarks of a warm cache: starting, planning steps and making batches."""

import json

from tests.benchmarks import by_hand, ours
from tests.benchmarks.bench import same_work
from tests.benchmarks.meter import measure
from tests.benchmarks.preparing import marked_smollm_template
from tests.real_data import SMOLLM


def batches(bench):
    """An epoch of the real chats in padded batches of 32, against the loader by hand."""
    our, hand = bench.compare(
        pick=min,
        ours=(ours.padded_batches, bench.file(), bench.cache),
        by_hand=(by_hand.padded_batches, bench.file(), marked_smollm_template()),
    )
    same_work(abs(our.output / hand.output - 1) < 0.002, "the tokens differ")
    print(f"  ours {our.output / our.cpu / 1e6:.1f} M tokens a CPU second")
    bench.result("Padded batches, against the loader by hand", hand.cpu / our.cpu, at_least=1)


def trl_batches(bench):
    """The same batches, against datasets with TRL's collator."""
    from tests.benchmarks import peers

    our, peer = bench.compare(
        pick=min, ours=(ours.padded_batches, bench.file(), bench.cache), trl=(peers.trl_padded_batches, bench.file())
    )
    # The filler of an epoch's last step is two attended tokens a row.
    same_work(our.output - 2 * (-len(bench.chats) % 32) == peer.output, "the tokens differ")
    bench.result("Padded batches, against TRL", peer.cpu / our.cpu, at_least=8)


def huge_step(bench):
    """A rank's 128 samples of a step of 65,536 on 512 ranks, beside a step of 128 on one."""
    path = bench.short_file(max(bench.scaled(100_000), 10_000))
    one, many = bench.compare(
        pick=min, **{f"ranks_{ranks}": (ours.step_on_ranks, path, bench.cache, ranks) for ranks in (1, 512)}
    )
    same_work(one.output == many.output, "the ranks have different numbers of samples")
    bench.result("A rank's step on 512 ranks, time over that on one", many.cpu / one.cpu)


def commands(bench):
    """A warm aligner-data show and prepare, against a new interpreter that only loads the tokenizer from the hub."""
    line = ["-m", "aligner_data"]
    keys = [f"data.train={bench.file()}", f"data.tokenizer={SMOLLM}", f"data.cache_dir={bench.cache}"]
    sides = {
        "show": (ours.python, [*line, "show", "step=2", *keys]),
        "prepare": (ours.python, [*line, "prepare", *keys]),
        "transformers": (ours.python, ["-c", f"import transformers as t; t.AutoTokenizer.from_pretrained({SMOLLM!r})"]),
    }
    measure(sides.values(), 1)
    *our, peer = costs = bench.compare(**sides)
    same_work(all(cost.output is not None for cost in costs), "a command failed")
    for name, cost in zip(("show", "prepare"), our, strict=True):
        bench.result(f"A warm {name}, against loading the tokenizer alone", peer.cpu / cost.cpu, at_least=1)
    (offline,) = bench.compare(
        1, offline=(ours.python, [*line, "prepare", *keys, "format=json"], {"HF_HUB_OFFLINE": "1"})
    )
    rows = json.loads(offline.output)["train"]["rows"] if offline.output else 0
    bench.result("Offline, rows that a warm prepare finds", 100 * rows // len(bench.chats), at_least=100, unit="%")


def warm(bench):
    """From a config to the first batch at 90% of an epoch, with a hub tokenizer, deduplicate and hold_out_by."""
    keys = {"validation": 0.01, "hold_out_by": "prompt", "deduplicate": "row"}
    sizes = (10_000, max(bench.scaled(1_000_000), 20_000))
    sides = {f"rows_{rows}": (ours.warm_start, bench.short_file(rows), bench.cache, keys) for rows in sizes}
    measure(sides.values(), 1)
    few, many = bench.compare(2 * bench.repeats + 1, **sides)
    bench.result(f"A warm start on {sizes[1]:,} rows, time over that on {sizes[0]:,}", many.cpu / few.cpu, at_most=2)
    bench.result("A warm start, requests to the hub", many.output, at_most=1, unit="")


def first(bench):
    """First indices at 90% of an epoch, 512 a step on 8 ranks."""
    from tests.benchmarks import peers

    def late(total):
        return total, total * 9 // 10 // 512 * 512

    small, our, huge, grain = costs = bench.compare(
        pick=min,
        **{f"ours_1e{power}": (ours.first_indices, *late(10**power)) for power in (6, 8, 12)},
        grain_1e8=(peers.grain_first_indices, *late(10**8)),
    )
    total = bench.scaled(10**8)
    costs += bench.compare(1, **{f"torchdata_{total:.0e}": (peers.torchdata_first_indices, *late(total))})
    same_work({len(set(cost.output)) for cost in costs} == {64}, "the batches differ in size")
    bench.result("First indices, time at 1e12 samples over that at 1e6", huge.cpu / small.cpu)
    bench.result("First indices, against Grain", grain.cpu / our.cpu, at_least=5)


def steady(bench):
    """An epoch of 1e7 samples' indices, for one rank of 8."""
    from tests.benchmarks import peers

    total = bench.scaled(10**7) // 512 * 512
    our, peer = bench.compare(ours=(ours.steady_indices, total), torchdata=(peers.torchdata_steady_indices, total))
    same_work(our.output == peer.output, "the counts differ")
    print(f"  ours {our.output / our.cpu / 1e6:.1f} M indices a CPU second")
    bench.result("Steady indices, against torchdata", peer.cpu / our.cpu, at_least=8)


def blend(bench):
    """Planning a step of 512 from 100 sources at draw 1e12, from a state to its dealt indices."""
    (our,) = bench.compare(pick=min, ours=(ours.blended_step, 10**12))
    bench.result("Planning a step from 100 sources", our.cpu * 1e3, at_most=10, unit=" ms")


BENCHMARKS = [batches, trl_batches, huge_step, commands, warm, first, steady, blend]
