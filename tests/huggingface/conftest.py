import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.frameworks.processes import launch_variables

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    """The `folder` that two_ranks.py saved its checkpoints in, and its `results` by rank."""
    folder = tmp_path_factory.mktemp("two_ranks")
    address = ["--master_addr=127.0.0.1", f"--master_port={launch_variables(2)['MASTER_PORT']}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", *address]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [*launcher, "-m", "tests.huggingface.two_ranks", folder]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-8000:]
    results = [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(2)]
    return SimpleNamespace(folder=folder, results=results)
