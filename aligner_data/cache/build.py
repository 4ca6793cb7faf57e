"""Filling the cache, shard by shard, with any number of processes.

Every process, whether a child or a rank on another node, walks the whole source and encodes the shards that
nobody has finished or claimed. Files appear whole and their content is determined, so claims only save work:
correctness does not rest on them, and a process that dies holds nobody up.
"""

import fcntl
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, islice
from multiprocessing.process import BaseProcess
from pathlib import Path

from tqdm import tqdm

from aligner_data.cache.arrays import Arrays, open_arrays, write_arrays
from aligner_data.cache.processes import old_objects_frozen, usable_cores
from aligner_data.cache.shards import ShardLostError, merge_shards
from aligner_data.errors import DataError
from aligner_data.files.reader import Record
from aligner_data.records.source import Source

__all__ = ["SHARD_ROWS", "Build", "old_objects_frozen", "usable_cores"]

SHARD_ROWS = 1024
_PATIENCE_SECONDS = 60  # with a process that holds a claim and is alive, but may be stopped


@dataclass(frozen=True, kw_only=True)
class Build:
    """The work of encoding one source into the file `path`."""

    source: Source
    encode: Callable[[Sequence[Record], int], Arrays]  # from a shard's records and its first row's number
    path: Path
    workshop: Path  # the folder of the shards, removed when `path` is whole
    processes: int
    warning: str | None = None  # stored with the result

    def run(self) -> Arrays:
        """Returns once the file is whole, whoever finishes it."""
        try:
            while (whole := open_arrays(self.path)) is None:
                self.workshop.mkdir(parents=True, exist_ok=True)
                try:
                    self._encode_and_merge()
                except ShardLostError:
                    pass
                except FileNotFoundError:
                    # Whoever finished first is removing the workshop.
                    if open_arrays(self.path) is None:
                        raise
        except OSError as error:
            raise DataError(
                f"The cache in {self.path.parent} cannot be written: {error.strerror}. Free some space or set "
                "data.cache_dir to another folder, then run again. Finished shards are kept."
            ) from error
        shutil.rmtree(self.workshop, ignore_errors=True)
        return whole

    def _encode_and_merge(self) -> None:
        numbers: list[int] = []
        with _children() as start_child, tqdm(desc=f"Tokenizing {self.source.name}", unit=" rows", disable=None) as bar:
            try:
                for number, rows in self._walk(patience=0):
                    numbers.append(number)
                    bar.update(rows)
                    # One more child for each full shard: a small source starts none, and all inherit a warm encoder.
                    if rows == SHARD_ROWS and len(numbers) < self.processes:
                        start_child(self._help)
            except DataError:
                # A shard that another process had claimed may hold an earlier bad row: that is the one to name.
                for _ in self._walk(patience=_PATIENCE_SECONDS):
                    pass
                raise
            for number in numbers:
                if not self._shard(number).exists():
                    with _claim(self._shard(number), _PATIENCE_SECONDS):
                        pass
        if not all(self._has(number) for number in numbers):
            for _ in self._walk(patience=_PATIENCE_SECONDS):
                pass
        with _claim(self.workshop / "merge", _PATIENCE_SECONDS + len(numbers)):
            if open_arrays(self.path) is None:
                merge_shards([*map(self._shard, numbers)], self.path, self.workshop, warning=self.warning)

    def _walk(self, *, patience: float) -> Iterator[tuple[int, int]]:
        """Yields each shard's number and size. With no patience, a claimed shard is left to its owner."""
        records = self.source.read()
        for number in count():
            shard = list(islice(records, SHARD_ROWS))
            if number and not shard:
                return
            if not self._has(number):
                with _claim(self._shard(number), patience) as claimed:
                    if open_arrays(self.path) is not None:
                        raise ShardLostError
                    if (claimed or patience) and not self._has(number):
                        arrays, facts = self.encode(shard, number * SHARD_ROWS)
                        write_arrays(self._shard(number), {name: [array] for name, array in arrays.items()}, facts)
            yield number, len(shard)

    def _help(self, parent: int) -> None:
        # The parent does whatever shard is left undone, so it meets any error again and reports it.
        with suppress(Exception, KeyboardInterrupt):
            for _ in self._walk(patience=0):
                if os.getppid() != parent:
                    return

    def _shard(self, number: int) -> Path:
        return self.workshop / f"{number}.shard"

    def _has(self, number: int) -> bool:
        return open_arrays(self._shard(number)) is not None


@contextmanager
def _children() -> Iterator[Callable[[Callable[[int], None]], None]]:
    """A function that forks a child to run its argument. No child outlives the block."""
    children: list[BaseProcess] = []

    def start(work: Callable[[int], None]) -> None:
        if not multiprocessing.current_process().daemon:  # a daemon may have no children
            # Forked, because a user's records, transform and tokenizer need not be picklable.
            child = multiprocessing.get_context("fork").Process(target=work, args=(os.getpid(),), daemon=True)
            with suppress(OSError):  # out of memory or of processes: go on with fewer
                child.start()
                children.append(child)

    try:
        yield start
    finally:
        for child in children:
            child.kill()
            child.join()


@contextmanager
def _claim(path: Path, patience: float) -> Iterator[bool]:
    """Whether `path` is ours to make. The system frees a claim when its process dies."""
    deadline = time.monotonic() + patience
    with path.with_suffix(".lock").open("a") as file:
        while not (claimed := _lock(file.fileno())) and time.monotonic() < deadline:
            time.sleep(0.01)
        yield claimed


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # this file system has no locks, so work may be done twice
    return True
