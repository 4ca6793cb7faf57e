"""Dealing a step's samples to ranks and micro-batches. Every rank works out the same deal on its own."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import TypeVar

import numpy as np

from aligner_data.batching.grouping import stable_order

# A micro-batch is a list of places in the step. A place past the step's last real sample is filler.
MicroBatch = list[int]
Item = TypeVar("Item")

_WORTH_A_ROUND = 64  # for fewer items, a heap is faster than numpy


def deal_in_order(*, size: int, ranks: int, micro_batch_size: int) -> np.ndarray:
    """The places, as [rank, micro-batch, sample]. Micro-batch j of the step goes to rank j mod `ranks`."""
    return np.arange(size).reshape(-1, ranks, micro_batch_size).swapaxes(0, 1)


def deal_by_length(lengths: np.ndarray, *, size: int, ranks: int, micro_batch_size: int) -> np.ndarray:
    """The places, as [rank, micro-batch, sample]. Like lengths share a micro-batch, and ranks cost about the same."""
    costs = np.zeros(size, np.int64)
    costs[: len(lengths)] = lengths
    places = _longest_first(costs)
    if ranks > 1:
        # With one micro-batch a rank, the longest sample sets the step's time whoever is beside it. So single samples
        # are dealt, which evens the ranks' tokens. Otherwise whole micro-batches are, which leaves the least padding.
        bundles = places.reshape(-1, micro_batch_size if size > ranks * micro_batch_size else 1)
        owners = _share_out(costs[bundles[:, 0]], ranks, most=len(bundles) // ranks)
        places = bundles.take(stable_order(owners), axis=0)
    return places.reshape(ranks, -1, micro_batch_size)


def deal_unequally(widths: np.ndarray, *, count: int, ranks: int) -> list[list[MicroBatch]]:
    """`count` padded micro-batches that cost about the same, as many for each rank. Only an empty one has filler."""
    order = _longest_first(widths)
    places, falling = order.tolist(), widths[order].tolist()
    runs = sorted(_cut_by_cost(falling, count))
    missing = count - len(runs)
    micro_batches = [places[start:stop] for _, start, stop in runs] + [[len(places)]] * missing
    return _deal_whole(micro_batches, [-cost for cost, _, _ in runs] + [0] * missing, ranks)


def deal_packed(
    lengths: np.ndarray, *, ranks: int, capacity: int, balance: bool, multiple_of: int = 1
) -> list[list[MicroBatch]]:
    """Each rank's micro-batches of at most `capacity` tokens. All get as many, a multiple of `multiple_of`."""
    costs, order = lengths.tolist(), _longest_first(lengths) if balance else np.arange(len(lengths))
    owners = _share_out(lengths[order], ranks, most=len(costs)) if balance else order % ranks
    packs = [_best_fit(places, costs, capacity) for places in _hands(order.tolist(), owners.tolist(), ranks)]
    most = -(-max(map(len, packs)) // multiple_of) * multiple_of
    return [_spread(own, most, filler=len(costs)) for own in packs]


def deal_packs(lengths: np.ndarray, *, count: int, ranks: int, capacity: int, balance: bool) -> list[list[MicroBatch]]:
    """`count` packs, as many for each rank. What a pack holds does not depend on the ranks."""
    costs = [*lengths.tolist(), 0]
    packs = _spread(_best_fit(_longest_first(lengths).tolist(), costs, capacity), count, filler=len(lengths))
    if not balance:
        return [packs[rank::ranks] for rank in range(ranks)]
    return _deal_whole(packs, [sum(map(costs.__getitem__, pack)) for pack in packs], ranks)


def _spread(packs: list[MicroBatch], count: int, *, filler: int) -> list[MicroBatch]:
    """Make up `count` packs, with a sample from the one that has most or, when none has two, with filler."""
    while len(packs) < count:
        fullest = max(packs, key=len, default=[])
        packs.append([fullest.pop()] if len(fullest) > 1 else [filler])
    return packs


def _deal_whole(micro_batches: list[MicroBatch], costs: list[int], ranks: int) -> list[list[MicroBatch]]:
    if ranks == 1:
        return [micro_batches]
    order = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    owners = _one_by_one([costs[number] * ranks for number in order], [*range(ranks)], [len(costs) // ranks] * ranks)
    return _hands([micro_batches[number] for number in order], owners, ranks)


def _hands(items: list[Item], owners: list[int], ranks: int) -> list[list[Item]]:
    hands: list[list[Item]] = [[] for _ in range(ranks)]
    for item, rank in zip(items, owners, strict=True):
        hands[rank].append(item)
    return hands


def _cut_by_cost(widths: list[int], count: int) -> list[tuple[int, int, int]]:
    """Cut falling widths into `count` runs, so that the costliest costs least. Each is (-slots, start, stop)."""
    samples = len(widths)

    def starts_under(cap: int) -> list[int]:
        starts, start = [], 0
        while start < samples:
            starts.append(start)
            start += cap // widths[start]
        return starts

    def run(start: int, stop: int) -> tuple[int, int, int]:
        return (start - stop) * widths[start], start, stop

    # Equal micro-batches keep to the last of these caps, so no unequal one is larger than their largest.
    caps = range(max(widths[0], sum(widths) // count), widths[0] * -(-samples // count) + 1)
    if len(starts := starts_under(caps[0])) > count:  # the least will do in most steps that have a very long sample
        starts = starts_under(caps[bisect_left(caps, True, key=lambda cap: len(starts_under(cap)) <= count)])
    runs = sorted(starmap(run, pairwise([*starts, samples])))
    singles: list[tuple[int, int, int]] = []
    while runs and len(runs) + len(singles) < count:
        _, start, stop = costliest = heapq.heappop(runs)
        if stop - start == 1:
            singles.append(costliest)
            continue
        # Split it where that saves the most padding, or else in the middle.
        savings = [(widths[start] - widths[at]) * (stop - at) for at in range(start, stop)]
        cut = start + savings.index(max(savings)) if any(savings) else (start + stop) // 2
        heapq.heappush(runs, run(start, cut))
        heapq.heappush(runs, run(cut, stop))
    return runs + singles


def _longest_first(lengths: np.ndarray) -> np.ndarray:
    return stable_order(lengths.max() - lengths)


def _share_out(costs: np.ndarray, ranks: int, *, most: int) -> np.ndarray:
    """The rank of each item. Each, costliest first, goes to the least loaded rank that holds fewer than `most`."""
    # A key is load * ranks + rank, so that the least key is the least loaded rank, and the first of equals.
    keys, room, owners, done = np.arange(ranks), np.full(ranks, most), np.empty(len(costs), np.intp), 0
    steps, dealt = costs * ranks, ranks
    while min(dealt, len(costs) - done) >= _WORTH_A_ROUND:
        # A round gives an item to each rank in turn, up to the first rank that would not be the least loaded by then.
        raised = keys[: len(costs) - done] + steps[done : done + len(keys)]
        overtaken = np.flatnonzero(np.minimum.accumulate(raised)[:-1] < keys[1 : len(raised)])
        dealt = int(overtaken[0]) + 1 if len(overtaken) else len(raised)
        owners[done : done + dealt] = keys[:dealt] % ranks
        room[owners[done : done + dealt]] -= 1
        keys[:dealt], done = raised[:dealt], done + dealt
        keys = np.sort(keys[room[keys % ranks] > 0])
    owners[done:] = _one_by_one(steps[done:].tolist(), keys.tolist(), room.tolist())
    return owners


def _one_by_one(steps: list[int], keys: list[int], room: list[int]) -> list[int]:
    """`_share_out` with a heap of its keys. `steps` are the costs times the number of ranks."""
    owners = []
    for step in steps:
        rank = keys[0] % len(room)
        owners.append(rank)
        room[rank] -= 1
        if room[rank]:
            heapq.heapreplace(keys, keys[0] + step)
        else:
            heapq.heappop(keys)
    return owners


def _best_fit(places: Sequence[int], lengths: Sequence[int], capacity: int) -> list[MicroBatch]:
    """Put each sample in the fullest micro-batch that has room for it, or else in a new one."""
    packs: list[MicroBatch] = []
    rooms: list[tuple[int, int]] = []  # (room left, number of the pack), ascending
    for place in places:
        tightest = bisect_left(rooms, (lengths[place], 0))
        if tightest < len(rooms):
            room, number = rooms.pop(tightest)
        else:
            room, number = capacity, len(packs)
            packs.append([])
        packs[number].append(place)
        insort(rooms, (room - lengths[place], number))
    return packs
