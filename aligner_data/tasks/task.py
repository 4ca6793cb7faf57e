"""What every task says about itself, and what it is given to make a step's tensors from."""

from collections.abc import Callable
from functools import reduce
from typing import Any, ClassVar, Protocol

import numpy as np

from aligner_data.batching.layout import Layout, Use
from aligner_data.batching.sequences import INPUT_IDS, LOSS_MASK, Sequences
from aligner_data.encoding.encoder import Encoded
from aligner_data.encoding.rules import EncodingRules
from aligner_data.reading.records.example import Example
from aligner_data.reading.records.needs import Needs
from aligner_data.tasks.sample import Sample


class RankStep(Protocol):
    """One step as one rank sees it. A place counts the step's samples in stream order; from `size` on it is filler."""

    size: int
    loss_tokens: int  # of the whole step
    places: np.ndarray  # this rank's, micro-batch after micro-batch
    counts: list[int]  # how many of them each micro-batch takes
    own_sequences: Sequences  # those of `places`

    def sequences(self, places: np.ndarray) -> Sequences:
        """The sequences of any of the step's samples, sample after sample."""

    def values(self, places: np.ndarray, name: str, fill: float) -> np.ndarray:
        """A row of the column `name` for each sample, and of `fill` for filler."""

    def documents(self, name: str) -> list[Any]:
        """The document `name` of each of this rank's real samples."""


class Task:
    """One kind of training: which schemas it reads, how a record becomes samples, and how they fill a micro-batch.

    Attributes:
        name: The value of `data.task`.
        also_serves: Other methods that take the same data, so that an error can point their users here.
        sequence_names: What `show` calls each sequence of a sample.
        needs: What the task takes from a record.
        encoding: How its examples become tokens.
        use: What the model does with the sequences, which decides the tensors that a layout makes.
        why_not_packed: The reason, if the task cannot be packed.
        takes_images: Whether its rows may hold images.
        compares_extras: Whether rows that differ only in their extras are different samples.
    """

    name: ClassVar[str]
    also_serves: ClassVar[tuple[str, ...]] = ()
    sequence_names: ClassVar[tuple[str, ...]] = ("sample",)
    needs: ClassVar[Needs]
    encoding: ClassVar[EncodingRules]
    use: ClassVar[Use] = "predict"
    why_not_packed: ClassVar[str | None] = None
    takes_images: ClassVar[bool] = False
    compares_extras: ClassVar[bool] = False

    def sample(self, example: Example, encoded: Encoded) -> Sample:
        """What the cache stores of one part of an example."""
        if self.encoding.has_targets:
            sequences = [{INPUT_IDS: ids, LOSS_MASK: mask} for ids, mask in encoded.sides]
        else:
            sequences = [{INPUT_IDS: ids} for ids, _ in encoded.sides]
        documents = {"extras": example.extras} if example.extras else {}
        return Sample(tuple(sequences), {}, documents | encoded.documents if encoded.documents else documents)

    def micro_batches(self, step: RankStep, layout: Layout) -> list[dict[str, Any]]:
        """This rank's tensors. Unless a task says otherwise, a micro-batch has its samples' sequences in order."""
        counts = [count * len(self.sequence_names) for count in step.counts]
        return layout.micro_batches(step.own_sequences, counts)

    def widths(self, lengths: np.ndarray, values: Callable[[str], np.ndarray], max_length: int) -> np.ndarray:
        """The longest row that each sample of a whole step brings to a padded micro-batch."""
        return reduce(np.maximum, lengths.T)

    def prompts(self, step: RankStep) -> list[dict[str, Any]] | None:
        """`Batch.prompts`, for a task that generates."""
        return None

    def describe(self, values: dict[str, np.ndarray]) -> dict[str, Any]:
        """What `show` prints of a sample's `values`, as JSON types."""
        return {}


def firsts_then_seconds(counts: list[int], firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """For micro-batches of `counts` samples with two rows each: each one's first rows, then its second rows."""
    micro_batch = np.arange(len(counts)).repeat(counts)
    return np.concatenate([firsts, seconds])[np.tile(micro_batch, 2).argsort(kind="stable")]
