import random
import tracemalloc
from collections import namedtuple
from fractions import Fraction

import numpy as np
import pytest

from aligner_data.order.course import Mix
from aligner_data.order.source import SourceState
from aligner_data.order.stream import Stream
from tests.order.model import index_of, source_of, tree_of

Share = namedtuple("Share", "name size share")


def stream_of(mix, **keys):
    sources = {each.name: SourceState(each.size, "") for each in mix}
    return Stream(Mix(sources, {each.name: each.share for each in mix}), indexed=list(sources), **keys)


def mix_of(sizes, weights):
    weights = [Fraction(str(weight)) for weight in weights]
    pairs = enumerate(zip(sizes, weights, strict=True))
    return tuple(Share(f"s{number:03}", size, weight / sum(weights)) for number, (size, weight) in pairs)


def drawn_mix(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 5, 40, 1500]) for _ in range(rng.randint(1, 9))]
    return mix_of(sizes, [rng.choice([1, 1, 2, 3, 0.1, rng.random() + 0.01]) for _ in sizes])


def sources_of(mix, indices):
    return np.cumsum([source.size for source in mix]).searchsorted(indices, side="right")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_a_source_stays_within_two_of_its_share_and_blocks_do_not_matter(seed):
    mix = drawn_mix(seed)
    blend = stream_of(mix, seed=seed, shuffle=True)
    for start in (0, 10**12 + seed):
        indices = blend.indices(start, 400)
        assert indices.tolist() == [index for at in range(0, 400, 25) for index in blend.indices(start + at, 25)]
        before = blend.counts(start)
        for number, source in enumerate(mix):
            counts = before[source.name] + np.cumsum(sources_of(mix, indices) == number)
            assert counts[-1] == blend.counts(start + 400)[source.name]
            assert max(abs(int(count) - source.share * (start + at)) for at, count in enumerate(counts, 1)) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_the_inverse_finds_exactly_the_draws_of_a_sample(seed):
    mix = drawn_mix(seed)
    blend, start = stream_of(mix, seed=seed, shuffle=seed % 3 > 0), seed * 10**9
    indices = blend.indices(start, 300)
    for index in set(indices[:6].tolist()):
        number = int(sources_of(mix, index))
        within = index - sum(source.size for source in mix[:number])
        found = blend.draws_of(mix[number].name, within, start, start + 300)
        assert [draw - start for draw in found] == np.flatnonzero(indices == index).tolist()


def test_default_weights_give_each_row_once_an_epoch_across_blocks():
    sizes = [1, 3, 1024, 9000, 12_345]
    blend = stream_of(mix_of(sizes, sizes), seed=1, shuffle=True)
    for epoch in (0, 7):
        assert sorted(blend.indices(epoch * sum(sizes), sum(sizes)).tolist()) == list(range(sum(sizes)))


def test_a_hundred_sources_far_into_a_run_need_no_table():
    tracemalloc.start()
    indices = stream_of(mix_of([10**9] * 100, range(1, 101)), seed=0, shuffle=True).indices(10**12, 512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(indices.tolist())) == 512
    assert peak < 2**20


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_draws_are_those_of_the_documented_order(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 5, 1025, 70_000, 10**12]) for _ in range(rng.randint(1, 6))]
    mix = mix_of(sizes, [rng.choice([1, 1, 3, 5, 2**45 - 1 if seed % 4 == 0 else 2]) for _ in sizes])
    tree = tree_of({source.name: source.share for source in mix}, seed)
    firsts = {source.name: (source.size, sum(sizes[:number])) for number, source in enumerate(mix)}
    for start, count in [(0, 1), (rng.randrange(99), 30), (rng.randrange(2**61), 70_000)]:
        indices = stream_of(mix, seed=seed, shuffle=True).indices(start, count)
        for place in rng.sample(range(count), min(count, 150)):
            name, draw = source_of(tree, start + place)
            size, first = firsts[name]
            assert indices[place] == first + index_of(name, size, draw, seed)
