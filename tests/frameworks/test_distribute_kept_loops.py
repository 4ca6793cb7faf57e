"""`distribute` under a loop that was written without it."""

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader

from aligner_data import ConfigError, Topology, distribute
from tests.frameworks.test_distribute import BatchesOfManySizes, loader_of


def test_set_epoch_on_the_users_own_sampler_is_followed():
    sampler = BatchesOfManySizes()
    loader = distribute(loader_of(23, 1, batch_sampler=sampler))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert (list(loader), len(loader)) == (list(sampler), len(sampler))


@pytest.mark.filterwarnings("error")
def test_a_set_epoch_that_cannot_be_followed_is_warned_of_when_an_order_repeats():
    class Secretive(list):
        def set_epoch(self, epoch):
            self._epoch = epoch

    loader = distribute(loader_of(8, sampler=Secretive(range(8))))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        list(loader)
    with pytest.warns(UserWarning, match="Secretive has no `epoch` attribute"):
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
