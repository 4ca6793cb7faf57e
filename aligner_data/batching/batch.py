"""What a loader yields."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch


class SampleId(NamedTuple):
    """A source's name, and a row's number among its records: from 0, before any filtering."""

    source: str
    row: int


class Batch:
    """This rank's share of one step.

    Attributes:
        micro_batches: what the model takes, one for each forward pass.
        micro_batch_ids: for each micro-batch, the id of each sample, pair or generation; None for filler.
        sample_ids: the same, flat and without filler.
        extras: for each of `sample_ids`, the columns that the schema did not use.
        group_ids: for each of `sample_ids`, the number of its draw. A prompt's generations share one.
        global_sample_ids: the whole step in stream order, each draw once.
        global_loss_tokens: the whole step's targets after the shift; None for a user's torch Dataset.
        span: the step's place in the stream, which `DataState.advance` checks; None outside training.
    """

    def __init__(
        self,
        *,
        micro_batches: list[Any],
        micro_batch_ids: list[list[SampleId | None]],
        extras: list[dict[str, Any]],
        group_ids: list[int],
        global_sample_ids: list[SampleId],
        global_loss_tokens: int | None,
        span: tuple[int, ...] | None,
    ) -> None:
        self.micro_batches = micro_batches
        self.micro_batch_ids = micro_batch_ids
        self.sample_ids = [each for ids in micro_batch_ids for each in ids if each is not None]
        self.extras = extras
        self.group_ids = group_ids
        self.global_sample_ids = global_sample_ids
        self.global_loss_tokens = global_loss_tokens
        self.span = span

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """A copy whose tensors are on `device`."""
        return self._with_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """A copy whose tensors are in pinned memory. A DataLoader calls this."""
        return self._with_tensors(lambda tensor: tensor.pin_memory())

    def __repr__(self) -> str:
        return (
            f"Batch({len(self.sample_ids)} samples in {len(self.micro_batches)} micro-batches, "
            f"global_loss_tokens={self.global_loss_tokens})"
        )

    def _with_tensors(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        batch = copy.copy(self)
        batch.micro_batches = _converted(self.micro_batches, convert)
        return batch


def _converted(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`value` in the same shape. A user's collate may return any container, and `PackedSeqParams` is a dataclass."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        mapping.update({key: _converted(item, convert) for key, item in value.items()})
        return mapping
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_converted(item, convert) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: _converted(getattr(value, name), convert) for name in names})
    return value
