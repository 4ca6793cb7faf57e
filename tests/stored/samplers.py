"""The samplers whose `StatefulDataLoader` states are stored."""

from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from aligner_data import MegatronPretrainingRandomSampler, Topology, build_dataloader, distribute

ROWS = range(22)
CFG = {"model": {"seed": 1, "data": {"num_workers": 0}}}
SAMPLERS = {
    "bare": lambda position: MegatronPretrainingRandomSampler(len(ROWS), position, 2, 4, 1, 2),
    "nemo": lambda position: (
        build_dataloader(CFG, ROWS, position, 2, 4, order="nemo", topology=Topology(1, 2)).batch_sampler
    ),
    "distribute": lambda position: (
        distribute(DataLoader(ROWS, 2, shuffle=True), consumed_samples=position, topology=Topology(1, 2)).batch_sampler
    ),
}


def stateful(sampler):
    return StatefulDataLoader(ROWS, batch_sampler=sampler, collate_fn=list)


def stateful_steps(data, state):
    ours = data.train_dataloader(state)
    return StatefulDataLoader(ours.dataset, batch_sampler=ours.batch_sampler, collate_fn=ours.collate_fn)
