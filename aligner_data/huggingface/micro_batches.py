"""A micro-batch as a trainer runs it, and means that weigh each one by what it really holds."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import gather_object

IGNORED = -100
Sample = tuple[str, int, int]  # its source, row and part


@dataclass(kw_only=True)
class MicroBatch:
    """One forward pass. The trainer's own `compute_loss` gives its loss, and these numbers say what that is worth."""

    inputs: Any  # what the trainer's own `training_step` takes
    count: float  # the targets, pairs or completions that its mean loss is over, and 0 if all is filler
    samples: list[Sample] = field(default_factory=list)  # the real ones
    tokens: int = 0  # without padding and filler
    metric_counts: dict[str, int] = field(default_factory=dict)  # of the metrics that are no mean over `count` things
    weight: float = 1.0  # with this factor, the average of the loss over the ranks is the whole step's loss
    items: torch.Tensor | None = None  # the `num_items_in_batch` for `compute_loss`
    passes: float = 1  # by which the trainer divides a loss that `items` has not divided
    real_ranks: torch.Tensor | None = None  # for each process, whether it has a real sample in this pass


def rows_of(tensors: dict[str, Any], rows: list[int]) -> dict[str, Any]:
    """Some rows of a padded micro-batch. What is not shaped like its ids, such as pixels, is passed on whole."""
    shape = tensors["input_ids"].shape
    return {name: value[rows] if getattr(value, "shape", None) == shape else value for name, value in tensors.items()}


def real_tokens(inputs: Any) -> int:
    """The tokens of a micro-batch, without its padding if a mask shows that."""
    if "attention_mask" in inputs and inputs["attention_mask"].ndim == 2:
        return int(inputs["attention_mask"].sum())
    return inputs["input_ids"].numel() if "input_ids" in inputs else 0


class Means:
    """Weighted means by name, which begin with all that `parts` hold."""

    def __init__(self, *parts: "Means") -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)
        for part in parts:
            for name, mean in part.result().items():
                self.add(name, mean, part._counts[name])

    def add(self, name: str, mean: float, count: float) -> None:
        """Take in a mean over `count` things. A mean over nothing is left out, whatever its value."""
        if count:
            self._sums[name] += mean * count
            self._counts[name] += count

    def over_ranks(self) -> "Means":
        """The means of all processes together. Every process must call it."""
        return Means(*gather_object([self]))

    def result(self) -> dict[str, float]:
        """Each name's mean."""
        return {name: total / self._counts[name] for name, total in self._sums.items()}
