"""From a step over all ranks to one rank's plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from aligner_data.batching.deal import MicroBatch, deal_by_length, deal_in_order, deal_packed
from aligner_data.loaders.pool import Plan, Pool, Selection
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
        indices = selection.pool_indices(step.indices)
        ids, lengths, loss_tokens = self.pool.describe(indices)
        own = self.deal(step, lengths)[self.rank]
        places = [[place for place in each for _ in range(self.samples_per_prompt)] for each in own]
        return Plan(
            indices=indices,
            ids=ids,
            places=places,
            loss_tokens=loss_tokens,
            first_group=step.first_sample,
            span=step.span and tuple(step.span),
        )

    def plan_rows(self, indices: Sequence[int]) -> Plan:
        """Exactly these rows of the pool, in order, on this rank. Adjacent repeats are one prompt's generations."""
        draws, places = [], []
        for index, run in groupby(indices):
            for generation, _ in enumerate(run):
                if generation % self.samples_per_prompt == 0:
                    draws.append(index)
                places.append(len(draws) - 1)
        ids, lengths, loss_tokens = self.pool.describe(draws)
        micro_batches: list[MicroBatch] = []
        layout, room = self.pool.layout, 0
        for place in places:
            cost = sum(map(layout.packed_length, lengths[place])) if layout.capacity and lengths else 1
            if cost > room:
                micro_batches.append([])
                room = layout.capacity or self.micro_batch_size * self.samples_per_prompt
            micro_batches[-1].append(place)
            room -= cost
        return Plan(indices=draws, ids=ids, places=micro_batches, loss_tokens=loss_tokens, first_group=0)

    def deal(self, step: Step, lengths: list[list[int]] | None) -> list[list[MicroBatch]]:
        """Each rank's micro-batches, given the side lengths of the step's samples."""
        layout, sizes = self.pool.layout, {"size": step.size, "micro_batch_size": self.micro_batch_size}
        if lengths and layout.capacity:
            costs = [sum(map(layout.packed_length, sides)) for sides in lengths]
            hands = deal_packed(costs, ranks=self.ranks, capacity=layout.capacity, balance=self.balance)
        elif lengths and self.balance and step.size > self.micro_batch_size:
            # A pair's sides are padded to one width, so the longer is what it costs.
            hands = deal_by_length([*map(max, lengths)], ranks=self.ranks, **sizes)
        else:
            hands = deal_in_order(ranks=self.ranks, **sizes)
        shift = step.rotation % self.ranks
        return hands[shift:] + hands[:shift]
