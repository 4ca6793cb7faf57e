"""Our samplers inside torchdata's `StatefulDataLoader`, which keeps a position of its own."""

import json

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from aligner_data import (
    ConfigError,
    MegatronPretrainingRandomSampler,
    ResumeError,
    Topology,
    build_dataloader,
    distribute,
)
from tests.modules import module, plain

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")

ROWS, STEP_SIZE, STEPS = range(16), 4, 4
CFG = {"model": {"seed": 1, "data": {"num_workers": 0}}}
SAMPLERS = {
    "bare": lambda position: MegatronPretrainingRandomSampler(len(ROWS), position, 2, STEP_SIZE, 1, 2),
    "nemo": lambda position: (
        build_dataloader(CFG, ROWS, position, 2, STEP_SIZE, order="nemo", topology=Topology(1, 2)).batch_sampler
    ),
    "distribute": lambda position: (
        distribute(DataLoader(ROWS, 2, shuffle=True), consumed_samples=position, topology=Topology(1, 2)).batch_sampler
    ),
}


def stateful(sampler, saved=None, **settings):
    loader = StatefulDataLoader(ROWS, batch_sampler=sampler, collate_fn=list, **settings)
    if saved:
        loader.load_state_dict(saved)
    return loader


def state_after(loader, steps):
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    return loader.state_dict()


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
def test_a_trainer_that_restores_both_its_count_and_the_loaders_state_skips_once(make):
    for first in (0, 1, STEPS + 1):
        for taken in range(STEPS - first % STEPS + 1):
            consumed = (first + taken) * STEP_SIZE
            for start in (first * STEP_SIZE, (first * STEP_SIZE).__int__):
                saved = json.loads(json.dumps(state_after(stateful(make(start)), taken)))
                for position in (consumed, consumed.__int__):
                    assert list(stateful(make(position), saved)) == list(make(consumed))


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("start", [0, 4, 16])
def test_a_trainer_that_restores_only_the_loaders_state_goes_on_however_often_it_resumes(make, start):
    saved = None
    for taken in range(1, 4):
        saved = state_after(stateful(make(start), saved), 1)
        assert list(stateful(make(start), saved)) == list(make(start))[taken:]


def test_batches_that_workers_fetched_ahead_are_not_skipped():
    make = SAMPLERS["bare"]
    saved = state_after(stateful(make(lambda: 16), num_workers=1), 1)
    assert list(stateful(make(lambda: 20), saved, num_workers=1)) == list(make(20))


def test_a_count_of_batches_from_other_ranks_is_refused():
    saved = state_after(stateful(SAMPLERS["bare"](4)), 1)
    alone = MegatronPretrainingRandomSampler(len(ROWS), 8, 2, STEP_SIZE, 0, 1)
    with pytest.raises(ResumeError, match=r"data_parallel_size=2, and .*Cursor"):
        list(stateful(alone, saved))


def test_distribute_refuses_a_loader_that_keeps_its_own_position():
    with pytest.raises(ConfigError, match="Cursor"):
        distribute(StatefulDataLoader(ROWS))


def test_a_data_module_s_sampler_skips_once_too_and_refuses_a_count_of_other_steps():
    def wrapped(data, state, saved=None):
        ours = data.train_dataloader(state)
        loader = StatefulDataLoader(ours.dataset, batch_sampler=ours.batch_sampler, collate_fn=ours.collate_fn)
        if saved:
            loader.load_state_dict(saved)
        return loader

    data = module(20)
    saved, later = state_after(wrapped(data, data.initial_state()), 2), data.skip(data.initial_state(), 2)
    for state in (later, data.initial_state()):
        assert plain(list(wrapped(data, state, saved))) == plain(list(data.train_dataloader(later)))
    smaller = module(20, global_batch_size=2)
    with pytest.raises(ResumeError, match="Cursor"):
        list(wrapped(smaller, smaller.restore(later.to_dict()), saved))
