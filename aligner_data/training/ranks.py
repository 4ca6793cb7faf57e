"""What the ranks of a run do together. All of it also works on one process with no process group."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from aligner_data.errors import AlignerDataError

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


def join() -> None:
    """Join torchrun's process group, if there is one: NCCL on GPUs, gloo on the CPU."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")


def leave() -> None:
    """Destroy the process group, once all ranks have ended well.

    A rank that raised must exit without this. Under NCCL it would wait for ranks that are waiting for it.
    """
    if dist.is_initialized():
        dist.destroy_process_group()


def device() -> torch.device:
    """Where this rank keeps its tensors."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def rank() -> int:
    """This process's rank. Rank 0 writes all files."""
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value: Result) -> list[Result]:
    """Every rank's value, in rank order."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def sum_in_place(tensors: list[Any]) -> None:
    """Replace each tensor by its sum over the ranks."""
    if dist.is_initialized():
        for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            pending.wait()


def on_first(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function run on rank 0 only. Every rank gets its result or its error, so that none is left waiting."""

    @functools.wraps(function)
    def shared(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        outcome: Any
        try:
            outcome = function(*arguments, **keywords) if rank() == 0 else None
        except AlignerDataError as error:
            outcome = error
        if isinstance(outcome := gather(outcome)[0], AlignerDataError):
            raise outcome
        return outcome

    return shared


class Metrics:
    """Keeps sums and weights apart until the end: a mean of means would give small batches too much weight."""

    def __init__(self) -> None:
        self._parts: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)

    def add(self, weight: int, **totals: float) -> None:
        """Count `weight` more tokens or samples, with each metric's sum over them."""
        for name, total in totals.items():
            self._parts[name].append((total, weight))

    def means(self) -> dict[str, float]:
        """Each metric's weighted mean over all ranks. Every rank must call it."""
        all_ranks = gather(self._parts)
        means = {}
        for name in sorted(set().union(*all_ranks)):
            totals, weights = zip(*(part for parts in all_ranks for part in parts[name]), strict=True)
            means[name] = math.fsum(totals) / max(sum(weights), 1)
        return means
