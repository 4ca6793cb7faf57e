"""Data that changes during a run: what accepting a change costs, and what later resumes and exclusions cost."""

import json
import random
import tempfile
from pathlib import Path

from aligner_data import DataModule
from tests.benchmarks.bench import same_work

FILES, BATCH = 100, 100


def changes(bench):
    """1% of ten million short rows change in the middle of a pass. Then 1,000 calls exclude 100 rows each."""
    rows = bench.scaled(10**7 // FILES)
    with tempfile.TemporaryDirectory(dir=bench.folder) as name:
        folder = Path(name)
        for number in range(FILES):
            _write(folder, number, rows)
        (cold,) = bench.compare(1, cold=(_open_and_restore, folder, None))
        (calls,) = bench.compare(1, exclusions=(_exclude, folder, cold.output[0], bench.scaled(1000)))
        bench.result("One call of exclude", calls.cpu / bench.scaled(1000) * 1e3, unit=" ms")
        _resume(bench, folder, calls.output, "1,000 exclusions", at_most=2000)

        _write(folder, 37, rows, edited=range(rows))
        (change,) = bench.compare(1, one_file=(_open_and_restore, folder, cold.output[0]))
        label = "Preparing and accepting an edit of one file in 100, of a cold build's CPU time"
        bench.result(label, 100 * change.cpu / cold.cpu, at_most=10, unit="%")
        _resume(bench, folder, change.output[0], "that edit")

        # The cache prepares a whole piece again for one edited row, so here only `restore` is counted.
        _write(folder, 37, rows)
        for number in range(0, FILES, 11):
            _write(folder, number, rows, edited=set(random.Random(number).sample(range(rows), rows // 10)))
        (change,) = bench.compare(1, scattered=(_open_and_restore, folder, cold.output[0], False))
        label = "Accepting scattered edits of 1% of the rows, once they are prepared, of a cold build's CPU time"
        bench.result(label, 100 * change.cpu / cold.cpu, at_most=10, unit="%")
        _resume(bench, folder, change.output[0], "those edits")


def _write(folder, number, rows, edited=()):
    replies = (f"It is {number + row}{'!' if row in edited else '.'}" for row in range(rows))
    lines = (f'{{"prompt": "What is {number} + {n}?", "completion": "{text}"}}\n' for n, text in enumerate(replies))
    (folder / f"{number:03}.jsonl").write_text("".join(lines))


def _opened(folder):
    keys = {"train": str(folder / "*.jsonl"), "cache_dir": str(folder / "cache"), "tokenizer": "builtin"}
    keys |= {"global_batch_size": BATCH, "micro_batch_size": BATCH, "prepare_processes": 1, "on_change": "continue"}
    return DataModule.from_config(keys)


def _open_and_restore(cost, folder, saved, count_opening=True):
    """Gives the stored state and the first step's ids. A new run is moved to the middle of its pass."""
    data = None if count_opening else _opened(folder)
    with cost.counting():
        data = data or _opened(folder)
        state = data.restore(json.loads(saved)) if saved else data.skip(data.initial_state(), data.steps_per_epoch // 2)
        first = next(iter(data.train_dataloader(state)))
    cost.output = json.dumps(state.to_dict()), first.global_sample_ids


def _exclude(cost, folder, saved, calls):
    data = _opened(folder)
    state, rng, rows = data.restore(json.loads(saved)), random.Random(0), data.report()["train"]["rows"]
    for _ in range(calls):
        with cost.counting():
            state = data.exclude(state, [("train", rng.randrange(rows)) for _ in range(100)])
        state = state.advance(next(iter(data.train_dataloader(state))))
    cost.output = json.dumps(state.to_dict())


def _resume(bench, folder, saved, after, at_most=None):
    (resume,) = bench.compare(resume=(_open_and_restore, folder, saved))
    same_work(resume.output[0] == saved, "a later resume changed the state")
    bench.result(f"A resume after {after}, from the config to the first batch", resume.cpu, at_most=1, unit=" s")
    bench.result(f"The state after {after}", len(saved) / 1000, at_most=at_most, unit=" kB")


BENCHMARKS = [changes]
