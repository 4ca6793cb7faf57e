"""The seeds of a DataLoader's workers, as a function of the position."""

import torch

from aligner_data.order.permutation import hash_at, stream_key


def worker_generator(seed: int, rank: int, position: int) -> torch.Generator:
    """The `generator` to give a DataLoader before each `iter()`, which draws its workers' seeds from it.

    Without one, a DataLoader moves the global generator. With a kept one, the seeds follow the count of iterations.
    """
    return torch.Generator().manual_seed(hash_at(stream_key("workers", seed, str(rank)), position))
