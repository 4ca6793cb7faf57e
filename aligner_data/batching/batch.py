"""What a loader yields."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch


class SampleId(NamedTuple):
    """Names the row that a sample came from.

    Attributes:
        source: The source's name: `train`, `validation`, or a name in `blend` or `validation_sets`.
        row: The row's number among the source's records. It counts from 0, before any row is dropped.
    """

    source: str
    row: int


class Batch:
    """This rank's share of one step. Loaders, `DataModule.batch_of` and `pack` make these.

    Attributes:
        micro_batches: What the model takes, one for each forward pass.
        micro_batch_ids: For each micro-batch, the `SampleId` of each sample, pair or generation; None for filler.
        sample_ids: The same, flat and without filler.
        sample_parts: For each of `sample_ids`, which of its row's samples it is, from 0.
        extras: For each of `sample_ids`, the columns that the schema did not use.
        group_ids: For each of `sample_ids`, the number of its draw. A prompt's generations share one.
        prompts: Under `task=ppo`, a dict for each of `sample_ids`, with the unpadded `input_ids`, and `messages` and
            `tools` or else `text`. Under other tasks it is None.
        global_sample_ids: The whole step over all ranks, in stream order, each draw once.
        global_sample_parts: The part of each of `global_sample_ids`.
        global_loss_tokens: The whole step's targets after the shift; None for a user's torch Dataset.
        span: The step's place in the stream, which `DataState.advance` checks; None outside training.
    """

    # The ids of a large step take longer to list than this rank's tensors take to make, so they wait until asked for.
    __slots__ = ("__dict__", "__weakref__", "_global_ids")

    def __init__(
        self,
        *,
        micro_batches: list[Any],
        micro_batch_ids: list[list[SampleId | None]],
        extras: list[dict[str, Any]],
        group_ids: list[int],
        global_sample_ids: Iterable[SampleId],
        global_loss_tokens: int | None,
        span: tuple[int, ...] | None,
        sample_parts: list[int] | None = None,
        global_sample_parts: list[int] | None = None,
        prompts: list[dict[str, Any]] | None = None,
    ) -> None:
        self.micro_batches = micro_batches
        self.micro_batch_ids = micro_batch_ids
        self.sample_ids = [each for ids in micro_batch_ids for each in ids if each is not None]
        self.sample_parts = [0] * len(self.sample_ids) if sample_parts is None else sample_parts
        self.extras = extras
        self.group_ids = group_ids
        self.prompts = prompts
        self._global_ids = global_sample_ids
        self.global_sample_parts = (
            [0] * len(self.global_sample_ids) if global_sample_parts is None else global_sample_parts
        )
        self.global_loss_tokens = global_loss_tokens
        self.span = span

    @property
    def global_sample_ids(self) -> list[SampleId]:
        """The whole step over all ranks, in stream order, each draw once."""
        if not isinstance(self._global_ids, list):
            self._global_ids = list(self._global_ids)
        return self._global_ids

    @global_sample_ids.setter
    def global_sample_ids(self, ids: list[SampleId]) -> None:
        self._global_ids = ids

    def to(self, device: "torch.device | str | int", non_blocking: bool = False) -> "Batch":
        """Copy the batch to a device.

        Args:
            device: Where the tensors go, as `torch.Tensor.to` takes it.
            non_blocking: Whether a copy from pinned memory may run in the background.

        Returns:
            A new `Batch`. This one stays where it is.
        """
        return self._with_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """Copy the batch to pinned memory. A loader calls this under `pin_memory=true`.

        Returns:
            A new `Batch`.
        """
        return self._with_tensors(lambda tensor: tensor.pin_memory())

    def __repr__(self) -> str:
        return (
            f"Batch({len(self.sample_ids)} samples in {len(self.micro_batches)} micro-batches, "
            f"global_loss_tokens={self.global_loss_tokens})"
        )

    def _with_tensors(self, convert: Callable[[Any], Any]) -> "Batch":
        batch = copy.copy(self)
        batch.micro_batches = _converted(self.micro_batches, convert, {})
        return batch


def _converted(value: Any, convert: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """`value` in the same shape. A user's collate may return any container, and `PackedSeqParams` is a dataclass.

    A tensor that stands in several places stays one object, which Transformer Engine checks of the offsets.
    """
    import torch

    if isinstance(value, torch.Tensor):
        if id(value) not in done:
            done[id(value)] = value, convert(value)  # the original is kept, so that no other tensor takes its id
        return done[id(value)][1]
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        mapping.update({key: _converted(item, convert, done) for key, item in value.items()})
        return mapping
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_converted(item, convert, done) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: _converted(getattr(value, name), convert, done) for name in names})
    return value
