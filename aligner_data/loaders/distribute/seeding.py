"""Makes a user's sampler or iterable draw the same random numbers on every rank, and leaves theirs alone."""

import copy
import pickle
import random
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from aligner_data.errors import ConfigError
from aligner_data.order.permutation import hash_at

Item = TypeVar("Item")
_END: Any = object()


def with_private_generators(items: Iterator[Item], key: int) -> Iterator[Item]:
    """`items`, each made while the global generators of Python, NumPy and torch run on states seeded by `key`."""
    states = (
        random.Random(key).getstate(),
        np.random.RandomState(key % 2**32).get_state(legacy=False),
        torch.Generator().manual_seed(key).get_state(),
    )
    while True:
        outer = _swap_global_states(states)
        try:
            item = next(items, _END)
        finally:
            states = _swap_global_states(outer)
        if item is _END:
            return
        yield item


def copy_for_epoch(original: Any, epoch: int, *, sharing: object, key: int) -> Any:
    """A deep copy, told its epoch and with its generators seeded by `key`, so that reading it changes nothing."""
    # The memo both keeps `sharing` from being copied and lists every part, however deep it lies.
    parts: dict[int, Any] = {id(sharing): sharing}
    try:
        duplicate = copy.deepcopy(original, parts)
    except (TypeError, ValueError, RuntimeError, copy.Error, pickle.PicklingError) as error:
        raise ConfigError(
            f"distribute reads each epoch from a copy of your {type(original).__name__}, which cannot be copied: "
            f"{error}. Open files and start generators in its __iter__, not in its constructor or a "
            "worker_init_fn."
        ) from error
    # A Hugging Face stream never moves its generators, and their seed may choose its rows: shuffle(seed).take(n).
    fixed: dict[int, Any] = {}
    copy.deepcopy([part for part in parts.values() if part is not sharing and _is_hugging_face_stream(part)], fixed)
    kinds = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
    for number, generator in enumerate(part for part in parts.values() if isinstance(part, kinds)):
        if id(generator) not in fixed:
            _seed(generator, hash_at(key, number))
    # torch's BatchSampler does not pass set_epoch on to the sampler that it wraps.
    for part in (duplicate, getattr(duplicate, "sampler", None)):
        if set_epoch := getattr(part, "set_epoch", None):
            set_epoch(epoch)
    return duplicate


def _is_hugging_face_stream(part: object) -> bool:
    return type(part).__module__ == "datasets.iterable_dataset" and hasattr(part, "set_epoch")


def _swap_global_states(states: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    before = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    return before


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    else:
        generator.seed(key % 2**32)
