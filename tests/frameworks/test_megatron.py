"""Four real processes over gloo, in megatron-core's own groups, with its own model, schedules and data set."""

import inspect
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from megatron.core import parallel_state
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.utils import Split
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import get_batch_on_this_cp_rank
from torch.nn.functional import pad

from aligner_data import DataModule, Topology, build_dataloader
from examples.megatron_gpt import build_model, forward_backward, on_the_cpu
from tests.frameworks.processes import on_processes

pytestmark = pytest.mark.slow

GROUPS = {
    "tensor": {"tensor_model_parallel_size": 2},
    "pipeline": {"pipeline_model_parallel_size": 2},
    "context": {"context_parallel_size": 2},
}
KEYS = ("tokens", "labels", "loss_mask", "position_ids")
CONFIG = {
    "train": {"records": [{"prompt": f"Count {row}.", "completion": "x" * (1 + 7 * row % 11)} for row in range(19)]},
    "tokenizer": "builtin",
    "layout": "megatron",
    "global_batch_size": 8,
    "micro_batch_size": 2,
    "last_batch": "pad",  # the third step has three rows, so some micro-batches are all filler
}


def epoch_of(topology=None, **changes):
    data = DataModule.from_config(CONFIG | changes, topology=topology)
    return list(data.train_dataloader(data.initial_state()))


def plain(batches):
    return [
        (batch.micro_batch_ids, [{key: micro[key].tolist() for key in KEYS} for micro in batch.micro_batches])
        for batch in batches
    ]


def sliced_by_megatron(micro_batch):
    """megatron-core's slice for this context-parallel rank. Later releases require a flag as the second argument."""
    flags = [False] * (list(inspect.signature(get_batch_on_this_cp_rank).parameters)[1] != "cp_group")
    group = parallel_state.get_context_parallel_group()
    return get_batch_on_this_cp_rank(dict(micro_batch), *flags, cp_group=group)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """30 documents in Megatron's format, in which no token comes twice, and their GPTDataset's index."""
    folder = tmp_path_factory.mktemp("megatron")
    builder = IndexedDatasetBuilder(str(folder / "text.bin"))
    for document in range(30):
        builder.add_document(torch.arange(9 * document, 9 * document + 9) + 1, [9])
    builder.finalize(str(folder / "text.idx"))
    gpt_dataset(folder)  # in a process group, all ranks but the first expect the index to exist
    return folder


def gpt_dataset(folder):
    prefix = str(folder / "text")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=16,
        tokenizer=SimpleNamespace(eod=0, pad=-1, vocab_size=300, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        path_to_cache=str(folder),
    )
    return GPTDataset(IndexedDataset(prefix), prefix, np.arange(30, dtype=np.int32), None, Split.train, config)


def losses_and_gradients(model, batches):
    """Each step's loss and gradient, summed over the data-parallel ranks."""
    results = []
    for batch in batches:
        model.zero_grad()
        loss = torch.tensor([forward_backward(model, batch)])
        result = torch.cat([loss, *(parameter.grad.flatten() for parameter in model.parameters())])
        torch.distributed.all_reduce(result, group=parallel_state.get_data_parallel_group())
        results.append(result)
    return torch.stack(results)


def train_on_each_split(sizes):
    """The same steps on a real model, in micro-batches of each size, and whole on each rank."""
    with on_the_cpu():
        torch.manual_seed(0)
        model = build_model(len(DataModule.from_config(CONFIG).tokenizer))
        splits = [losses_and_gradients(model, epoch_of(micro_batch_size=size)) for size in sizes]
        whole = losses_and_gradients(model, epoch_of(Topology(), micro_batch_size=8))
    return {"splits": splits, "whole": whole / parallel_state.get_data_parallel_world_size()}


def context_slices(folder):
    """Our slices beside megatron-core's slices of the whole micro-batches."""
    here = Topology.detect()
    whole = Topology(here.dp_rank, here.dp_size)
    dataset = gpt_dataset(folder)
    slices = {}
    for name, changes in {"chats": {"pad_to_multiple_of": 4}, "GPTDataset": {"train": dataset}}.items():
        slices[name] = (
            [micro for batch in epoch_of(**changes) for micro in batch.micro_batches],
            [sliced_by_megatron(micro) for batch in epoch_of(whole, **changes) for micro in batch.micro_batches],
        )
    return slices | {"packed": packed_slices()}


def packed_slices():
    """Each packed sample beside megatron-core's slice of it alone; its packed slicing needs Transformer Engine."""
    unsliced = DataModule.from_config(CONFIG, topology=Topology())
    pad_id = unsliced.tokenizer.pad_token_id

    def alone(sample):
        whole = unsliced.batch_of([sample]).micro_batches[0]
        padding = (0, -whole["tokens"].shape[1] % 4)
        fills = zip(KEYS, (pad_id, pad_id, 0, 0), strict=True)
        return sliced_by_megatron({key: pad(whole[key][:1], padding, value=fill) for key, fill in fills})

    found = []
    for batch in epoch_of(pack_to=160):
        for micro, ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
            if real_ids := [sample for sample in ids if sample is not None]:
                slices = [alone(sample) for sample in real_ids]
                found.append((micro, {key: torch.cat([each[key] for each in slices], dim=1) for key in KEYS}, real_ids))
    return found


def look_from_this_rank(folder):
    torch.distributed.init_process_group("gloo", timeout=timedelta(minutes=3))
    seen = {"no groups": Topology.detect()}
    for name, sizes in GROUPS.items():
        parallel_state.initialize_model_parallel(**sizes)
        loader = build_dataloader({"model": {"seed": 1, "data": {"num_workers": 0}}}, range(16), 0, 2, 8)
        seen[name] = {"topology": Topology.detect(), "batches": epoch_of(), "rows": torch.cat(list(loader)).tolist()}
        if name == "pipeline":
            seen[name] |= train_on_each_split(sizes=(1, 2, 4))
        if name == "context":
            seen[name] |= context_slices(folder)
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel()
    seen["data"] = train_on_each_split(sizes=(1, 2))
    return seen


@pytest.fixture(scope="module")
def ranks(folder):
    return on_processes(4, partial(look_from_this_rank, folder))


def test_the_topology_comes_from_megatrons_groups_once_they_exist(ranks):
    assert [rank["no groups"] for rank in ranks] == [Topology(rank, 4) for rank in range(4)]
    assert {name: [rank[name]["topology"] for rank in ranks] for name in GROUPS} == {
        "tensor": [Topology(0, 2), Topology(0, 2), Topology(1, 2), Topology(1, 2)],
        "pipeline": [Topology(0, 2), Topology(1, 2), Topology(0, 2), Topology(1, 2)],
        "context": [Topology(0, 2, 0, 2), Topology(0, 2, 1, 2), Topology(1, 2, 0, 2), Topology(1, 2, 1, 2)],
    }


@pytest.mark.parametrize(("name", "peers"), [("tensor", [(0, 1), (2, 3)]), ("pipeline", [(0, 2), (1, 3)])])
def test_model_parallel_peers_get_equal_batches(ranks, name, peers):
    for one, other in peers:
        assert plain(ranks[one][name]["batches"]) == plain(ranks[other][name]["batches"])
        assert ranks[one][name]["rows"] == ranks[other][name]["rows"]


@pytest.mark.parametrize("name", GROUPS)
def test_data_parallel_peers_split_the_steps_of_one_process_and_count_them_once(ranks, name):
    first, last = ranks[0][name], ranks[3][name]
    data = DataModule.from_config(CONFIG)
    state = data.initial_state()
    for alone, one, other in zip(epoch_of(), first["batches"], last["batches"], strict=True):
        assert sorted(one.sample_ids + other.sample_ids) == sorted(alone.sample_ids)
        assert len(one.micro_batches) == len(other.micro_batches) == 2
        state = state.advance(one)
    assert state.consumed_samples == 19
    assert sorted(first["rows"] + last["rows"]) == list(range(16))


@pytest.mark.parametrize("source", ["chats", "GPTDataset"])
def test_context_slices_equal_megatrons_own(ranks, source):
    for rank in ranks:
        ours, theirs = rank["context"][source]
        assert ours
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_context_slices_hold_each_target_of_the_step_once(ranks):
    for step in zip(*(rank["context"]["batches"] for rank in ranks), strict=True):
        targets = sum(micro["loss_mask"].sum() for batch in step for micro in batch.micro_batches)
        assert {batch.global_loss_tokens for batch in step} == {targets.item()}


def test_packed_context_slices_equal_megatrons_sample_by_sample(ranks):
    unpadded = DataModule.from_config(CONFIG)
    for rank in ranks:
        assert any(len(ids) > 1 for _, _, ids in rank["context"]["packed"])
        for ours, theirs, ids in rank["context"]["packed"]:
            assert {key: ours[key].tolist() for key in KEYS} == {key: theirs[key].tolist() for key in KEYS}
            real = [unpadded.batch_of([sample]).micro_batches[0]["tokens"].shape[1] for sample in ids]
            parameters, padded = ours["packed_seq_params"], [length + -length % 4 for length in real]
            assert isinstance(parameters, PackedSeqParams)
            assert (parameters.qkv_format, parameters.cu_seqlens_q.dtype) == ("thd", torch.int32)
            assert parameters.cu_seqlens_q_padded.diff().tolist() == padded
            assert parameters.max_seqlen_q == max(padded)
            assert parameters.cu_seqlens_q is parameters.cu_seqlens_q_padded


@pytest.mark.parametrize("name", ["data", "pipeline"])
def test_a_gpt_models_loss_and_gradient_do_not_depend_on_the_split(ranks, name):
    assert all(4 < loss < 7 for loss in ranks[3][name]["whole"][:, 0])
    for rank in ranks:
        assert rank[name]["whole"][:, 1:].any()
        for split in rank[name]["splits"]:
            torch.testing.assert_close(split, rank[name]["whole"])


def test_a_gpt_dataset_is_a_source_that_resumes(folder):
    dataset = gpt_dataset(folder)
    data = DataModule.from_config(CONFIG | {"train": dataset})
    batches = list(data.train_dataloader(data.initial_state()))
    assert sorted(sample.row for batch in batches for sample in batch.sample_ids) == list(range(len(dataset)))
    for batch in batches:
        for micro, ids in zip(batch.micro_batches, batch.micro_batch_ids, strict=True):
            assert micro["tokens"].tolist() == [dataset[sample.row]["tokens"].tolist() for sample in ids]
    saved = data.initial_state().advance(batches[0]).to_dict()
    again = DataModule.from_config(CONFIG | {"train": dataset})
    assert plain(again.train_dataloader(again.restore(saved))) == plain(batches[1:])
