"""`distribute` on map-style loaders and containers. Ranks are simulated by `topology`, since they never communicate."""

import random
from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from aligner_data import ConfigError, MegatronPretrainingSampler, Topology, distribute


def loader_of(rows, batch_size=4, **settings):
    return DataLoader(range(rows), batch_size, collate_fn=list, **settings)


def on_ranks(loader, ranks, **arguments):
    return [distribute(loader, topology=Topology(rank, ranks), **arguments) for rank in range(ranks)]


def steps_of(shares):
    return list(zip(*shares, strict=True))


def rows_of(steps):
    return [row for step in steps for batch in step for row in batch]


def global_states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


class ShuffledByEveryGenerator:
    """Shuffles in place, with the three global generators and with two unseeded ones of its own."""

    def __init__(self, rows):
        self.rows, self.generators = list(range(rows)), [random.Random(), np.random.default_rng()]

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        for generator in (random, np.random, *self.generators):
            generator.shuffle(self.rows)
        return (self.rows[index] for index in torch.randperm(len(self.rows)))


class BatchesOfManySizes:
    """Like a sampler with a token budget, it cuts each epoch into another number of batches."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(list(iter(self)))

    def __iter__(self):
        generator = random.Random(self.epoch)
        rows = generator.sample(range(23), 23)
        while rows:
            size = generator.randint(1, 5)
            yield rows[:size]
            rows = rows[size:]


RANDOM_LOADERS = {
    "shuffle": lambda: loader_of(23, shuffle=True),
    "shuffle and drop_last": lambda: loader_of(23, shuffle=True, drop_last=True),
    "replacement": lambda: loader_of(23, sampler=RandomSampler(range(23), replacement=True, num_samples=30)),
    "subset": lambda: loader_of(40, sampler=SubsetRandomSampler(range(17, 40))),
    "weighted": lambda: loader_of(23, sampler=WeightedRandomSampler(range(1, 24), 23)),
    "custom": lambda: loader_of(23, sampler=ShuffledByEveryGenerator(23)),
    "BatchSampler": lambda: loader_of(23, 1, batch_sampler=BatchSampler(RandomSampler(range(23)), 4, True)),
    "custom batches": lambda: loader_of(23, 1, batch_sampler=BatchesOfManySizes()),
}


def test_shuffle_off_and_drop_last_survive():
    assert steps_of(on_ranks(loader_of(19, drop_last=True), 2)) == [
        ([0, 1, 2, 3], [4, 5, 6, 7]),
        ([8, 9, 10, 11], [12, 13, 14, 15]),
    ]


def test_a_shuffled_loader_stays_shuffled_and_holds_each_row_once():
    rows = rows_of(steps_of(on_ranks(loader_of(24, shuffle=True), 2)))
    assert rows != sorted(rows) == list(range(24))
    assert rows != rows_of(steps_of(on_ranks(loader_of(24, shuffle=True), 2, seed=1)))


def test_the_shuffle_is_pinned():
    assert list(distribute(loader_of(8, shuffle=True), consumed_samples=8, seed=3)) == [[1, 4, 7, 5], [0, 6, 2, 3]]


def test_the_other_settings_survive():
    settings = {"num_workers": 2, "pin_memory": True, "timeout": 60, "prefetch_factor": 3, "persistent_workers": True}
    loader = loader_of(8, drop_last=True, worker_init_fn=abs, multiprocessing_context="fork", **settings)
    result = distribute(loader)
    assert isinstance(result, DataLoader)
    names = [*settings, "dataset", "batch_size", "drop_last", "collate_fn", "worker_init_fn", "multiprocessing_context"]
    assert [getattr(result, name) for name in names] == [getattr(loader, name) for name in names]


def test_a_loader_without_batching_deals_single_items():
    assert [list(share) for share in on_ranks(DataLoader("abcde", None), 2)] == [["a", "c", "e"], ["b", "d", "a"]]


def test_a_weighted_sampler_keeps_its_weights():
    loader = loader_of(3, sampler=WeightedRandomSampler([9, 1, 0], 400))
    counts = Counter(rows_of(steps_of(on_ranks(loader, 2))))
    assert (counts.total(), counts[2]) == (400, 0)
    assert 340 < counts[0] < 380


@pytest.mark.parametrize("rows", [1, 3, 4, 9, 16, 21])
@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_ranks_get_equally_many_batches_and_the_repeats_are_counted(rows, ranks):
    shares = on_ranks(loader_of(rows), ranks)
    steps = steps_of(shares)
    seen = rows_of(steps)
    assert seen == [position % rows for position in range(len(seen))]
    assert {(len(share), share.repeated_samples) for share in shares} == {(len(steps), len(seen) - rows)}


@pytest.mark.parametrize("make", RANDOM_LOADERS.values(), ids=RANDOM_LOADERS)
def test_ranks_cut_up_one_order_whatever_their_own_seeds(make):
    alone = list(distribute(make()))
    shares = []
    for rank in range(3):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(rank)
        before = global_states()
        share = distribute(make(), topology=Topology(rank, 3))
        shares.append(list(share))
        assert list(share) == shares[-1]
        assert global_states() == before
    assert [batch for step in steps_of(shares) for batch in step][: len(alone)] == alone


@pytest.mark.parametrize("make", RANDOM_LOADERS.values(), ids=RANDOM_LOADERS)
def test_a_resume_at_every_step_gives_the_rest_of_an_unbroken_run(make):
    taken = []
    kept = distribute(make(), consumed_samples=lambda: kept.consumed_samples_after(len(taken)), topology=Topology(1, 2))
    ends = []
    for _ in range(3):
        for batch in kept:
            taken.append(batch)
        ends.append(len(taken))
    assert taken[: ends[0]] != taken[ends[0] : ends[1]]
    for step in range(len(taken)):
        resumed = distribute(make(), consumed_samples=kept.consumed_samples_after(step), topology=Topology(1, 2))
        rest = taken[step : min(end for end in ends if end > step)]
        assert (list(resumed), len(resumed)) == (rest, len(rest))


def test_consumed_samples_leaves_out_repeats_and_dropped_rows():
    padded, dropped = (on_ranks(loader_of(10, drop_last=drop), 2)[0] for drop in (False, True))
    assert [padded.consumed_samples_after(steps) for steps in range(5)] == [0, 8, 10, 18, 20]
    assert [dropped.consumed_samples_after(steps) for steps in range(3)] == [0, 8, 16]


def test_a_resume_on_other_ranks_with_the_same_global_batch_sees_the_same_rows():
    two = steps_of(on_ranks(loader_of(24, 4, shuffle=True), 2, consumed_samples=32))
    four = steps_of(on_ranks(loader_of(24, 2, shuffle=True), 4, consumed_samples=32))
    assert len(two) == 2
    assert rows_of(two) == rows_of(four)


def test_a_resume_deep_in_a_huge_shuffle_builds_no_table():
    resumed = distribute(loader_of(10**12, shuffle=True), consumed_samples=10**12 - 4)
    assert [len(batch) for batch in resumed] == [4]


def test_workers_do_not_change_the_order():
    assert list(distribute(loader_of(23, shuffle=True, num_workers=2), consumed_samples=27)) == list(
        distribute(loader_of(23, shuffle=True), consumed_samples=27)
    )


def test_len_never_calls_the_function():
    assert len(distribute(loader_of(12), consumed_samples=lambda: 1 / 0)) == 3


def test_set_epoch_moves_a_plain_count_on_but_never_back():
    loader = distribute(loader_of(12, shuffle=True), consumed_samples=8)
    lengths = []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        lengths.append(len(list(loader)))
    assert lengths == [1, 3]
    assert list(loader) == list(distribute(loader_of(12, shuffle=True), consumed_samples=12))


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size", "sequential"])
def test_each_loader_of_a_combined_loader_is_sharded(mode):
    combined = CombinedLoader({"a": loader_of(8, 2), "b": [loader_of(12, 2)]}, mode)
    result = distribute(combined, topology=Topology(1, 2))
    by_hand = [DataLoader(rows, 2, collate_fn=list) for rows in ([2, 3, 6, 7], [2, 3, 6, 7, 10, 11])]
    expected = CombinedLoader({"a": by_hand[0], "b": [by_hand[1]]}, mode)
    assert list(iter(result)) == list(iter(expected))
    assert [len(loader) for loader in combined.flattened] == [4, 6]


def test_nested_containers_keep_their_shape_and_each_loader_its_own_count():
    Pair = namedtuple("Pair", "left right")
    loaders = OrderedDict(a=loader_of(16), b=[Pair(loader_of(16), loader_of(24)), (loader_of(8),)])
    result = distribute(loaders, consumed_samples={"a": 8, "b": [(0, 16), 0]}, topology=Topology(1, 2))
    assert [type(node) for node in (result, result["b"], *result["b"])] == [OrderedDict, list, Pair, tuple]
    first_rows = [[batch[0] for batch in loader] for loader in (result["a"], *result["b"][0], *result["b"][1])]
    assert first_rows == [[12], [4, 12], [20], [4]]


def test_two_loaders_of_one_length_shuffle_independently():
    first, second = distribute([loader_of(16, shuffle=True), loader_of(16, shuffle=True)])
    assert list(first) != list(second)


def test_a_generator_that_would_be_set_aside_is_warned_of():
    with pytest.warns(UserWarning, match="follows seed=0"):
        distribute(loader_of(8, shuffle=True, generator=torch.Generator().manual_seed(5)))


class ShardedByHand(list):
    rank, num_replicas = 0, 2


class LoggingLoader(DataLoader):
    def __iter__(self):
        return super().__iter__()


@pytest.mark.parametrize(
    ("loader", "arguments", "message"),
    [
        (loader_of(8, sampler=DistributedSampler(range(8), 2, 0)), {}, "already sharded by its DistributedSampler"),
        (loader_of(8, 1, batch_sampler=MegatronPretrainingSampler(8, 0, 2, 4, 0, 2)), {}, "already sharded"),
        (loader_of(8, sampler=ShardedByHand([0, 2, 4, 6])), {}, "already sharded by its ShardedByHand"),
        (loader_of(8, None, sampler=BatchSampler(ShardedByHand([0, 2]), 2, False)), {}, "already sharded"),
        (distribute(loader_of(8)), {}, "already sharded"),
        (LoggingLoader(range(8)), {}, "its own __iter__"),
        (loader_of(8, num_workers=1, in_order=False), {}, "in_order=False"),
        (loader_of(3, drop_last=True), {}, "would yield nothing"),
        ({"a": range(8)}, {}, r"loader\['a'\] is a range"),
        ({"a": loader_of(8)}, {"consumed_samples": 4}, r"a dict with the keys \['a'\]"),
        ([loader_of(8)], {"consumed_samples": [0, 0]}, "a list of 1"),
        (loader_of(8), {"consumed_samples": -4}, "too small"),
        (loader_of(8), {"consumed_samples": 4.0}, "not a whole number"),
        # A trainer that also counted the repeated rows of the epoch's last step.
        (loader_of(10), {"consumed_samples": 16, "topology": Topology(0, 2)}, "that step starts at 10"),
    ],
)
def test_what_cannot_be_kept_is_refused(loader, arguments, message):
    with pytest.raises(ConfigError, match=message):
        distribute(loader, **arguments)
