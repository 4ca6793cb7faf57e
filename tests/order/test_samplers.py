import random
import tracemalloc

import pytest
import torch

from aligner_data import (
    ConfigError,
    MegatronPretrainingBatchSampler,
    MegatronPretrainingRandomBatchSampler,
    MegatronPretrainingRandomSampler,
    MegatronPretrainingSampler,
)
from tests.modules import module, train

RANDOM = [MegatronPretrainingRandomBatchSampler, MegatronPretrainingRandomSampler]
ALL = [*RANDOM, MegatronPretrainingBatchSampler, MegatronPretrainingSampler]


def sampler(total, consumed, size=4, micro=1, rank=0, ranks=1, kind=MegatronPretrainingRandomBatchSampler, **options):
    return kind(total, consumed, micro, size, rank, ranks, **options)


def flat(lists):
    return [index for each in lists for index in each]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("drop_last, pad", [(True, False), (False, True), (False, False)])
def test_ranks_share_each_step_and_a_resume_gives_the_rest(kind, drop_last, pad):
    rng = random.Random(f"{kind.__name__}{drop_last}{pad}")
    for _ in range(40):
        micro, ranks = rng.randint(1, 3), rng.randint(1, 4)
        size = micro * ranks * rng.randint(1, 3)
        total = rng.choice([rng.randint(size if drop_last else 1, 70), 1100])
        used = total - total % size if drop_last else total
        epoch, done = rng.randint(0, 3), rng.randrange(0, used, size)
        options = {"kind": kind, "drop_last": drop_last, "pad_samples_to_global_batch_size": pad}
        stream = [index for index in flat(sampler(total, epoch * used, size, **options)) if index >= 0]
        assert len(set(stream)) == len(stream) == used

        by_rank = [sampler(total, epoch * used + done, size, micro, rank, ranks, **options) for rank in range(ranks)]
        lists = [list(each) for each in by_rank]
        assert {len(each) for each in by_rank + lists} == {len(lists[0])}
        for rank, own in enumerate(lists):
            assert all(own)
            expected = [index for place, index in enumerate(stream[done:]) if place // micro % ranks == rank]
            assert [index for index in flat(own) if index != -1] == expected
            if drop_last or pad:
                assert {len(each) for each in own} == {size // ranks if "Batch" in kind.__name__ else micro}


def test_a_bare_sampler_and_a_module_read_the_same_stream():
    steps, _ = train(module(22, seed=9, last_batch="drop"), 10)
    assert [[each.row for each in step] for step in steps] == [*sampler(22, 0, seed=9), *sampler(22, 20, seed=9)]


def test_one_sampler_serves_three_epochs_when_its_position_is_a_function():
    consumed, epochs = 8, []
    kept = sampler(12, lambda: consumed)
    for _ in range(3):
        assert len(kept) == 3
        epochs.append(list(kept))
        consumed += 4 * len(epochs[-1])
    assert [len(each) for each in epochs] == [1, 3, 3]
    assert epochs[1] != epochs[2]
    assert kept.consumed_samples == 36


def test_the_function_is_read_when_an_iteration_starts_and_not_before():
    calls = []
    kept = sampler(12, lambda: calls.append(0) or 4)
    assert (len(kept), calls) == (3, [])
    iterator = iter(kept)
    assert calls == [0]
    assert (len(list(iterator)), calls) == (2, [0])


@pytest.mark.parametrize("consumed", [2**24 + 1, 2**40])
def test_large_counts_are_exact(consumed):
    assert next(iter(sampler(2**41, consumed, 1, kind=MegatronPretrainingSampler))) == [consumed]
    earlier = iter(sampler(2**41, consumed - 1, 1))
    next(earlier)
    assert next(earlier) == next(iter(sampler(2**41, consumed, 1)))


def test_the_first_batch_of_a_trillion_samples_needs_little_memory():
    tracemalloc.start()
    first = next(iter(sampler(10**12, 9 * 10**11, 512, 4, 3, 8)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(first)) == 64
    assert peak < 2**20


def test_seed_and_epoch_do_not_add_up():
    one, other = flat(sampler(400, 400, seed=1)), flat(sampler(400, 0, seed=2))
    assert sum(a == b for a, b in zip(one, other, strict=True)) < 8


def test_drop_loses_other_rows_each_epoch():
    assert {index for epoch in range(50) for index in flat(sampler(10, 8 * epoch))} == set(range(10))


def test_iterating_changes_nothing():
    kept, before = sampler(40, 16), (torch.get_rng_state().tolist(), random.getstate())
    assert [len(kept) for _ in kept] == [6] * 6
    assert list(kept) == list(kept)
    assert (torch.get_rng_state().tolist(), random.getstate()) == before


@pytest.mark.parametrize("name", ["consumed_samples", "total_samples", "seed", "drop_last"])
def test_attributes_are_read_only(name):
    with pytest.raises(AttributeError, match="function"):
        setattr(sampler(12, 0), name, 4)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"total": 12, "consumed": 5}, "Use 4 or 8"),
        ({"total": 3, "consumed": 0, "size": 8}, "would drop everything"),
        ({"total": 999, "consumed": 0, "size": 100, "micro": 4, "ranks": 8}, "Use 96 or 128"),
        ({"total": 12, "consumed": -4}, "Use 0 or more"),
        ({"total": 12, "consumed": 4.0}, "not a whole number"),
        ({"total": 0, "consumed": 0}, "total_samples=0"),
        ({"total": 12, "consumed": 0, "rank": 2, "ranks": 2}, "Use 0 to 1"),
        ({"total": 12, "consumed": 0, "order": "NeMo "}, "unknown"),
    ],
)
def test_impossible_arguments_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        sampler(**arguments)
