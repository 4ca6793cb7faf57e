"""Streams a Parquet file, and cuts it between row groups."""

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

from blake3 import blake3

from aligner_data.errors import DataError
from aligner_data.reading.files.data_file import DataFile, stream_of
from aligner_data.reading.files.pieces import CutFile, Piece, cut_whole, digest_of, short_digest
from aligner_data.reading.files.read_arrow import batch_records, rows_at_a_time
from aligner_data.reading.files.record import FileInput, Record

_BUFFER_BYTES = 1 << 20
_COLUMN_PADDING = 100  # pyarrow reads so far past a column of an old writer, which understated their sizes


def read_parquet(given: FileInput) -> Iterator[Record]:
    """Each row with its number in the file, from 1."""
    import pyarrow.parquet

    def batches() -> Iterator[Any]:
        if given.file.size == 0:
            return
        footer = _footer(given.file)
        groups = range(footer.num_row_groups)
        groups = groups[given.piece.start : given.piece.stop] if given.piece else groups
        stop = max((stop for number in groups for _, stop, _ in _columns(footer.row_group(number))), default=0)
        with given.file.open(stop + _COLUMN_PADDING) as stream:
            file = pyarrow.parquet.ParquetFile(stream, metadata=footer, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            for number in groups:
                group = footer.row_group(number)
                step = rows_at_a_time(group.num_rows, group.total_byte_size)
                yield from file.iter_batches(step, row_groups=[number], use_threads=False)

    return batch_records(batches(), given.file.name, given.rules_version, given.number, given.lines_before)


def cut_parquet(given: FileInput, piece_bytes: int) -> CutFile:
    """Cut a Parquet file into runs of row groups.

    A piece's digest covers the bytes of its columns and what the footer says of their types. It leaves out offsets and
    the file's own metadata, which change when rows are added.
    """
    import pyarrow

    try:
        footer = _footer(given.file)
        groups, types = [footer.row_group(number) for number in range(footer.num_row_groups)], _types_digest(footer)
    except DataError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError):
        return cut_whole(given.chunks())  # reading it names the damage
    runs = _runs(groups, piece_bytes)
    columns = [[_columns(group) for group in groups[run.start : run.stop]] for run in runs]
    starts = [min((start for group in run for start, _, _ in group), default=0) for run in columns]
    stops = [max((stop for group in run for _, stop, _ in group), default=0) for run in columns]
    if not runs or any(stop > start for stop, start in zip(stops, starts[1:], strict=False)):
        return cut_whole(given.chunks())
    whole, pieces, offset, rows_before = hashlib.sha256(), [], 0, 0
    with stream_of(given.chunks()) as stream:
        for run, start, stop, layout in zip(runs, starts, stops, columns, strict=True):
            own = blake3()
            _feed(stream, start - offset, whole)
            _feed(stream, stop - start, whole, own)
            places = [[(begin - start, end - start, how) for begin, end, how in group] for group in layout]
            rows = [groups[number].num_rows for number in run]
            size = sum(groups[number].total_byte_size for number in run)
            digest = digest_of(short_digest(own), types, places, rows)
            pieces.append(Piece(digest, size, rows_before, run.start, run.stop))
            offset, rows_before = stop, rows_before + sum(rows)
        while chunk := stream.read(_BUFFER_BYTES):
            whole.update(chunk)
    return CutFile(short_digest(whole), tuple(pieces))


@functools.lru_cache(maxsize=4)
def _footer(file: DataFile) -> Any:
    """With many small row groups it is as large as a piece, so the pieces of a file share one reading of it."""
    import pyarrow.parquet

    with file.open() as stream:
        return pyarrow.parquet.read_metadata(stream)


def _types_digest(footer: Any) -> str:
    """The stored types of the columns, and the Arrow types that they are read as."""
    stored = [footer.schema.column(number) for number in range(len(footer.schema))]
    return digest_of(
        [(c.path, c.physical_type, str(c.logical_type), c.length, c.max_definition_level) for c in stored],
        footer.schema.to_arrow_schema().remove_metadata().serialize().to_pybytes().hex(),
    )


def _runs(groups: list[Any], piece_bytes: int) -> list[range]:
    runs, start, size = [], 0, 0
    for stop, group in enumerate(groups, 1):
        size += group.total_byte_size
        if size >= piece_bytes or stop == len(groups):
            runs.append(range(start, stop))
            start, size = stop, 0
    return runs


def _columns(group: Any) -> list[tuple[int, int, str]]:
    """Where each column of a row group starts and ends in the file, and how it is stored."""
    found = []
    for column in map(group.column, range(group.num_columns)):
        # An offset of 0 stands for a page that the column does not have.
        if start := min(filter(None, (column.dictionary_page_offset, column.data_page_offset)), default=0):
            found.append((start, start + column.total_compressed_size, f"{column.compression} {column.num_values}"))
    return found


def _feed(stream: Any, count: int, *hashes: Any) -> None:
    while count > 0 and (chunk := stream.read(min(count, _BUFFER_BYTES))):
        count -= len(chunk)
        for each in hashes:
            each.update(chunk)
