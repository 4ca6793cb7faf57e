"""`distribute` under a loop that was written without it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from aligner_data import ConfigError, DataError, Topology, distribute
from tests.frameworks.test_distribute import BatchesOfManySizes, loader_of


def test_set_epoch_on_the_users_own_sampler_is_followed():
    sampler = BatchesOfManySizes()
    loader = distribute(loader_of(23, 1, batch_sampler=sampler))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert (list(loader), len(loader)) == (list(sampler), len(sampler))


@pytest.mark.filterwarnings("error")
def test_a_set_epoch_that_cannot_be_followed_is_refused_when_an_order_repeats():
    class Secretive(list):
        def set_epoch(self, epoch):
            self._epoch = epoch

    loader = distribute(loader_of(8, sampler=Secretive(range(8))))
    next(iter(loader))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        list(loader)
    with pytest.raises(ConfigError, match=r"Secretive has no `epoch` attribute.*loader.sampler.set_epoch"):
        list(loader)


@pytest.mark.parametrize("sampler", [BatchSampler(range(8), 2, False), [[0, 1], [2, 3], [4, 5], [6, 7]]])
def test_a_sampler_of_whole_batches_is_counted_in_samples(sampler):
    mine = DataLoader(torch.arange(8), None, sampler=sampler)
    loader = distribute(mine, consumed_samples=4, topology=Topology(1, 2))
    assert [batch.tolist() for batch in loader] == [[6, 7]]
    assert loader.consumed_samples_after(3) == 12


def test_a_cycling_combined_loader_resumes_from_functions_and_refuses_plain_counts_in_mid_epoch():
    combined = CombinedLoader({"a": loader_of(12, 2), "b": loader_of(6, 2)}, "max_size_cycle")
    with pytest.raises(ConfigError, match="would cycle only the rest"):
        distribute(combined, consumed_samples={"a": 4, "b": 4})
    taken = []
    counts = dict.fromkeys("ab", lambda: 4 + 2 * len(taken))
    for batch, _, _ in distribute(combined, consumed_samples=counts):
        taken.append(batch["b"])
    assert taken == [[4, 5], [0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("consumed", "told", "message"),
    [(8, 1, "passes over the rest of epoch 0"), (20, 0, "has no effect, as consumed_samples falls in epoch 1")],
)
def test_a_loop_that_resumes_in_another_epoch_than_its_count_is_refused(consumed, told, message):
    loader = distribute(loader_of(12, 2), consumed_samples=consumed)
    loader.sampler.set_epoch(told)
    with pytest.raises(ConfigError, match=f"{message}.*as a function"):
        iter(loader)


@pytest.mark.filterwarnings("error")
def test_a_loop_that_resumes_in_the_epoch_of_its_count_goes_on_though_it_peeks():
    loader = distribute(loader_of(12, 2), consumed_samples=20)
    next(iter(loader))
    for epoch, steps in [(1, 2), (2, 6)]:
        loader.sampler.set_epoch(epoch)
        assert len(list(loader)) == steps


def test_a_sampler_may_get_its_scores_after_distribute():
    class Curriculum(list):
        def __iter__(self):
            return iter(np.argsort(self.scores).tolist())

    sampler = Curriculum(range(4))
    loader = distribute(loader_of(4, sampler=sampler))
    sampler.scores = [3, 2, 1, 0]
    assert list(loader) == [[3, 2, 1, 0]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_dataset_that_grows_under_a_kept_loader_is_refused(shuffle):
    rows = list(range(8))
    loader = distribute(DataLoader(rows, 2, shuffle=shuffle))
    rows += range(4)
    with pytest.raises(DataError, match=r"had 8 rows.*has 12 now"):
        list(loader)


@pytest.mark.parametrize("index", [np.int64, torch.tensor, lambda row: ("source", row)])
def test_a_sampler_that_makes_an_unseeded_generator_is_refused(index):
    class Unseeded(list):
        def __iter__(self):
            return map(index, np.random.default_rng().permutation(200))

    with pytest.raises(ConfigError, match="two orders for one epoch"):
        iter(distribute(loader_of(200, sampler=Unseeded(range(200)))))


def test_a_distributed_sampler_is_found_under_any_name_and_a_kept_config_is_not_taken_for_one():
    class Pairs:
        def __init__(self, base):
            self.base, self.config = base, SimpleNamespace(world_size=2)

        def __iter__(self):
            return iter(BatchSampler(self.base, 2, False))

    with pytest.raises(ConfigError, match="already sharded by its DistributedSampler"):
        iter(distribute(loader_of(4, 1, batch_sampler=Pairs(DistributedSampler(range(4), 2, 0)))))
    assert list(distribute(loader_of(4, 1, batch_sampler=Pairs(range(4))))) == [[0, 1], [2, 3]]
