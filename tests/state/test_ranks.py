import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.modules import module

AGREE = [
    "detected ranks",
    "equal copies of a file",
    "other workers and cache",
    "tensor-parallel peers",
    "only pipeline stages",
    "context-parallel peers",
]
DIFFER = {
    "seed": "data.seed is 1234 on ranks 0-1, 3 and 5 on rank 2",
    "seed, with one state for all": "data.seed is 1234 on ranks 0-1, 3 and 5 on rank 2",
    "file": "the content of source train is",
    "validation file": "the content of validation source validation is",
    "validation masks": "the content of validation source validation is",
    "sources": "the list of training sources is ['a', 'b'] on ranks 0-1, 3 and ['a', 'c'] on rank 2",
    "weight_schedule": "data.weight_schedule is [] on ranks 0-1, 3 and [[8, {'a': '1'}]] on rank 2",
    "balance": "data.balance is True on ranks 0-1, 3 and False on rank 2",
    "global_batch_size": "data.global_batch_size is 4 on ranks 0-1, 3 and 8 on rank 2",
    "micro_batch_size": "data.micro_batch_size is 1 on ranks 0-1, 3 and 2 on rank 2",
    "step": "the state's step is 2 on ranks 0-1, 3 and 3 on rank 2",
    "validation_runs": "validation_runs is 0 on ranks 0-1, 3 and 1 on rank 2",
    "history": "its recorded changes",
    "no state": "'DataState' on ranks 0-1, 3 and 'dict' on rank 2",
    "dp_rank": "data-parallel rank 1 of 4 is on ranks 1-2; data-parallel rank 2 of 4 is on no rank",
    "dp_size": "(dp_size) is 4 on ranks 0-1, 3 and 1 on rank 2",
    "uneven peers": "data-parallel rank 0 of 2 is on ranks 0-2; data-parallel rank 1 of 2 is on rank 3",
    "cp_rank": "data-parallel rank 0 of 2 with context-parallel rank 1 of 2 is on no rank",
}


def test_without_a_process_group_there_is_nothing_to_check():
    data = module(12, rank=1, ranks=2)
    assert data.check_ranks(data.initial_state()) is None


@pytest.mark.slow
def test_under_torchrun_every_rank_stops_with_the_same_message_that_names_the_difference(tmp_path):
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    command = [sys.executable, "-m", *launch, "-m", "tests.state.launched_ranks", str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    said, *others = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4))
    assert others == [said] * 3
    assert [name for name, message in said.items() if message is None] == AGREE
    assert list(said) == [*AGREE, *DIFFER]
    for name, words in DIFFER.items():
        assert words in said[name]
    first_batches = [json.loads((tmp_path / f"first-{rank}.json").read_text()) for rank in range(4)]
    assert "data.seed is 5 on rank 2 and 1234 on rank 0" in first_batches[2].pop(2)
    assert not any(message for own in first_batches for message in own)
