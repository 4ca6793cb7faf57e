"""The samples of each training step and of each validation run, before ranks come into it."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from aligner_data.order.blend import Blend
from aligner_data.order.change import Change
from aligner_data.order.permutation import LARGEST_BLOCK, hash_at, permute, stream_key
from aligner_data.order.state import DataState, StepSpan
from aligner_data.order.stream import Stream


class Step(NamedTuple):
    """One step over all ranks."""

    indices: np.ndarray  # its real samples, in stream order
    size: int  # filler included
    first_sample: int  # the real samples before it
    rotation: int  # a hash that shifts the ranks, so that none is tied to a source or to the longest sample
    span: StepSpan | None = None


def training_steps(state: DataState, stream: Stream | Blend) -> Iterator[Step]:
    """The steps from `state` to the end of its epoch."""
    schedule, at = state._changes[-1].schedule, state._progress
    rotation_key = stream_key("ranks", state.seed)
    ahead, block = np.empty(0, np.int64), 0
    while at.epoch == state.epoch:
        span = state._span_at(at)
        if len(ahead) < span.samples:
            # One step at first, so that a resume starts at once; then growing blocks, which are faster.
            block = max(span.samples, min(4 * block, LARGEST_BLOCK))
            ahead = stream.indices(span.first_draw, block)
        indices, ahead = ahead[: span.samples], ahead[span.samples :]
        yield Step(indices, schedule.batch_size(at), at.consumed_samples, hash_at(rotation_key, at.step), span)
        at = schedule.after_one(at)


def validation_steps(
    *, name: str, rows: int, rows_per_run: int, batch_size: int, mode: str, seed: int, run: int
) -> Iterator[Step]:
    """One validation run. Under `fresh`, successive runs take successive windows of one permutation."""
    key = stream_key("validation", seed, name)
    run = run if mode == "fresh" else 0
    for first in range(0, rows_per_run, batch_size):
        indices = np.arange(first, min(first + batch_size, rows_per_run))
        if mode != "none":
            in_window = permute(hash_at(key, run), rows_per_run, indices)
            indices = permute(key, rows, (run * rows_per_run % rows + in_window) % rows)
        yield Step(indices, batch_size, first, hash_at(key, first))


def steps_holding(change: Change, blend: Blend, name: str, index: int, last_step: int) -> Iterator[int]:
    """The steps (from 1) after `change` and up to `last_step` that hold sample `index` of the source `name`."""
    pace, steps = change.pace, range(last_step - change.at.step + 1)

    def draws_before(step: int) -> int:
        return change.draw_at(pace.after(change.at, step))

    for draw in blend.draws_of(name, index, change.draw, draws_before(steps[-1])):
        at = pace.after(change.at, bisect_right(steps, draw, key=draws_before) - 1)
        if draw < change.draw_at(at) + pace.real_samples(at):  # otherwise `drop` passed over it
            yield at.step + 1
