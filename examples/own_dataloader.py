"""Shard and resume a DataLoader of your own with `distribute`.

One process plays both ranks here. Under torchrun, start the process group and leave out `topology`.
"""

from torch.utils.data import DataLoader, WeightedRandomSampler

from aligner_data import Topology, distribute

ROWS, LAST_STEP = 22, 8


def train(rank: int, step: int) -> list[list[int]]:
    """The batches of one rank, from `step` to the end of the run."""
    sampler = WeightedRandomSampler([3 if row < 5 else 1 for row in range(ROWS)], num_samples=ROWS)
    loader = distribute(
        DataLoader(range(ROWS), batch_size=4, sampler=sampler),
        # A function, since this loop keeps its loader: each epoch starts wherever the run then stands.
        consumed_samples=lambda: loader.consumed_samples_after(step),
        seed=1234,
        topology=Topology(dp_rank=rank, dp_size=2),
    )
    batches = []
    while step < LAST_STEP:
        for batch in loader:
            batches.append(batch.tolist())
            step += 1  # all that a checkpoint needs to hold
            if step == LAST_STEP:
                break
    return batches


def main() -> None:
    for rank in range(2):
        unbroken, resumed = train(rank, step=0), train(rank, step=4)
        print(f"rank {rank}, steps 5 to {LAST_STEP}: {resumed}")
        if resumed != unbroken[4:]:
            raise SystemExit("The resumed run saw other batches.")
    print("The resumed run saw the batches of the unbroken run.")


if __name__ == "__main__":
    main()
