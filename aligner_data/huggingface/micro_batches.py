"""A micro-batch as a trainer runs it, and means that weigh each one by what it really holds."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from accelerate.utils import gather_object


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """One forward pass. The trainer's own `compute_loss` gives its mean loss, and these numbers say what that is worth.

    Attributes:
        inputs: What the trainer's own `training_step` takes.
        count: The targets, pairs or completions that the mean is over. It is 0 if all is filler.
        weight: The factor for the mean loss with which DDP's average over the ranks is the whole step's mean.
        tokens: Its tokens, without padding and filler.
        metric_counts: For each metric that is a mean over something else than the loss is, the number of those.
    """

    inputs: Any
    count: float
    weight: float
    tokens: int = 0
    metric_counts: dict[str, int] = field(default_factory=dict)


class Means:
    """Weighted means by name."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)

    def add(self, name: str, mean: float, count: float) -> None:
        """Take in a mean over `count` things. A mean over nothing is left out, whatever its value."""
        if count:
            self._sums[name] += mean * count
            self._counts[name] += count

    def add_metrics(self, metrics: dict[str, list[float]], micro_batch: MicroBatch) -> None:
        """Take in what TRL recorded for one micro-batch. Its NaN says that there was nothing to measure."""
        for name, values in metrics.items():
            for value in values:
                if not math.isnan(value):
                    self.add(name, value, micro_batch.metric_counts.get(name, micro_batch.count))

    def update(self, other: "Means") -> None:
        """Take in all that `other` has."""
        for name, mean in other.result().items():
            self.add(name, mean, other._counts[name])

    def over_ranks(self) -> "Means":
        """The means of all processes together. Every process must call it."""
        merged = Means()
        for means in gather_object([self]):
            merged.update(means)
        return merged

    def result(self) -> dict[str, float]:
        """Each name's mean."""
        return {name: total / self._counts[name] for name, total in self._sums.items()}
