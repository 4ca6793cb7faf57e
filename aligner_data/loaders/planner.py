"""From a step over all ranks to one rank's plan."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from aligner_data.batching.deal import MicroBatch, deal_by_length, deal_in_order, deal_packed
from aligner_data.loaders.pool import Plan, Pool, Samples, Selection
from aligner_data.order.steps import Step


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Plans from the cache's table of lengths alone: no token is read, and no other rank is asked."""

    pool: Pool
    rank: int
    ranks: int
    micro_batch_size: int
    balance: bool
    samples_per_prompt: int

    def plan(self, step: Step, selection: Selection) -> Plan:
        """This rank's part of `step`, whose indices count through `selection`."""
        samples = selection.describe(step.indices)
        places = self.deal(step, samples)[self.rank]
        if self.samples_per_prompt > 1:
            places = [[place for place in each for _ in range(self.samples_per_prompt)] for each in places]
        return Plan(samples, places, step.first_sample, step.span and tuple(step.span))

    def plan_rows(self, indices: list[int]) -> Plan:
        """Exactly these rows of the pool, in order, on this rank. Adjacent repeats are one prompt's generations."""
        draws, places = [], []
        for index, run in groupby(indices):
            for generation, _ in enumerate(run):
                if generation % self.samples_per_prompt == 0:
                    draws.append(index)
                places.append(len(draws) - 1)
        everything = Selection(self.pool, {name: range(len(rows)) for name, rows in self.pool.sources.items()})
        samples = everything.describe(np.array(draws)) if draws else Samples([], [], [], None, 0)
        costs, room = self._packed_lengths(samples) or [1] * len(draws), 0
        micro_batches: list[MicroBatch] = []
        for place in places:
            if costs[place] > room:
                micro_batches.append([])
                room = self.pool.layout.capacity or self.micro_batch_size * self.samples_per_prompt
            micro_batches[-1].append(place)
            room -= costs[place]
        return Plan(samples, micro_batches)

    def deal(self, step: Step, samples: Samples) -> list[list[MicroBatch]]:
        """Each rank's micro-batches."""
        capacity, sizes = self.pool.layout.capacity, {"size": step.size, "micro_batch_size": self.micro_batch_size}
        if capacity:
            hands = deal_packed(
                self._packed_lengths(samples), ranks=self.ranks, capacity=capacity, balance=self.balance
            )
        elif samples.lengths is not None and self.balance and step.size > self.micro_batch_size:
            # A pair's sides are padded to one width, so the longer is what it costs.
            hands = deal_by_length(samples.lengths.max(axis=1).tolist(), ranks=self.ranks, **sizes)
        else:
            hands = deal_in_order(ranks=self.ranks, **sizes)
        shift = step.rotation % self.ranks
        return hands[shift:] + hands[:shift]

    def _packed_lengths(self, samples: Samples) -> list[int]:
        """Empty without packing."""
        layout = self.pool.layout
        packed = layout.capacity and samples.lengths is not None
        return layout.packed_length(samples.lengths).sum(axis=1).tolist() if packed else []
