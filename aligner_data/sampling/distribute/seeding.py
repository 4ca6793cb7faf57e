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
from aligner_data.sampling.distribute.streams import generators_of, is_cut_from_a_shuffle, is_stream

Item = TypeVar("Item")
_END: Any = object()


def with_private_generators(items: Iterator[Item], key: int) -> Iterator[Item]:
    """Run an iterator on seeded states of the global generators of Python, NumPy and torch, and restore them."""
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


def copy_with_parts(original: Any, *, sharing: object) -> tuple[Any, list[Any]]:
    """A deep copy that leaves out `sharing`, such as the data set, and every part of that copy."""
    memo: dict[int, Any] = {id(sharing): sharing}
    try:
        duplicate = copy.deepcopy(original, memo)
    except (TypeError, ValueError, RuntimeError, copy.Error, pickle.PicklingError) as error:
        raise ConfigError(
            f"distribute reads each epoch from a copy of your {type(original).__name__}, which cannot be copied: "
            f"{error}. Open files and start generators in its __iter__, not in its constructor or a "
            "worker_init_fn."
        ) from error
    return duplicate, [part for part in memo.values() if part is not sharing]


def copy_for_epoch(original: Any, epoch: int, *, sharing: object, key: int) -> Any:
    """Make a copy that reads one epoch, so that reading it changes nothing of the user's."""
    duplicate, parts = copy_with_parts(original, sharing=sharing)
    # A Hugging Face stream never moves its generators, and their seed may choose its rows: shuffle(seed).take(n).
    streams = [part for part in parts if is_stream(part)]
    fixed = {id(generator) for stream in streams for generator in generators_of(stream)}
    kinds = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
    for number, generator in enumerate(part for part in parts if isinstance(part, kinds)):
        if id(generator) not in fixed:
            _seed(generator, hash_at(key, number))
    for stream in filter(is_cut_from_a_shuffle, streams):
        stream.set_epoch(0)
        stream.set_epoch = lambda _: None  # a wrapper may call it later, as it iterates
    # torch's BatchSampler does not pass set_epoch on to the sampler that it wraps.
    for part in (duplicate, getattr(duplicate, "sampler", None)):
        if set_epoch := getattr(part, "set_epoch", None):
            set_epoch(epoch)
    return duplicate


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
