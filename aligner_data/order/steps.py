"""The samples of each training step and of each validation run, before ranks come into it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from aligner_data.order.blend import MOST_DRAWS
from aligner_data.order.permutation import LARGEST_BLOCK, hash_at, hashes_at, permute, stream_key
from aligner_data.order.schedule import StepSchedule
from aligner_data.order.state import DataState
from aligner_data.order.stream import Stream


class Step(NamedTuple):
    """One step over all ranks."""

    indices: np.ndarray  # its real samples, in stream order
    size: int  # filler included
    first_sample: int  # the real samples before it
    rotation: int  # a hash that shifts the ranks, so that none is tied to a source or to the longest sample
    span: tuple[int, ...] | None = None  # what `DataState.advance` checks
    packs: int | None = None  # if it is counted in tokens


def training_steps(state: DataState, schedule: StepSchedule, stream: Stream) -> Iterator[Step]:
    """The steps from `state` to the end of its epoch."""
    at, rotation_key, block = state._progress, stream_key("ranks", state.seed), 0
    while at.epoch == state.epoch:
        seed, changes, checksum, step, draw, samples = state._span_at(at)
        size, consumed = schedule.batch_size(at), at.consumed_samples
        # One step at first, so that a resume starts at once; then growing blocks, which are faster.
        steps = min(schedule.equal_steps(at), max(1, block // samples))
        block = min(16 * steps * samples, MOST_DRAWS)
        rotations = hashes_at(rotation_key, np.arange(step, step + steps)).tolist()
        indices_by_step = stream.indices(draw, steps * samples).reshape(steps, samples)
        for indices, rotation in zip(indices_by_step, rotations, strict=True):
            yield Step(indices, size, consumed, rotation, (seed, changes, checksum, step, draw, samples))
            step, draw, consumed = step + 1, draw + samples, consumed + samples
        at = schedule.after(at, steps)


def validation_steps(
    *, name: str, rows: int, rows_per_run: int, batch_size: int, mode: str, seed: int, run: int
) -> Iterator[Step]:
    """One validation run. Under `fresh`, successive runs take successive windows of one permutation."""
    key = stream_key("validation", seed, name)
    run = run if mode == "fresh" else 0
    block = batch_size * max(1, LARGEST_BLOCK // batch_size)
    for start in range(0, rows_per_run, block):
        indices = np.arange(start, min(start + block, rows_per_run))
        if mode != "none":
            in_window = permute(hash_at(key, run), rows_per_run, indices)
            indices = permute(key, rows, (run * rows_per_run % rows + in_window) % rows)
        for first in range(0, len(indices), batch_size):
            yield Step(indices[first : first + batch_size], batch_size, start + first, hash_at(key, start + first))
