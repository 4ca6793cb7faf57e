"""Measuring a piece of work in a process of its own, with imports already done."""

import gc
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Cost:
    """Seconds, and the MiB by which the largest process grew. `output` is for checking that two sides agree."""

    cpu: float = 0.0
    wall: float = 0.0
    memory: float = 0.0
    output: Any = field(default=None, repr=False)

    @contextmanager
    def counting(self):
        """Add the block's cost, that of the children that end within it included."""
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
        memory, cpu, wall = _peak_memory(), _cpu_time(), time.perf_counter()
        yield
        self.wall += time.perf_counter() - wall
        self.cpu += _cpu_time() - cpu
        largest_child = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        self.memory = max(self.memory, max(_peak_memory(), largest_child) - memory)


def measure(sides, repeats, pick=statistics.median):
    """The cost of each side, a (function, *arguments) that takes a `Cost` first. The sides take turns."""
    gc.freeze()  # or a child's first full collection would copy every imported module's pages
    runs = [[_in_child(*side) for side in sides] for _ in range(repeats)]
    return [_picked(costs, pick) for costs in zip(*runs, strict=True)]


def fastest(work, repeats):
    """The least cost of one call, for work so short that a busy neighbour on the machine would swamp it."""
    costs = [Cost() for _ in range(repeats)]
    for cost in costs:
        with cost.counting():
            cost.output = work()
    return _picked(costs, min)


def _picked(costs, pick):
    times = {name: pick(getattr(cost, name) for cost in costs) for name in ("cpu", "wall")}
    return Cost(**times, memory=max(cost.memory for cost in costs), output=costs[0].output)


def _in_child(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_run, function, arguments).result()


def _run(function, arguments):
    cost = Cost()
    return function(cost, *arguments) or cost


def _cpu_time():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _peak_memory():
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024
