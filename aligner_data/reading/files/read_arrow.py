"""Streams an Arrow file, in either of its two forms."""

from collections.abc import Iterator
from typing import Any

from aligner_data.reading.files.arrow_rows import batch_records
from aligner_data.reading.files.file_input import FileInput
from aligner_data.reading.files.record import Record


def read_arrow(given: FileInput) -> Iterator[Record]:
    """Each row of an Arrow file or stream with its number, from 1."""
    import pyarrow.ipc

    def batches() -> Iterator[Any]:
        with given.file.open() as stream:
            signature = stream.read(6)
            stream.seek(0)
            if signature == b"ARROW1":
                reader = pyarrow.ipc.open_file(stream, options=pyarrow.ipc.IpcReadOptions(use_threads=False))
                yield from map(reader.get_batch, range(reader.num_record_batches))
            elif signature:
                yield from pyarrow.ipc.open_stream(stream)

    return batch_records(batches(), given.file.name, given.rules_version, given.number)
