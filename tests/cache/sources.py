"""Sources opened straight from the cache, and processes that prepare them."""

import functools
import multiprocessing
import os
import signal
import time

import numpy as np

from aligner_data.cache.building import Recipe
from aligner_data.cache.lookup import open_source
from aligner_data.cache.transform_inputs import WatchedTransform
from aligner_data.encoding.encoder import Encoder
from aligner_data.encoding.tokenizers.loading import load_tokenizer
from aligner_data.reading.records.source import Source
from aligner_data.tasks import TASKS
from tests.modules import rows_for

ROWS = [{**row, "id": number} for number, row in enumerate(rows_for("sft", 400))]


@functools.cache
def encoder_for(rules_of, fast, **keys):
    return Encoder(rules=TASKS[rules_of].encoding, tokenizer=load_tokenizer("builtin"), fast=fast, **keys)


def opened(cache, data, *, task=TASKS["sft"], transform=None, limits=None, source=None, **options):
    """`data` is a path or a list of records. `limits` are keys of the encoder, and `source` keys of the source."""
    limits = limits or {}
    defaults = {"fast": False, "skip_bad_rows": False, "processes": 1, "labels": {}}
    defaults["encoder"] = lambda fast: encoder_for(task.name, fast, **limits)
    place = {"records": data} if isinstance(data, list) else {"path": str(data)}
    recipe = Recipe(
        source=Source(name="train", transform=transform, **place, **source or {}),
        task=task,
        transform=WatchedTransform(transform, cache),
        encoding={},
        lengths=encoder_for(task.name, False, **limits).lengths,
        cache_dir=cache,
        **{**defaults, **options},
    )
    return open_source(recipe)


def samples(source):
    """All that a source's samples hold, in a form that == compares."""
    indices = np.arange(len(source))
    return {
        **{name: column.tolist() for name, column in source.describe(indices)._asdict().items()},
        **{name: column.tobytes() for name, column in source.sequences(indices).items()},
        "extras": source.documents(indices, "extras"),
        "hashes": source.row_hashes("content").tolist(),
        "kept": source.kept_digest,
    }


def units_in(cache):
    return sorted(cache.glob("units/*.unit"))


def forked(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def exit_codes(processes):
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def killed_after(seconds, work, *, with_children):
    """Start `work` and kill it, alone or with its children. Returns whether it was still running."""

    def in_own_group():
        os.setpgid(0, 0)
        work()

    process = forked(in_own_group)
    os.setpgid(process.pid, process.pid)  # whichever of the two comes first
    time.sleep(seconds)
    (os.killpg if with_children else os.kill)(process.pid, signal.SIGKILL)
    return exit_codes([process]) == [-signal.SIGKILL]
