"""Runs a function on several real processes, as a launcher would."""

import multiprocessing
import os
import socket
import tempfile
from pathlib import Path

import cloudpickle
import torch

# A fork of a server that has done the imports is a real process that starts at once.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["tests.frameworks.preloaded"])


def launch_variables(count):
    """The environment that torchrun gives all of `count` ranks, with a port that is free."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}


def on_processes(count, function):
    """The results of `function()` by rank. Each process has torchrun's variables set, and no process group yet."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (launch_variables(count), cloudpickle.dumps(function), Path(folder))
        torch.multiprocessing.start_processes(_as_rank, arguments, count, start_method="forkserver")
        return [cloudpickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _as_rank(rank, variables, pickled, folder):
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    (folder / str(rank)).write_bytes(cloudpickle.dumps(cloudpickle.loads(pickled)()))
    torch.distributed.barrier()  # a rank that leaves early breaks the connections of the others
    torch.distributed.destroy_process_group()
