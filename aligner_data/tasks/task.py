"""What every task says about itself."""

from typing import ClassVar

from aligner_data.encoding.encoder import Encoded
from aligner_data.encoding.rules import EncodingRules
from aligner_data.records.example import Example
from aligner_data.records.reading import Reading
from aligner_data.tasks.sample import INPUT_IDS, LOSS_MASK, Sample


class Task:
    """One kind of training: which schemas it reads, how a record becomes samples, and how they fill a micro-batch."""

    name: ClassVar[str]
    sequence_names: ClassVar[tuple[str, ...]] = ("sample",)
    reading: ClassVar[Reading]
    encoding: ClassVar[EncodingRules]

    def sample(self, example: Example, encoded: Encoded) -> Sample:
        """What the cache stores of one part of an example."""
        sequences = tuple([{INPUT_IDS: ids, LOSS_MASK: mask} for ids, mask in encoded.sides])
        return Sample(sequences, {}, {"extras": example.extras} if example.extras else {})
