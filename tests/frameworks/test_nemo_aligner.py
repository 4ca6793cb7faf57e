"""NeMo's order, and `build_dataloader` under a trainer that works as NeMo-Aligner's do."""

import ast
import json
import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf

import aligner_data
from aligner_data import ConfigError, Topology, build_dataloader

FIXTURES = Path(__file__).parent / "fixtures"
CFG = OmegaConf.create({"model": {"seed": 1234, "data": {"num_workers": 0}}})


def test_every_recorded_epoch_of_nemo_is_reproduced():
    lines = [json.loads(line) for line in (FIXTURES / "nemo_order.jsonl").read_text().splitlines()]
    assert len(lines) == 48
    for line in lines:
        for rank, expected in enumerate(line["batches_by_rank"]):
            sampler = getattr(aligner_data, line["sampler"])(**line["arguments"], data_parallel_rank=rank, order="nemo")
            assert (list(sampler), len(sampler), list(sampler)) == (expected, len(expected), expected), line


def test_a_shuffled_rank_draws_from_its_own_shard_by_seed_plus_epoch():
    # 46 rows make two shards of 22, and an epoch of 40: a count of 56 is 8 rows a rank into epoch 1.
    shard = (22 + torch.randperm(22, generator=torch.Generator().manual_seed(1234 + 1))).tolist()
    loader = build_dataloader(CFG, range(46), 56, 2, 8, collate_fn=list, order="nemo", topology=Topology(1, 2))
    assert list(loader) == [shard[8:12], shard[12:16], shard[16:20]]


@pytest.mark.parametrize(("load_gbs", "expected"), [(True, [[1, 3], [5, -1]]), (False, [[1], [3], [5], [-2]])])
def test_unshuffled_ranks_are_dealt_and_padded_as_in_nemo(load_gbs, expected):
    loader = build_dataloader(
        CFG, range(6), 0, 1, 4, False, True, None, load_gbs, False, order="nemo", topology=Topology(1, 2)
    )
    assert list(loader.batch_sampler) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"drop_last": False, "pad_samples_to_global_batch_size": True}, "pad_samples_to_global_batch_size=True"),
        ({"drop_last": False}, "drop_last=False"),
        ({"consumed_samples": 3}, "not a multiple"),
        ({"dataset": range(3)}, "does not fill one batch"),
        ({"consumed_samples": 16, "use_random_sampler": False}, "one epoch only"),
        ({"cfg": {"model": {"seed": 1}}}, "cfg.model.data.num_workers"),
        ({"cfg": SimpleNamespace(model=SimpleNamespace())}, "cfg.model.seed"),
    ],
)
def test_what_nemo_refuses_and_a_missing_key_are_named(arguments, message):
    defaults = {"cfg": CFG, "dataset": range(12), "consumed_samples": 0, "mbs": 2, "gbs": 4, "order": "nemo"}
    with pytest.raises(ConfigError, match=message):
        build_dataloader(**defaults | arguments)


class KeepsOneLoader:
    """Checks the sampler's class, reads its sizes, and iterates one loader in every epoch without ever moving it."""

    def __init__(self, loader):
        sampler = loader.batch_sampler
        assert isinstance(sampler, aligner_data.MegatronPretrainingRandomBatchSampler)
        assert sampler.drop_last
        self.loader, self.size, self.consumed_samples = loader, sampler.global_batch_size, 0
        self.epoch_samples = sampler.total_samples // self.size * self.size

    def fit(self, epochs):
        trained = []
        for epoch in range(self.consumed_samples // self.epoch_samples, epochs):
            steps_left = ((epoch + 1) * self.epoch_samples - self.consumed_samples) // self.size
            for _, batch in zip(range(steps_left), self.loader, strict=False):
                trained.append(batch)
                self.consumed_samples += self.size
        return trained


def train(resumed_at, order, *, as_function=True, workers=0):
    cfg = OmegaConf.merge(CFG, {"model": {"data": {"num_workers": workers}}})
    position = (lambda: trainer.consumed_samples) if as_function else resumed_at
    loader = build_dataloader(cfg, range(14), position, 2, 4, collate_fn=list, order=order, topology=Topology(1, 2))
    # The trainer is built after the loader, and gets its count later still.
    trainer = KeepsOneLoader(loader)
    trainer.consumed_samples = resumed_at
    return trainer.fit(epochs=3)


@pytest.mark.parametrize("order", ["aligner_data", "nemo"])
def test_a_trainer_that_keeps_one_loader_resumes_at_every_step(order):
    unbroken = train(0, order)
    assert len({str(unbroken[first : first + 3]) for first in (0, 3, 6)}) == 3
    assert [train(4 * step, order) for step in range(9)] == [unbroken[step:] for step in range(9)]
    assert train(8, order, workers=2) == unbroken[2:]


def test_a_kept_loader_with_a_plain_count_is_refused_before_it_repeats_a_batch():
    with pytest.raises(ConfigError, match=r"consumed_samples=8 is a plain count.*function"):
        train(8, "nemo", as_function=False)
    loader = build_dataloader(CFG, range(16), 4, 2, 4, collate_fn=list)
    first = next(iter(loader))
    assert [batch == first for batch in loader] == [True, False, False]


@pytest.mark.filterwarnings("error")
def test_a_shuffled_loader_that_starts_again_from_0_warns_once():
    in_order, shuffled = (build_dataloader(CFG, range(8), 0, 2, 4, use_random_sampler=each) for each in (False, True))
    next(iter(shuffled))
    assert [len(list(loader)) for loader in (in_order, in_order, shuffled)] == [2, 2, 2]
    with pytest.warns(UserWarning, match="every iteration has the same order"):
        iter(shuffled)
    assert len(list(shuffled)) == 2


def test_iterating_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    assert len(list(build_dataloader(CFG, range(12), 0, 2, 4))) == 3
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("order", "pad"), [("nemo", True), ("aligner_data", True), ("aligner_data", False)], ids=["nemo", "padded", "short"]
)
@pytest.mark.parametrize("load_gbs", [True, False])
def test_filler_carries_no_loss(order, pad, load_gbs):
    dataset = [{"row": row, "loss_mask": torch.ones(3)} for row in range(9)]
    loss_by_row = torch.zeros(9)
    for rank in range(2):
        arguments = {"load_gbs": load_gbs, "use_random_sampler": False, "order": order, "topology": Topology(rank, 2)}
        for batch in build_dataloader(CFG, dataset, 0, 2, 8, False, pad, **arguments):
            loss_by_row.index_add_(0, batch["row"], batch["loss_mask"].sum(dim=1))
    assert loss_by_row.tolist() == [3] * 9


@pytest.mark.parametrize(
    ("others", "last_labels"),
    [((), -100), (("input_ids", "loss_mask"), -100), (("tokens", "loss_mask"), 4)],
    ids=["alone", "beside input_ids", "megatron"],
)
def test_the_labels_of_filler_are_ignored_unless_they_must_be_ids(others, last_labels):
    dataset = [dict.fromkeys(["labels", *others], torch.tensor([row])) for row in range(5)]
    *_, last = build_dataloader(CFG, dataset, 0, 2, 4, False, True, use_random_sampler=False)
    assert last["labels"].flatten().tolist() == [4, *[last_labels] * 3]


@pytest.mark.parametrize("order", ["aligner_data", "nemo"])
@pytest.mark.parametrize("load_gbs", [True, False])
@pytest.mark.parametrize("pad", [True, False])
def test_filler_that_cannot_be_switched_off_is_refused_at_every_ranks_first_batch(order, load_gbs, pad):
    for rows in range(1, 26):
        dataset, arguments = [{"labels": 0.5}] * rows, (0, 2, 12, False, pad, None, load_gbs, False)
        loaders = [build_dataloader(CFG, dataset, *arguments, order=order, topology=Topology(n, 3)) for n in range(3)]
        has_filler = any(not indices or min(indices) < 0 for loader in loaders for indices in loader.batch_sampler)
        for loader in loaders:
            with pytest.raises(ConfigError, match="drop_last=True") if has_filler else nullcontext():
                next(iter(loader))


@pytest.mark.parametrize(("rows", "gbs", "pad"), [(9, 4, False), (3, 8, True)])
@pytest.mark.parametrize("load_gbs", [True, False])
def test_a_last_step_of_nemos_order_gives_every_rank_a_batch_and_each_row_once(rows, gbs, pad, load_gbs):
    dataset = [{"row": row, "loss_mask": torch.ones(())} for row in range(rows)]
    shares = [
        build_dataloader(CFG, dataset, 0, 2, gbs, False, pad, None, load_gbs, False, order="nemo", topology=topology)
        for topology in (Topology(0, 2), Topology(1, 2))
    ]
    batches = [batch for step in zip(*shares, strict=True) for batch in step]
    assert sorted(row for batch in batches for row in batch["row"][batch["loss_mask"] > 0].tolist()) == [*range(rows)]


class Noise(list):
    def __getitem__(self, index):
        return torch.rand(()).item()


def test_the_workers_random_numbers_follow_the_position_and_not_the_count_of_iterations():
    cfg, position = OmegaConf.merge(CFG, {"model": {"data": {"num_workers": 1}}}), [0]
    loader = build_dataloader(cfg, Noise(range(8)), lambda: position[0], 2, 4, collate_fn=list)
    first = list(loader)
    assert list(loader) == first
    position[0] = 8
    assert list(loader) != first


def test_the_workers_of_an_unshuffled_loader_follow_the_seed_too():
    def drawn(**model):
        cfg = OmegaConf.create({"model": {"data": {"num_workers": 1}, **model}})
        return list(build_dataloader(cfg, Noise(range(8)), 0, 2, 4, collate_fn=list, use_random_sampler=False))

    assert drawn() == drawn(seed=0) != drawn(seed=1)


@pytest.mark.parametrize("name", ["drop_last", "pad_samples_to_global_batch_size", "load_gbs", "use_random_sampler"])
def test_a_flag_given_as_text_is_refused(name):
    with pytest.raises(ConfigError, match=f"{name}='false' is not a bool"):
        build_dataloader(CFG, range(8), 0, 2, 4, **{name: "false"})


def test_a_samplers_attribute_cannot_be_deleted():
    with pytest.raises(AttributeError, match="cannot be changed"):
        del build_dataloader(CFG, range(8), 0, 2, 4).batch_sampler.total_samples


def test_a_validation_set_below_ppos_number_of_samples_gives_its_whole_micro_batches_as_in_nemo():
    def batches(rows, rank, ranks, order="aligner_data"):
        arguments = {"load_gbs": False, "use_random_sampler": False, "topology": Topology(rank, ranks), "order": order}
        loader = build_dataloader(CFG, range(rows), 0, 2, 16, collate_fn=list, **arguments)
        assert (len(loader), loader.batch_sampler.global_batch_size) == (len(list(loader)), 16)
        return list(loader)

    assert batches(6, 0, 1) == [[0, 1], [2, 3], [4, 5]]
    for rows in range(4, 16):
        for rank, ranks in [(0, 1), (0, 2), (1, 2)]:
            assert batches(rows, rank, ranks) == batches(rows, rank, ranks, "nemo")
    with pytest.raises(ConfigError, match="less than one micro-batch for each rank"):
        batches(3, 0, 2)


def test_a_loader_built_while_aligner_is_resharded_gives_each_prompt_once(monkeypatch):
    # Two pipeline stages of one data-parallel rank generate as two data-parallel ranks.
    megatron = SimpleNamespace(
        model_parallel_is_initialized=lambda: True,
        get_data_parallel_rank=lambda: 0,
        get_data_parallel_world_size=lambda: 1,
        get_context_parallel_rank=lambda: 0,
        get_context_parallel_world_size=lambda: 1,
    )
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", megatron)
    prompts = []
    for rank in range(2):
        aligner = SimpleNamespace(get_data_parallel_rank=rank.__int__, get_data_parallel_world_size=lambda: 2)
        monkeypatch.setitem(sys.modules, "nemo_aligner.utils.parallel_state", aligner)
        prompts += [row for batch in build_dataloader(CFG, range(8), 0, 2, 8, load_gbs=False) for row in batch.tolist()]
    assert sorted(prompts) == list(range(8))


@pytest.mark.parametrize(
    ("order", "drop_last", "load_gbs"),
    [("aligner_data", True, True), ("aligner_data", False, True), ("nemo", True, True), ("nemo", True, False)],
)
def test_the_migration_pages_recipe_gives_each_validation_a_whole_epoch_in_a_new_order(order, drop_last, load_gbs):
    def position():
        return step * loader.batch_sampler.samples_per_epoch

    loader = build_dataloader(CFG, range(23), position, 2, 4, drop_last, load_gbs=load_gbs, order=order)
    orders = {}
    for step in (0, 5, 10):
        orders[step] = [row for batch in loader for row in batch.tolist()]
        assert len(set(orders[step])) == len(orders[step]) == loader.batch_sampler.samples_per_epoch >= 20
    assert len({tuple(rows[:4]) for rows in orders.values()}) == 3


def test_the_samplers_that_the_first_release_pickled_give_the_same_batches():
    stored = pickle.loads((FIXTURES / "samplers-v1.pickle").read_bytes())
    assert len(stored) == 8
    for sampler, batches in stored:
        assert (list(sampler), len(sampler)) == (batches, len(batches))


IN_ALIGNERS_CONTAINER = """
import json, sys
absent = "aiohttp blake3 cloudpickle fastokens filelock fsspec jinja2 openpyxl orjson platformdirs pyarrow rich xxhash"
for name in [*absent.split(), "tokenizers", "transformers"]:
    sys.modules[name] = None
from aligner_data import build_dataloader
cfg = {"model": {"seed": 1, "data": {"num_workers": 0}}}
for order in ("nemo", "aligner_data"):
    assert len(list(build_dataloader(cfg, range(8), 4, 2, 4, order=order))) == 1
print(json.dumps([module.__file__ for name, module in sys.modules.items() if name.startswith("aligner_data")]))
"""
ADDED_IN_PYTHON_3_11 = {"Self", "StrEnum", "tomllib", "ExceptionGroup", "LiteralString", "Never", "NotRequired", "UTC"}


@pytest.mark.slow
def test_build_dataloader_needs_few_packages_and_nothing_that_python_3_10_lacks():
    printed = subprocess.run([sys.executable, "-c", IN_ALIGNERS_CONTAINER], stdout=subprocess.PIPE, check=True).stdout
    for path in json.loads(printed):
        tree = ast.parse(Path(path).read_text(), feature_version=(3, 10))
        names = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "name")}
        assert not names & ADDED_IN_PYTHON_3_11, path
