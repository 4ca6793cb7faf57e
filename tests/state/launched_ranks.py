"""Run by torchrun on four ranks. Each writes what `check_ranks` said in every case, or None, to a file of its own."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from aligner_data import ConfigError, DataModule
from tests.modules import blend, module, rows_for, saved, write_rows


def cases(rank, folder):
    """Yields a name, this rank's module, and its state if that is not the first. Only rank 2 is ever wrong."""
    wrong = rank == 2

    def on(keys=None, *, everywhere=None):
        return module(24, **{"rank": rank, "ranks": 4, **(everywhere or {}), **(keys if keys and wrong else {})})

    def with_copy(name, rows, key="train"):
        return on(everywhere={key: write_rows(folder / f"{name}-{rank}.jsonl", rows)})

    plain = on()
    first = plain.initial_state()
    config = {"train": {"records": rows_for("sft", 24)}, "tokenizer": "builtin", "global_batch_size": 4}
    yield "detected ranks", DataModule.from_config({**config, "micro_batch_size": 1}), None
    yield "equal copies of a file", with_copy("equal", rows_for("sft", 24)), None
    yield "other workers and cache", on({"num_workers": 1, "cache_dir": folder / "cache"}), None
    yield "tensor-parallel peers", module(24, rank=rank // 2, ranks=2), None
    yield "only pipeline stages", module(24), None
    yield (
        "context-parallel peers",
        module(24, rank=rank // 2, ranks=2, cp_rank=rank % 2, cp_size=2, layout="megatron"),
        None,
    )

    yield "seed", on({"seed": 5}), None
    yield "seed, with one state for all", on({"seed": 5}), first
    yield "file", with_copy("other", rows_for("sft", 24, "x" if wrong else "")), None
    yield "validation file", with_copy("validation", rows_for("sft", 8, "x" if wrong else "v"), "validation"), None
    flagged = [{"messages": [*row["messages"], *row["messages"]]} for row in rows_for("sft", 8, "v")]
    validation = {"records": flagged, "train_on": "last_assistant" if wrong else "assistant"}
    yield "validation masks", on(everywhere={"validation": validation}), None
    yield "sources", on({"blend": blend(a=9, c=9)}, everywhere={"blend": blend(a=9, b=9)}), None
    schedule = {"weight_schedule": [[8, {"a": 1}]]}
    yield "weight_schedule", on(schedule, everywhere={"blend": blend(a=9, b=9)}), None
    yield "balance", on({"balance": False}), None
    yield "global_batch_size", on({"global_batch_size": 8}), None
    yield "micro_batch_size", on({"micro_batch_size": 2}, everywhere={"global_batch_size": 8}), None
    yield "step", plain, plain.skip(first, 3 if wrong else 2)
    yield "validation_runs", plain, first.advance_validation() if wrong else first
    yield "history", plain, plain.restore(saved(on({"global_batch_size": 8}).initial_state()))
    yield "no state", plain, saved(first) if wrong else first
    yield "dp_rank", on({"rank": 1}), None
    yield "dp_size", on({"rank": 0, "ranks": 1}), None
    yield "uneven peers", module(24, rank=int(rank == 3), ranks=2), None
    yield "cp_rank", module(24, rank=rank // 2, ranks=2, cp_rank=0, cp_size=2, layout="megatron"), None


def first_batches(rank):
    """What each module's first batch says without `check_ranks`. Rank 0 goes first, and waits for nobody."""
    odd = {"seed": 5} if rank == 2 else {}
    same_data = [module(20, rank=rank, ranks=4, **keys) for keys in ({}, {"seed": 9}, odd)]
    other_data = module(rows_for("sft", 20, f"of {rank}"), rank=rank, ranks=4, **odd)
    if rank:
        dist.barrier()
    for data in (*same_data, other_data):
        try:
            next(iter(data.train_dataloader(data.initial_state())))
            yield None
        except ConfigError as error:
            yield str(error)
    if not rank:
        dist.barrier()


def main(folder):
    dist.init_process_group("gloo")
    said = {}
    for name, data, state in cases(dist.get_rank(), folder):
        try:
            said[name] = data.check_ranks(state or data.initial_state())
        except ConfigError as error:
            said[name] = str(error)
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(said))
    (folder / f"first-{dist.get_rank()}.json").write_text(json.dumps(list(first_batches(dist.get_rank()))))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
