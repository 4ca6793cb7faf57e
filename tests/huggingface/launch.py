import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.frameworks.processes import launch_variables

ROOT = Path(__file__).parents[2]


def results_of(script, folder, *words):
    """Runs a script of this package on two processes, and gives what each saved as `rank-N.pt`."""
    address = ["--master_addr=127.0.0.1", f"--master_port={launch_variables(2)['MASTER_PORT']}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", *address]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [*launcher, "-m", f"tests.huggingface.{script}", folder, *words]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, "\n".join(line for line in done.stderr.splitlines() if "[rank" in line) or done.stderr
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(2)]
