"""What `distribute` must know of a Hugging Face `IterableDataset`, without importing `datasets`."""

from collections.abc import Iterator
from typing import Any

import numpy as np


def is_stream(part: object) -> bool:
    """Recognise a Hugging Face stream."""
    return type(part).__module__ == "datasets.iterable_dataset" and hasattr(part, "set_epoch")


def generators_of(stream: Any) -> list[np.random.Generator]:
    """The generators of a stream's shuffles and random interleavings."""
    return _generators_under(stream._ex_iterable)


def lacks_a_seed(stream: Any) -> bool:
    """Recognise a shuffle with no seed. NumPy then takes 128 bits from the system, which is more than anyone types."""
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        return False  # a copy of a generator has lost its seed there
    entropies = (getattr(generator.bit_generator.seed_seq, "entropy", 0) for generator in generators_of(stream))
    return any(isinstance(entropy, int) and entropy >= 2**64 for entropy in entropies)


def is_cut_from_a_shuffle(stream: Any) -> bool:
    """Recognise shuffle(seed).skip(n) and its like, where `set_epoch` would bring in the rows that were skipped."""
    return any(_cuts_by_position(stage) and _generators_under(stage) for stage in _stages(stream._ex_iterable))


def _cuts_by_position(stage: Any) -> bool:
    kind = type(stage).__name__.removesuffix("ExamplesIterable")
    return kind in ("Skip", "Take") or (kind == "Filtered" and stage.with_indices)


def _generators_under(top: Any) -> list[np.random.Generator]:
    values = (value for stage in _stages(top) for value in vars(stage).values())
    return [value for value in values if isinstance(value, np.random.Generator)]


def _stages(top: Any) -> Iterator[Any]:
    yield top
    for stage in [top.ex_iterable] if hasattr(top, "ex_iterable") else getattr(top, "ex_iterables", ()):
        yield from _stages(stage)
