"""Seeded permutations that give any one slot in constant time and memory.

This arithmetic is a stored format: changing a constant changes what every saved run trains on next.
"""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

ORDER_VERSION = 1
LARGEST_BLOCK = 8192  # draws computed at once: enough to hide numpy's cost a call, and they fit the CPU's cache

_MASK = 2**64 - 1
_GAMMA, _FIRST_MIX, _SECOND_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_LARGEST_SORTED = 1024  # a Feistel network is biased at small sizes, so those sort hashes instead
_FEWEST_ALONE = 2048  # so many slots of one permutation repay a trip through the network of their own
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
    network = _networks([key], [size])
    return _in_blocks(lambda block: _feistel(network, block), slots)


def slots_of(key: int, size: int, values: np.ndarray) -> np.ndarray:
    """The inverse of `permute`."""
    if size <= _LARGEST_SORTED:
        return _sorted_hashes(key, size).argsort()[values]
    network = _networks([key], [size])
    return _in_blocks(lambda block: _feistel_back(network, block), values)


def shuffle_ranges(sources: Sequence[Draws]) -> np.ndarray:
    """The indices that each source's draws land on, source after source."""
    indices, done = np.empty(sum(len(source.draws) for source in sources), np.int64), 0
    short: list[tuple[int, ...]] = []
    for key, size, draws in sources:
        first, last = draws.start // size, (draws.stop - 1) // size
        if size <= _LARGEST_SORTED:
            own = hash_at(key, first) if first == last else hashes_at(key, np.arange(first, last + 1)[:, None])
            indices[done : done + len(draws)] = _sorted_hashes(own, size).ravel()[draws.start % size :][: len(draws)]
        else:
            for number in range(first, last + 1):
                start, stop = max(0, draws.start - number * size), min(size, draws.stop - number * size)
                place, count = done + number * size + start - draws.start, stop - start
                if count >= _FEWEST_ALONE or len(sources) == 1:
                    indices[place : place + count] = permute(hash_at(key, number), size, np.arange(start, stop))
                else:
                    short.append((hash_at(key, number), size, start, place, count))
        done += len(draws)
    if short:  # They share their trips through the network, since numpy's cost is then mostly by the call.
        keys, sizes, starts, places, counts = zip(*short, strict=True)
        networks, pieces, slots = _networks(keys, sizes), np.arange(len(short)).repeat(counts), ranges(starts, counts)
        found = _in_blocks(lambda own: _feistel(networks.take(pieces[own], axis=1), slots[own]), np.arange(len(slots)))
        indices[ranges(places, counts)] = found
    return indices


def ranges(starts: Sequence[int] | np.ndarray, lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """So many successive numbers from each start on, in one array."""
    ends = np.cumsum(lengths)
    return np.repeat(np.add(starts, lengths) - ends, lengths) + np.arange(ends[-1])


def _in_blocks(function: Callable[[np.ndarray], np.ndarray], slots: np.ndarray) -> np.ndarray:
    if len(slots) <= LARGEST_BLOCK:
        return function(slots)
    return np.concatenate([function(slots[at : at + LARGEST_BLOCK]) for at in range(0, len(slots), LARGEST_BLOCK)])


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


def _feistel_back(network: np.ndarray, values: np.ndarray) -> np.ndarray:
    size, height, width, *round_keys = network
    left, right = divmod(values.astype(np.uint64), width)
    for round_key in reversed(round_keys):
        difference = right - _scramble(left, round_key, width)
        left, right, height, width = np.minimum(difference, difference + width), left, width, height
    slots = left * width + right
    (outside,) = (slots >= size).nonzero()
    if len(outside):
        slots[outside] = _feistel_back(network, slots[outside])
    return slots.view(np.int64)
