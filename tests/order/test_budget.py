"""The rule that says how many samples fit a step, against a plain reading of docs/formats.md."""

import random

import numpy as np

from aligner_data.order.budget import TokenBudget


def fits(costs, packs, capacity):
    rooms = [capacity] * packs
    for cost in sorted(costs, reverse=True):
        if max(rooms) < cost:
            return False
        rooms[rooms.index(min(room for room in rooms if room >= cost))] -= cost
    return True


def taken(costs, packs, capacity):
    most = max(count for count in range(len(costs) + 1) if sum(costs[:count]) <= packs * capacity)
    tried = [most, *(max(1, most - 2**power) for power in range(20))]
    place = next(place for place, count in enumerate(tried) if fits(costs[:count], packs, capacity))
    low, high = tried[place], tried[max(0, place - 1)]
    while high - low > 1:
        if fits(costs[: (middle := (low + high) // 2)], packs, capacity):
            low = middle
        else:
            high = middle
    return low


def test_steps_are_cut_as_the_manual_says():
    rng = random.Random(0)
    for _ in range(60):
        packs, capacity, overrun = rng.choice([1, 2, 5, 40]), rng.choice([20, 100]), rng.random() < 0.5
        least, most = rng.choice([(2, capacity), (2, 9), (capacity // 4, capacity // 2 + 2)])
        draws = rng.randint(1, 400)
        costs = [rng.randint(least, most) for _ in range(2500 if overrun else draws)]
        expected, done = [], 0
        while done < draws:
            expected.append(taken(costs[done : done + packs * capacity // least + 1], packs, capacity))
            done += expected[-1]
        steps = TokenBudget(packs, capacity).cut(
            lambda first, count: np.arange(first, first + count),
            lambda indices: np.take(costs, indices, mode="wrap")[:, None],  # noqa: B023
            draws,
            overrun=overrun,
        )
        steps = list(steps)
        assert [len(step) for step in steps] == expected
        assert np.concatenate(steps).tolist() == list(range(done))
