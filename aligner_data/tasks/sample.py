"""A sample: one thing that a step counts, as the cache stores it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(slots=True)
class Sample:
    """A few token sequences with named columns. All samples of a task have the same columns, of the same types.

    Attributes:
        sequences: For each sequence, its columns by name: one-dimensional arrays with a value for each token.
            `input_ids` (int32) is always there. Where `loss_mask` is, a token whose value is not zero is a target.
        values: Columns that belong to the whole sample, as one-dimensional numeric arrays, such as its scores.
        documents: What is not numeric, as JSON values by name, such as the row's `extras`. An empty one is left out.
    """

    sequences: tuple[dict[str, np.ndarray], ...]
    values: dict[str, np.ndarray] = field(default_factory=dict)
    documents: dict[str, Any] = field(default_factory=dict)
