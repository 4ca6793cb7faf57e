"""Streams the token sequences of a Megatron `.bin` and `.idx` pair."""

import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aligner_data.errors import DataError


def read_megatron(path: Path) -> Iterator[tuple[int, Any]]:
    """Each sequence of the `.bin` file as a record with `input_ids`, with its number from 1."""
    with warnings.catch_warnings():
        # Without a GPU the import warns of each missing kernel library.
        warnings.simplefilter("ignore")
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    class Dataset(IndexedDataset):
        def __del__(self) -> None:
            """Replaces a destructor that prints a traceback if the constructor failed."""

    index_path = path.with_suffix(".idx")
    try:
        # An empty file cannot be memory-mapped.
        dataset = Dataset(str(path.with_suffix("")), mmap=path.stat().st_size > 0)
    except (AssertionError, ValueError, IndexError, struct.error) as error:
        raise DataError(
            f"{index_path} is not a whole Megatron index for {path.name} ({str(error) or 'its counts disagree'}). "
            "Copy or write the pair again."
        ) from None
    # A .bin of another size was cut short or belongs to another index, and would give the wrong tokens.
    indexed_bytes = int(dataset.sequence_lengths.sum(dtype="int64")) * int(dataset.index.dtype_size)
    if indexed_bytes != path.stat().st_size:
        raise DataError(
            f"{path} has {path.stat().st_size} bytes, but {index_path.name} describes {indexed_bytes}. "
            "Copy or write the pair again."
        )
    for index in range(len(dataset)):
        # A copy, because reading a view of the memory map after the dataset is collected crashes the process.
        yield index + 1, {"input_ids": dataset[index].copy()}
