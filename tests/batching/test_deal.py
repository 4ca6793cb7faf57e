import random

import numpy as np
import pytest

from aligner_data.batching.deal import deal_by_length, deal_packed
from tests.modules import module
from tests.real_data import SMOLLM, real_file


def places_in(deal):
    return sorted(place for hand in deal for micro_batch in hand for place in micro_batch)


def test_every_deal_gives_each_sample_once_and_each_rank_as_many_micro_batches():
    rng = random.Random(0)
    for _ in range(300):
        ranks, micro, rounds = rng.randint(1, 5), rng.randint(1, 4), rng.randint(1, 3)
        size = ranks * micro * rounds
        lengths = [rng.randint(2, 50) for _ in range(rng.choice([size, rng.randint(1, size)]))]
        deal = deal_by_length(np.array(lengths), size=size, ranks=ranks, micro_batch_size=micro)
        assert places_in(deal) == list(range(size))
        assert [[len(each) for each in hand] for hand in deal] == [[micro] * rounds] * ranks

        multiple, balance = rng.randint(1, 4), rng.random() < 0.5
        deal = deal_packed(np.array(lengths), ranks=ranks, capacity=60, balance=balance, multiple_of=multiple)
        assert len(deal[0]) % multiple == 0
        assert [place for place in places_in(deal) if place < len(lengths)] == list(range(len(lengths)))
        assert len({len(hand) for hand in deal}) == 1
        assert all(0 < sum([*lengths, 2][place] for place in each) <= 60 for hand in deal for each in hand)


@pytest.mark.slow
def test_many_ranks_get_what_dealing_one_sample_at_a_time_gives_them():
    rng = random.Random(1)
    for _ in range(20):
        ranks, each = rng.randint(64, 150), rng.randint(2, 6)
        real = rng.choice([ranks * each, rng.randint(1, ranks * each)])
        lengths = [int(rng.lognormvariate(3, rng.choice([0.1, 2]))) + 2 for _ in range(real)]
        costs, loads, expected = [*lengths, *[0] * (ranks * each - real)], [0] * ranks, [[] for _ in range(ranks)]
        for place in sorted(range(len(costs)), key=lambda place: -costs[place]):
            rank = min((rank for rank in range(ranks) if len(expected[rank]) < each), key=loads.__getitem__)
            expected[rank].append(place)
            loads[rank] += costs[place]
        deal = deal_by_length(np.array(lengths), size=len(costs), ranks=ranks, micro_batch_size=1)
        assert deal[:, :, 0].tolist() == expected


def test_like_lengths_share_a_micro_batch_and_long_ones_go_with_short_ones():
    lengths = np.array([90, 10, 40, 60, 11, 91, 61, 41])
    assert np.sort(deal_by_length(lengths, size=8, ranks=2, micro_batch_size=2)).tolist() == [
        [[0, 5], [1, 4]],
        [[3, 6], [2, 7]],
    ]


@pytest.mark.download
def test_packed_ranks_get_nearly_equal_tokens_of_real_chats():
    options = {"train": str(real_file("lf_kto_en_demo.json")), "tokenizer": SMOLLM, "max_length": 8192}
    options |= {"ignore": ["label"], "global_batch_size": 128, "pack_to": 8192}
    modules = [module(rank=rank, ranks=8, **options) for rank in range(8)]
    *whole_steps, _ = zip(*(data.train_dataloader(data.initial_state()) for data in modules), strict=True)
    for step in whole_steps:
        loads = [sum(micro_batch["input_ids"].numel() for micro_batch in batch.micro_batches) for batch in step]
        assert max(loads) <= 1.02 * sum(loads) / 8
