"""Sorts samples into groups, such as by rank, source or unit, and puts what was found for them back in order."""

from collections.abc import Iterator

import numpy as np


def stable_order(counts: np.ndarray) -> np.ndarray:
    """The places of these counts in rising order, with equal ones in the order that they have."""
    # numpy sorts 16-bit integers by radix, several times as fast as wider ones.
    narrow = len(counts) > 256 and counts.max() < 2**16
    return (counts.astype(np.uint16) if narrow else counts).argsort(kind="stable")


def places_by_value(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value, with the places that hold it."""
    order = stable_order(values)
    if values[order[0]] == values[order[-1]]:
        yield int(values[0]), order
        return
    for places in np.split(order, np.flatnonzero(np.diff(values[order])) + 1):
        yield int(values[places[0]]), places


def inverse(order: np.ndarray) -> np.ndarray:
    """The permutation that undoes `order`."""
    result = np.empty_like(order)
    result[order] = np.arange(len(order))
    return result
