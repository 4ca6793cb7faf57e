"""How a `Batch` crosses from a worker: as one piece of shared memory, however many tensors it has.

torch would share each tensor by itself, which takes a file descriptor and a round trip for each.
"""

import io
import pickle
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from aligner_data.batching.batch import Batch

_ALIGNMENT = 64
_MOST_COPIED_BYTES = 2**24


def reduce_batch(batch: Batch) -> tuple[Any, ...]:
    """The batch in the form that `multiprocessing` sends it in."""
    buffers: list[pickle.PickleBuffer] = []
    outline = io.BytesIO()
    _TensorsAsArrays(outline, protocol=5, buffer_callback=buffers.append).dump(batch)
    sizes = [buffer.raw().nbytes for buffer in buffers]
    starts = list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
    spans = [(start, start + size) for start, size in zip(starts, sizes, strict=False)]
    try:
        memory = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(max(starts[-1], 1)))
    except RuntimeError:  # A container's 64 MB are less than a step of images, and the loader would wait for ever.
        return _rebuild_from_pipe, (outline.getvalue(), [bytearray(buffer.raw()) for buffer in buffers])
    array = memory.numpy()
    for (start, stop), buffer in zip(spans, buffers, strict=True):
        array[start:stop] = buffer.raw()
    return _rebuild_batch, (outline.getvalue(), memory, spans)


def _rebuild_batch(outline: bytes, memory: torch.Tensor, spans: list[tuple[int, int]]) -> Batch:
    # A copy, so that a batch that the trainer keeps holds no descriptor open. Nobody can keep many large ones.
    array = memory.numpy().copy() if len(memory) <= _MOST_COPIED_BYTES else memory.numpy()
    return pickle.loads(outline, buffers=[array[start:stop] for start, stop in spans])


def _rebuild_from_pipe(outline: bytes, buffers: list[bytearray]) -> Batch:
    return pickle.loads(outline, buffers=buffers)


class _TensorsAsArrays(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        try:
            return _tensor_of, (np.asarray(value.numpy(), order="C"),)
        except (TypeError, RuntimeError):  # a user's Dataset may give bfloat16, sparse tensors or gradients
            return NotImplemented


def _tensor_of(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)
