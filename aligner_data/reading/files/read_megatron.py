"""Streams the token sequences of a Megatron `.bin` and `.idx` pair."""

import struct
import warnings
from collections.abc import Iterator

from aligner_data.errors import DataError
from aligner_data.reading.files.pieces import CutFile, cut_whole, digest_of
from aligner_data.reading.files.record import FileInput, Record


def cut_megatron(given: FileInput, piece_bytes: int) -> CutFile:
    """Make one piece of a `.bin` file. Its digest covers the `.idx` too, which says where the sequences end."""
    assert given.index_file is not None
    digest, (piece,) = cut_whole(given.chunks())
    return CutFile(digest, (piece._replace(digest=digest_of(digest, cut_whole(given.index_file.chunks()).digest)),))


def read_megatron(given: FileInput) -> Iterator[Record]:
    """Each sequence as a record with `input_ids`, with its number from 1."""
    path = given.file.local_path
    assert path is not None  # listing refuses a pair that is remote
    try:
        with warnings.catch_warnings():
            # Without a GPU the import warns of each missing kernel library.
            warnings.simplefilter("ignore")
            from megatron.core.datasets.indexed_dataset import IndexedDataset
    except ImportError:
        raise DataError(
            f"{path} is Megatron data, and reading it needs megatron-core, which cannot be imported. Run "
            "`pip install megatron-core` on Linux, or save the sequences as JSON Lines with an input_ids column."
        ) from None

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
        ids = dataset[index].copy()
        yield Record(given.number, index + 1, {"input_ids": ids}, ids.nbytes)
