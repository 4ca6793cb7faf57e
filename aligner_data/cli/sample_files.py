"""`prepare to=DIR`: the samples as Parquet files, so that any trainer can use their masks."""

import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aligner_data.batching.filler import IGNORED_LABEL
from aligner_data.batching.sequences import INPUT_IDS, LOSS_MASK
from aligner_data.cache.lock import Lock, locking
from aligner_data.cache.source import CachedSource
from aligner_data.dataset.selection import Selection
from aligner_data.errors import ConfigError, DataError
from aligner_data.loaders.run import Run

_TOKENS = pa.list_(pa.int32())
_SCHEMA = pa.schema(
    {"input_ids": _TOKENS, "labels": _TOKENS, "source": pa.string(), "row": pa.int64(), "part": pa.int64()}
)
_GROUP_TOKENS, _GROUP_SAMPLES = 2**20, 2**14  # a row group is all that is in memory at a time
_SEAL = b"aligner_data"  # a key of a file's metadata: its name and a checksum, which an edited copy no longer matches
_TRAIN = "train.parquet"
_STAGING = ".aligner-data-unfinished"


def write_sample_files(run: Run, folder: Path) -> dict[Path, int]:
    """Write the training samples and each validation set, and return how many samples each file has.

    Files of an earlier call are replaced, or removed if their set is gone. Nothing else in the folder is touched.
    """
    corpus, split = run.corpus, run.split_of(None)
    for name in corpus.sources.keys() - corpus.tokenized.keys():
        raise ConfigError(f"Source {name} is a torch Dataset, whose items to= cannot write. Pass it as records.")
    if corpus.has_images:
        raise ConfigError("to= writes only tokens, and these rows have images, which a trainer would lack. Remove it.")
    for spec in (*corpus.training, *corpus.validation.values()):
        if any(folder.is_relative_to(path) for path in spec.path or ()):
            raise ConfigError(f"to={folder} is where source {spec.name} is read from. Name a folder outside of it.")
    selections = {_TRAIN: split.training}
    for name, selection in split.validation.items():
        file_name = f"{quote(name, safe='')}.parquet"
        while file_name.casefold() in map(str.casefold, selections) or file_name.startswith((".", "_")):
            file_name = f"validation-{file_name}"
        selections[file_name] = selection
    try:
        _own_files(folder, selections)  # before the long work, and again after it
        with _staging(folder) as staging:
            staged = {name: staging / str(number) for number, name in enumerate(selections)}
            for name, selection in selections.items():
                _write(staged[name], name, _groups(run, selection))
            # train.parquet goes first and comes last, so a folder that has it is whole, whenever this is killed.
            for path in sorted(_own_files(folder, selections), key=lambda path: path.name != _TRAIN):
                path.unlink()
            for name in reversed(staged):
                staged[name].rename(folder / name)
    except OSError as error:
        raise DataError(f"to={folder} cannot be written: {error}. Free some space, or name another folder.") from error
    return {folder / name: len(selection) for name, selection in selections.items()}


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """A hidden folder in `folder`. It has one name, so that the next call reclaims what a killed one left."""
    is_new, staging = not folder.exists(), folder / _STAGING
    staging.mkdir(parents=True, exist_ok=True)
    with locking(staging / "lock") as lock:
        if lock is Lock.BUSY:
            raise ConfigError(f"Another prepare is writing to {folder}. Wait for it, or name another folder in to=.")
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def _own_files(folder: Path, needed: Iterable[str]) -> list[Path]:
    """The files that this command wrote, if nobody else's is in the way."""
    own = [path for path in folder.glob("*.parquet") if _is_own(path)]
    for path in (folder / name for name in needed):
        if path not in own and (path.exists() or path.is_symlink()):
            raise ConfigError(
                f"{path} exists, and is not as prepare wrote it, so it is not replaced. Move it away, or name another "
                "folder in to=."
            )
    return own


def _is_own(path: Path) -> bool:
    with suppress(OSError, pa.ArrowException), pq.ParquetFile(path) as file:
        seal = (file.metadata.metadata or {}).get(_SEAL, b"")
        if seal.startswith(path.name.encode()) and file.schema_arrow.equals(_SCHEMA) and not path.is_symlink():
            checksum = 0
            for number in range(file.num_row_groups):
                checksum = _checksum(file.read_row_group(number), checksum)
            return seal == f"{path.name} {checksum}".encode()
    return False


def _checksum(group: pa.Table, checksum: int) -> int:
    for name in ("input_ids", "labels"):
        checksum = zlib.crc32(group[name].combine_chunks().flatten().to_numpy(zero_copy_only=False), checksum)
    return checksum


def _write(path: Path, name: str, groups: Iterable[pa.Table]) -> None:
    checksum = 0
    with path.open("wb") as file:
        with pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
            for group in groups:
                writer.write_table(group)
                checksum = _checksum(group, checksum)
            writer.add_key_value_metadata({_SEAL: f"{name} {checksum}".encode()})
        file.flush()
        os.fsync(file.fileno())


def _groups(run: Run, selection: Selection) -> Iterator[pa.Table]:
    for name, chosen in selection.chosen.items():
        source = run.corpus.tokenized[name]
        for start in range(0, len(chosen), _GROUP_SAMPLES):
            indices = np.asarray(chosen[start : start + _GROUP_SAMPLES])
            numbers = source.describe(indices).lengths[:, 0].cumsum() // _GROUP_TOKENS
            for group in np.split(indices, np.flatnonzero(np.diff(numbers)) + 1):
                yield _table(name, source, group)
                source.unmap()


def _table(name: str, source: CachedSource, indices: np.ndarray) -> pa.Table:
    described, columns = source.describe(indices), source.sequences(indices)
    starts, ids = np.append(0, described.lengths[:, 0].cumsum()).astype(np.int32), columns[INPUT_IDS].astype(np.int32)
    labels = np.where(columns[LOSS_MASK], ids, np.int32(IGNORED_LABEL))
    tokens = [pa.ListArray.from_arrays(starts, values) for values in (ids, labels)]
    return pa.table([*tokens, pa.repeat(name, len(indices)), described.rows, described.parts], schema=_SCHEMA)
