"""Seeded permutations that give any one slot in constant time and memory.

This arithmetic is a stored format: changing a constant changes what every saved run trains on next.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

ORDER_VERSION = 1
LARGEST_BLOCK = 8192  # draws computed at once: enough to hide numpy's cost a call, and they fit the CPU's cache

_MASK = 2**64 - 1
_GAMMA, _FIRST_MIX, _SECOND_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_LARGEST_SORTED = 1024  # a Feistel network is biased at small sizes, so those sort hashes instead
_ROUNDS = np.arange(6, dtype=np.uint64)[:, None]  # four rounds are measurably biased
# numpy converts a Python int on every use, which costs as much as the operation on a short array.
_U1, _U27, _U30, _U31, _U32, _U_GAMMA, _U_FIRST_MIX, _U_SECOND_MIX = (
    np.array(value, np.uint64) for value in (1, 27, 30, 31, 32, _GAMMA, _FIRST_MIX, _SECOND_MIX)
)
_U_HIGH_BITS = np.array(2**64 - _LARGEST_SORTED, np.uint64)


class Draws(NamedTuple):
    """Ascending draws of one source. Draw d is slot d mod size of pass d div size, and each pass is shuffled anew."""

    key: int
    size: int
    draws: np.ndarray


def stream_key(purpose: str, seed: int, name: str = "") -> int:
    """A 64-bit key. Keys that differ in any part give unrelated orders."""
    text = json.dumps([1, purpose, seed, name])  # not ORDER_VERSION: a later order must leave these keys as they are
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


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
    return _feistel(np.array([key], np.uint64), _shape(size), slots)


def slot_of(key: int, size: int, value: int) -> int:
    """The inverse of `permute`."""
    if size <= _LARGEST_SORTED:
        return int(np.flatnonzero(_sorted_hashes(key, size) == value)[0])
    _, height, width = _shape(size)
    round_keys = hashes_at(key, _ROUNDS)
    left, right = divmod(np.array([value], np.uint64), width)
    while True:
        for round_key in round_keys[::-1]:
            height, width = width, height
            left, right = (right + height - _scramble(left, round_key, height)) % height, left
        if (slot := int((left * width + right)[0])) < size:
            return slot


def shuffle_draws(sources: Sequence[Draws]) -> list[np.ndarray]:
    """For each source, the indices that its draws land on. Large sources share one trip through the network."""
    indices: dict[int, np.ndarray] = {}
    large: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
    for number, (key, size, draws) in enumerate(sources):
        first, last = int(draws[0]) // size, int(draws[-1]) // size
        passes: Any
        if first == last:
            keys, passes, slots = np.array([hash_at(key, first)], np.uint64), 0, draws - first * size
        else:
            keys = hashes_at(key, np.arange(first, last + 1))
            passes, slots = np.divmod(draws - first * size, size)
        if size <= _LARGEST_SORTED:
            indices[number] = _sorted_hashes(keys[:, None], size)[passes, slots]
        else:
            large[number] = (keys if first == last else keys[passes], _shape(size), slots)
    if len(large) == 1:
        indices.update((number, _feistel(*work)) for number, work in large.items())
    elif large:
        all_keys, shapes, all_slots = zip(*large.values(), strict=True)
        counts = [len(slots) for slots in all_slots]
        values = _feistel(
            np.concatenate([keys.repeat(count // len(keys)) for keys, count in zip(all_keys, counts, strict=True)]),
            np.hstack(shapes).repeat(counts, axis=1),
            np.concatenate(all_slots),
        )
        indices.update(zip(large, np.split(values, np.cumsum(counts[:-1])), strict=True))
    return [indices[number] for number in range(len(sources))]


def _sorted_hashes(keys: int | np.ndarray, size: int) -> np.ndarray:
    # With each index in the low bits of its hash, a plain sort does the work of argsort, several times as fast.
    indices = np.arange(size, dtype=np.uint64)
    tagged = hashes_at(keys, indices) & _U_HIGH_BITS | indices
    tagged.sort()
    return tagged.view(np.int64) & (_LARGEST_SORTED - 1)


def _shape(size: int) -> np.ndarray:
    """A column of the size, and the height and width of the nearly square grid that just holds it."""
    height = math.isqrt(size - 1) + 1
    return np.array([[size], [height], [-(-size // height)]], np.uint64)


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


def _feistel(keys: np.ndarray, shapes: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Permute `slots`. There is one key and one shape for them all, or one for each."""
    size, height, width = shapes
    slots = slots.astype(np.uint64)
    left = slots // width
    right = slots - left * width
    for round_key in hashes_at(keys, _ROUNDS):
        total = _scramble(right, round_key, height)
        total += left
        # Both terms are below `height`, and the difference wraps around, so this is `total % height` but faster.
        left, right, height, width = right, np.minimum(total, total - height), width, height
    values = left * width + right
    # The grid has a few cells more than `size`. Walking on from those keeps the map one-to-one.
    (outside,) = (values >= size).nonzero()
    if len(outside):
        keys, shapes = (each if each.shape[-1] == 1 else each[..., outside] for each in (keys, shapes))
        values[outside] = _feistel(keys, shapes, values[outside])
    return values.view(np.int64)
