from itertools import groupby

import numpy as np
import pytest

from aligner_data.order.permutation import Draws, hash_at, hashes_at, permute, shuffle_ranges, slots_of, stream_key


def test_the_hash_is_splitmix64():
    # The first outputs of the reference generator for the seed 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [hash_at(1234567, index) for index in range(3)] == expected
    assert hashes_at(1234567, np.arange(3)).tolist() == expected


@pytest.mark.parametrize("size", [1, 2, 7, 1024, 1025, 1057, 4096, 10_007])
def test_every_value_appears_once_and_the_inverse_finds_it(size):
    values = permute(99, size, np.arange(size))
    assert sorted(values.tolist()) == list(range(size))
    assert slots_of(99, size, values).tolist() == list(range(size))


@pytest.mark.parametrize("size", [2048, 2117, 10_007, 10**8])
def test_many_slots_at_once_get_what_a_few_at_a_time_get(size):
    slots = np.arange(min(size, 20_000))
    few_at_a_time = np.concatenate([permute(3, size, each) for each in np.array_split(slots, 20)])
    assert permute(3, size, slots).tolist() == few_at_a_time.tolist()


def test_a_huge_permutation_inverts():
    size, slots = 10**15 + 7, np.array([0, 1, 10**15])
    assert slots_of(5, size, permute(5, size, slots)).tolist() == slots.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("size", [6, 2000])
def test_a_slot_takes_each_part_of_the_range_equally_often(size):
    firsts = [int(permute(stream_key("test", seed), size, np.array([0]))[0]) * 6 // size for seed in range(1800)]
    counts = np.bincount(firsts, minlength=6)
    assert ((counts - 300) ** 2 / 300).sum() < 20.5  # chi-squared with 5 degrees of freedom, p = 0.001


def test_sources_shuffled_together_get_what_each_gets_alone():
    sizes = [3, 1024, 1030, 5000, 10**12, *range(2000, 2006)]
    sources = [Draws(size, size, range(size - 2, size + 1500)) for size in sizes]
    sources += [Draws(1, 1030, range(1030)), Draws(2, 20_000, range(5, 21_000))]
    alone = []
    for key, size, draws in sources:
        for number, of_pass in groupby(draws, lambda draw, size=size: draw // size):
            alone += permute(hash_at(key, number), size, np.array([*of_pass]) % size).tolist()
    assert shuffle_ranges(sources).tolist() == alone
