"""A step of images is large, and has to cross from a worker all the same."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from aligner_data.loaders import transport
from tests.modules import module, plain


@pytest.mark.parametrize("has_room", [True, False])
def test_a_large_step_arrives_with_or_without_shared_memory(has_room, monkeypatch):
    def full(size):
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device")

    data = module()
    batch = next(iter(data.train_dataloader(data.initial_state())))
    monkeypatch.setattr(transport, "_MOST_COPIED_BYTES", 0)
    if not has_room:
        monkeypatch.setattr(torch.UntypedStorage, "_new_shared", full)
    arrived = pickle.loads(ForkingPickler.dumps(batch))
    assert plain(arrived) == plain(batch)
    arrived.micro_batches[0]["input_ids"] += 1  # it can be written to
