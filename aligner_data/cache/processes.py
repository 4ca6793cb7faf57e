"""How many processes prepare a source, and how they are started."""

import gc
import multiprocessing
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from typing import Any


def usable_cores() -> int:
    """This process's share of the node's cores, since every other rank on the node prepares too."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if ranks := _first_number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        return max(1, cores // ranks)
    tasks = _first_number("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    if tasks > 1:
        # SLURM may have bound this task to its share already, so it is the node's allocation that is divided.
        return max(1, min(cores, (_first_number("SLURM_CPUS_ON_NODE") or cores) // tasks))
    # Lightning gives only the size of the whole job. A node runs at most one of its ranks on each accelerator.
    ranks = _first_number("WORLD_SIZE") or 1
    if ranks > 1 and (torch := sys.modules.get("torch")):
        ranks = min(ranks, torch.accelerator.device_count() or ranks)
    return max(1, cores // ranks)


def is_first_on_node() -> bool:
    """Whether this is the rank that speaks for its node."""
    return not _first_number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def _first_number(*variables: str) -> int:
    """The number that the first of these variables starts with, or 0. SLURM writes 8 tasks on 2 nodes as 8(x2)."""
    for variable in variables:
        if found := re.match(r"\d+", os.environ.get(variable, "")):
            return int(found[0])
    return 0


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Keep the garbage collector from scanning torch and transformers again and again: a fifth of a preparation.

    The many objects of a unit's rows are all freed together without it.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 50_000))  # 0 means that the user has turned it off
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def children(work: Callable[[], Iterator[object]]) -> Iterator[Callable[[int], None]]:
    """Have child processes help with some work. None outlives the block, or its parent by more than one step.

    Each child runs `work`, which yields after each step. A child that fails just ends, so the parent must do whatever
    is left undone, and meet the error itself. The block gets a function that starts children until there are so many.
    """
    started: list[BaseProcess] = []
    parent = os.getpid()

    def run() -> None:
        with suppress(Exception, KeyboardInterrupt):
            for _ in work():
                if os.getppid() != parent:
                    return

    def grow_to(count: int) -> None:
        with suppress(OSError):  # out of memory or of processes: go on with fewer
            while len(started) < count and not multiprocessing.current_process().daemon:  # a daemon may have none
                # Forked, because a user's records, transform and tokenizer need not be picklable.
                child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
                child.start()
                started.append(child)

    try:
        yield grow_to
    finally:
        for child in started:
            child.kill()
        for child in started:
            child.join()


def progress_bar(title: str, total_bytes: int) -> Any:
    """A bar that the first process of each node shows, if it has a terminal."""
    from tqdm import tqdm  # A warm start does not wait for this import.

    class Bar(tqdm):
        monitor_interval = 0  # no thread, as we are about to fork

    # Forked processes share tqdm's own lock, so one that is killed while it holds it would block the others for good.
    Bar.set_lock(threading.RLock())
    return Bar(desc=title, total=total_bytes, unit="B", unit_scale=True, disable=None if is_first_on_node() else True)
