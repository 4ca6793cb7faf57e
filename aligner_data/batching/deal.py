"""Dealing a step's samples to ranks and micro-batches. Every rank works out the same deal on its own."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence

# A micro-batch is a list of places in the step. A place past the step's last real sample is filler.
MicroBatch = list[int]


def deal_in_order(*, size: int, ranks: int, micro_batch_size: int) -> list[list[MicroBatch]]:
    """Each rank's micro-batches: number j of the step goes to rank j mod `ranks`."""
    micro_batches = _cut(range(size), micro_batch_size)
    return [micro_batches[rank::ranks] for rank in range(ranks)]


def deal_by_length(lengths: Sequence[int], *, size: int, ranks: int, micro_batch_size: int) -> list[list[MicroBatch]]:
    """Each rank's micro-batches, which hold samples of like length and cost the ranks about the same."""
    lengths = [*lengths, *[0] * (size - len(lengths))]
    # With one micro-batch a rank, the longest sample sets the step's time whoever is beside it. So single samples
    # are dealt, which evens the ranks' tokens. Otherwise whole micro-batches are, which leaves the least padding.
    bundles = _cut(_longest_first(lengths), micro_batch_size if size > ranks * micro_batch_size else 1)
    hands = _share_out([lengths[bundle[0]] for bundle in bundles], ranks, most=len(bundles) // ranks)
    places = ([place for number in hand for place in bundles[number]] for hand in hands)
    return [[sorted(micro_batch) for micro_batch in _cut(each, micro_batch_size)] for each in places]


def deal_packed(lengths: Sequence[int], *, ranks: int, capacity: int, balance: bool) -> list[list[MicroBatch]]:
    """Each rank's micro-batches of at most `capacity` tokens. All ranks get the same number of them."""
    order = _longest_first(lengths) if balance else list(range(len(lengths)))
    if balance:
        hands = _share_out([lengths[place] for place in order], ranks, most=len(order))
    else:
        hands = [order[rank::ranks] for rank in range(ranks)]
    packs = [_best_fit([order[number] for number in hand], lengths, capacity) for hand in hands]
    most = max(map(len, packs))
    for own in packs:
        while len(own) < most:
            fullest = max(own, key=len, default=[])
            own.append([fullest.pop()] if len(fullest) > 1 else [len(lengths)])
    return [[sorted(micro_batch) for micro_batch in own] for own in packs]


def _cut(places: Sequence[int], size: int) -> list[MicroBatch]:
    return [list(places[first : first + size]) for first in range(0, len(places), size)]


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)


def _share_out(costs: Sequence[int], ranks: int, *, most: int) -> list[list[int]]:
    """Give each item, dearest first, to the rank with the least so far that holds fewer than `most`."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for number, cost in enumerate(costs):
        load, rank = heapq.heappop(loads)
        hands[rank].append(number)
        if len(hands[rank]) < most:
            heapq.heappush(loads, (load + cost, rank))
    return hands


def _best_fit(places: Sequence[int], lengths: Sequence[int], capacity: int) -> list[MicroBatch]:
    """Put each sample in the fullest micro-batch that has room for it."""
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
