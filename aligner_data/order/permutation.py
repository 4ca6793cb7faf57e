"""Seeded permutations that give any one slot in constant time and memory.

This arithmetic is a stored format: changing a constant changes what every saved run trains on next.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

ORDER_VERSION = 1
LARGEST_BLOCK = 8192  # draws computed at once: enough to hide numpy's cost a call, and they fit the CPU's cache

_MASK = 2**64 - 1
_GAMMA, _FIRST_MIX, _SECOND_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_LARGEST_SORTED = 1024  # a Feistel network is biased at small sizes, so those sort hashes instead
_FEWEST_ALONE = 2048  # so many slots of one permutation repay a trip through the network of their own
_SLOTS_PER_TABLE_ENTRY = 8  # with fewer, building the tables costs more than it saves
_ROUNDS = np.arange(6, dtype=np.uint64)[:, None]  # four rounds are measurably biased
# numpy converts a Python int on every use, which costs as much as the operation on a short array.
_U1, _U27, _U30, _U31, _U32, _U_GAMMA, _U_FIRST_MIX, _U_SECOND_MIX = (
    np.array(value, np.uint64) for value in (1, 27, 30, 31, 32, _GAMMA, _FIRST_MIX, _SECOND_MIX)
)
_U_HIGH_BITS = np.array(2**64 - _LARGEST_SORTED, np.uint64)


class Draws(NamedTuple):
    """Successive draws of one source. Draw d is slot d mod size of pass d div size, and each pass is shuffled anew."""

    key: int
    size: int
    draws: range


class _Piece(NamedTuple):
    """Successive slots of one permutation that is too large to sort, and where their values go."""

    key: int
    size: int
    first_slot: int
    out: np.ndarray


def stream_key(purpose: str, seed: int, name: str = "") -> int:
    """A 64-bit key. Keys that differ in any part give unrelated orders."""
    text = json.dumps([1, purpose, seed, name])  # not ORDER_VERSION: a later order must leave these keys as they are
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def source_key(seed: int, name: str) -> int:
    """The key from which each pass over a source gets its own."""
    return stream_key("source", seed, name)


def hash_at(key: int, index: int) -> int:
    """Output number `index` of splitmix64 seeded with `key`."""
    z = (key + (index + 1) * _GAMMA) & _MASK
    z = ((z ^ (z >> 30)) * _FIRST_MIX) & _MASK
    z = ((z ^ (z >> 27)) * _SECOND_MIX) & _MASK
    return z ^ (z >> 31)


def hashes_at(keys: int | np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`hash_at` over arrays, which broadcast."""
    z = (indices.astype(np.uint64, copy=False) + _U1) * _U_GAMMA + np.asarray(keys, np.uint64)
    z = (z ^ (z >> _U30)) * _U_FIRST_MIX
    z = (z ^ (z >> _U27)) * _U_SECOND_MIX
    return z ^ (z >> _U31)


def permute(key: int, size: int, slots: np.ndarray) -> np.ndarray:
    """The values at `slots` of the permutation of range(size) that `key` names."""
    if size <= _LARGEST_SORTED:
        return _sorted_hashes(key, size)[slots]
    if len(slots) >= max(_FEWEST_ALONE, _SLOTS_PER_TABLE_ENTRY * _grid(size)[0]):
        return _feistel_by_tables(key, size, slots.astype(np.int64, copy=False))
    network = _networks([key], [size])
    return _in_blocks(lambda block: _feistel(network, block), slots)


def slots_of(key: int, size: int, values: np.ndarray) -> np.ndarray:
    """The inverse of `permute`."""
    if size <= _LARGEST_SORTED:
        return _sorted_hashes(key, size).argsort()[values]
    round_keys = hashes_at(key, _ROUNDS)

    def trip_back(cells: np.ndarray) -> np.ndarray:
        height, width = np.array(_grid(size), np.uint64)[:, None]
        left, right = divmod(cells.astype(np.uint64), width)
        for round_key in round_keys[::-1]:
            height, width = width, height
            difference = right - _scramble(left, round_key, height)
            left, right = np.minimum(difference, difference + height), left
        return (left * width + right).view(np.int64)

    return _walk_into(size, trip_back, values)


def shuffle_ranges(sources: Sequence[Draws]) -> np.ndarray:
    """The indices that each source's draws land on, source after source."""
    indices, done = np.empty(sum(len(source.draws) for source in sources), np.int64), 0
    short: list[_Piece] = []
    short_slots = 0
    for key, size, draws in sources:
        out, done = indices[done : done + len(draws)], done + len(draws)
        if size <= _LARGEST_SORTED:
            first, last = draws.start // size, (draws.stop - 1) // size
            keys = hash_at(key, first) if first == last else hashes_at(key, np.arange(first, last + 1)[:, None])
            out[:] = _sorted_hashes(keys, size).ravel()[draws.start % size :][: len(out)]
            continue
        for piece in _pieces(key, size, draws.start, out):
            if len(piece.out) >= _FEWEST_ALONE:
                piece.out[:] = permute(piece.key, size, np.arange(piece.first_slot, piece.first_slot + len(piece.out)))
                continue
            short.append(piece)
            if (short_slots := short_slots + len(piece.out)) >= LARGEST_BLOCK:
                _permute_together(short)
                short, short_slots = [], 0
    if short:
        _permute_together(short)
    return indices


def _pieces(key: int, size: int, draw: int, out: np.ndarray) -> Iterator[_Piece]:
    """Cut the draws from `draw` on, which fill `out`, at the end of each pass."""
    while len(out):
        pass_number, slot = divmod(draw, size)
        count = min(len(out), size - slot)
        yield _Piece(hash_at(key, pass_number), size, slot, out[:count])
        draw, out = draw + count, out[count:]


def _permute_together(pieces: Sequence[_Piece]) -> None:
    """Short pieces share one trip through the network, since numpy's cost is then mostly by the call."""
    keys, sizes, first_slots, outs = zip(*pieces, strict=True)
    counts = [len(out) for out in outs]
    starts = list(accumulate(counts, initial=0))
    shifts = [first_slot - start for first_slot, start in zip(first_slots, starts, strict=False)]
    networks, slots = _networks(keys, sizes), np.arange(starts[-1])
    if len(pieces) == 1:
        values = _feistel(networks, slots + shifts[0])
    else:
        values = _feistel(networks.repeat(counts, axis=1), slots + np.repeat(shifts, counts))
    for out, start in zip(outs, starts, strict=False):
        out[:] = values[start : start + len(out)]


def _in_blocks(function: Callable[[np.ndarray], np.ndarray], slots: np.ndarray) -> np.ndarray:
    if len(slots) <= LARGEST_BLOCK:
        return function(slots)
    values = np.empty(len(slots), np.int64)
    for at in range(0, len(slots), LARGEST_BLOCK):
        values[at : at + LARGEST_BLOCK] = function(slots[at : at + LARGEST_BLOCK])
    return values


def _sorted_hashes(keys: int | np.ndarray, size: int) -> np.ndarray:
    # With each index in the low bits of its hash, a plain sort does the work of argsort, several times as fast.
    indices = np.arange(size, dtype=np.uint64)
    tagged = hashes_at(keys, indices) & _U_HIGH_BITS | indices
    tagged.sort()
    return tagged.view(np.int64) & (_LARGEST_SORTED - 1)


def _grid(size: int) -> tuple[int, int]:
    """The height and width of the nearly square grid that just holds `size` cells."""
    height = math.isqrt(size - 1) + 1
    return height, -(-size // height)


def _networks(keys: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
    """A column for each permutation: its size, its grid's height and width, and the key of each round."""
    shapes = np.array([(size, *_grid(size)) for size in sizes], np.uint64).T
    return np.concatenate([shapes, hashes_at(np.array(keys, np.uint64), _ROUNDS)])


def _scramble(right: np.ndarray, round_key: np.ndarray, height: np.ndarray) -> np.ndarray:
    """The round function: a hash of `right`, scaled into range(height)."""
    z = right + round_key
    z *= _U_FIRST_MIX
    z ^= z >> _U32
    z *= _U_SECOND_MIX
    z >>= _U32
    z *= height
    z >>= _U32
    return z


def _feistel(networks: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Permute `slots`. `networks` has one column for them all, or one for each."""
    size, height, width, *round_keys = networks
    slots = slots.astype(np.uint64)
    left = slots // width
    right = slots - left * width
    for round_key in round_keys:
        total = _scramble(right, round_key, height)
        total += left
        # Both terms are below `height`, and the difference wraps around, so this is `total % height` but faster.
        left, right, height, width = right, np.minimum(total, total - height), width, height
    values = left * width + right
    # The grid has a few cells more than `size`. Walking on from those keeps the map one-to-one.
    (outside,) = (values >= size).nonzero()
    if len(outside):
        values[outside] = _feistel(networks if networks.shape[1] == 1 else networks[:, outside], values[outside])
    return values.view(np.int64)


def _feistel_by_tables(key: int, size: int, slots: np.ndarray) -> np.ndarray:
    """What `_feistel` gives. A round has only as many inputs as a side of the grid, so each is computed once."""
    height, width = _grid(size)
    heights = np.array([height, width] * (len(_ROUNDS) // 2), np.uint64)[:, None]
    tables = _scramble(np.arange(height, dtype=np.uint64), hashes_at(key, _ROUNDS), heights).view(np.int64)
    # Each half is added to in every second round, and is reduced only at the end. The tables repeat to cover that.
    repeats = len(_ROUNDS) // 2 + 1
    to_left, to_right = np.tile(tables[0::2, :width], repeats), np.tile(tables[1::2], repeats)
    rows, columns = np.tile(np.arange(height) * width, repeats), np.tile(np.arange(width), repeats)

    def trip(cells: np.ndarray) -> np.ndarray:
        left = cells // width
        right = cells - left * width
        for even_round, odd_round in zip(to_left, to_right, strict=True):
            left += even_round.take(right)
            right += odd_round.take(left)
        return rows.take(left) + columns.take(right)

    return _walk_into(size, trip, slots)


def _walk_into(size: int, trip: Callable[[np.ndarray], np.ndarray], cells: np.ndarray) -> np.ndarray:
    """Send each cell on trips until it lands below `size`."""
    values = _in_blocks(trip, cells)
    (outside,) = (values >= size).nonzero()
    while len(outside):
        values[outside] = trip(values[outside])
        outside = outside[values[outside] >= size]
    return values
