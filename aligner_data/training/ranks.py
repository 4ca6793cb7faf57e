"""What the ranks of a run do together. Each function also works on one process with no process group."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from aligner_data.errors import AlignerDataError

Result = TypeVar("Result")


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


def size() -> int:
    """The number of ranks, all of them data-parallel."""
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: Result) -> list[Result]:
    """Every rank's value, in rank order."""
    if size() == 1:
        return [value]
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value)
    return values


def sum_in_place(tensors: list[torch.Tensor]) -> None:
    """Replace each tensor by its sum over the ranks."""
    if size() > 1:
        for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            pending.wait()


def on_first(function: Callable[[], Result]) -> Result:
    """Call a function on rank 0 only. Every rank gets its result or its error, so that none is left waiting."""
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = function()
        except AlignerDataError as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, AlignerDataError):
        raise outcome
    return outcome
