"""Means that do not depend on how samples were split into steps, ranks and micro-batches."""

import math
from collections import defaultdict

from aligner_data.training import ranks


class Metrics:
    """Keeps sums and weights apart until the end: a mean of means would give small batches too much weight."""

    def __init__(self) -> None:
        self._parts: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)

    def add(self, weight: int, **totals: float) -> None:
        """Count `weight` more tokens or samples, with each metric's sum over them."""
        for name, total in totals.items():
            self._parts[name].append((total, weight))

    def means(self) -> dict[str, float]:
        """Each metric's weighted mean over all ranks. Every rank must call it."""
        all_ranks = ranks.gather(self._parts)
        means = {}
        for name in sorted(set().union(*all_ranks)):
            totals, weights = zip(*(part for parts in all_ranks for part in parts[name]), strict=True)
            means[name] = math.fsum(totals) / max(sum(weights), 1)
        return means
