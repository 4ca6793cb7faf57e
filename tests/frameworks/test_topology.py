"""`Topology` on one process. test_megatron_ranks.py has it on real groups."""

import subprocess
import sys

import pytest

from aligner_data import ConfigError, Topology


def test_one_process_stands_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert Topology.detect() == Topology(0, 1, 0, 1)


def test_several_processes_without_a_group_are_an_error_and_not_copies_of_rank_0(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="WORLD_SIZE=2, but there is no process group"):
        Topology.detect()


def test_detecting_does_not_import_megatron_core():
    code = "import sys, aligner_data; aligner_data.Topology.detect(); print('megatron' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    "arguments", [{"dp_rank": 2, "dp_size": 2}, {"cp_rank": -1}, {"cp_size": 0}, {"dp_size": 2.0}, {"dp_size": True}]
)
def test_an_impossible_rank_or_size_is_refused_by_name(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        Topology(**arguments)
