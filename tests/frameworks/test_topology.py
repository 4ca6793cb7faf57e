"""`Topology` on one process. test_megatron.py and huggingface/test_own_loops.py have it on real groups."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch.distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from aligner_data import ConfigError, Topology


def test_one_process_stands_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert Topology.detect() == Topology(0, 1, 0, 1)


def test_several_processes_without_a_group_are_an_error_and_not_copies_of_rank_0(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="WORLD_SIZE=2, but there is no process group"):
        Topology.detect()


@pytest.mark.slow
def test_detecting_does_not_import_megatron_core():
    code = "import sys, aligner_data; aligner_data.Topology.detect(); print('megatron' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    "arguments", [{"dp_rank": 2, "dp_size": 2}, {"cp_rank": -1}, {"cp_size": 0}, {"dp_size": 2.0}, {"dp_size": True}]
)
def test_an_impossible_rank_or_size_is_refused_by_name(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        Topology(**arguments)


@contextmanager
def as_rank(rank, size):
    """A process group that sends nothing, on which torch builds real meshes."""
    torch.distributed.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("rank", [0, 1, 2, 7, 13, 23])
def test_a_mesh_gives_the_ranks_of_the_named_dimensions_and_tensor_parallel_peers_are_equal(rank):
    with as_rank(rank, 24):
        mesh = init_device_mesh("cpu", (2, 3, 2, 2), mesh_dim_names=("replicate", "shard", "cp", "tp"))
        expected = Topology(rank // 4, 6, rank // 2 % 2, 2)
        assert Topology.from_mesh(mesh, dp=("replicate", "shard"), cp="cp") == expected
        assert Topology.from_mesh(mesh["shard"], dp="shard") == Topology(rank // 4 % 3, 3)
        mesh["replicate", "shard"]._flatten("dp")
        assert Topology.from_mesh(mesh, cp="cp") == expected


@pytest.mark.parametrize(
    ("ranks", "names", "arguments", "message"),
    [
        ([0, 1], ("dp_shard",), {}, "no dimension 'dp'.*dp_shard"),
        ([0, 1], ("dp",), {"cp": "dp"}, "twice"),
        ([0, 1], None, {}, "mesh_dim_names"),
        ([1], ("dp",), {}, "not in the mesh"),
    ],
)
def test_a_mesh_that_does_not_give_the_ranks_is_refused(ranks, names, arguments, message):
    with as_rank(0, 2), pytest.raises(ConfigError, match=message):
        Topology.from_mesh(DeviceMesh("cpu", ranks, mesh_dim_names=names), **arguments)
