"""From a step over all ranks to one rank's plan."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, chain, islice, pairwise

import numpy as np

from aligner_data.batching import deal
from aligner_data.batching.layout import Layout, round_up
from aligner_data.batching.sequences import FILLER_LENGTH
from aligner_data.dataset.selection import Samples, Selection
from aligner_data.order.steps import Step

_LOOK_AHEAD_SAMPLES = 4096


class Plan(list[int]):
    """A rank's indices for one step, with -1 for filler, as any batch sampler yields them, and what a `Batch` needs."""

    samples: Samples  # the real ones of the whole step; a place counts through them, and one past them is filler
    places: np.ndarray  # this rank's, micro-batch after micro-batch
    counts: list[int]  # how many places each micro-batch has
    group_ids: list[int]  # of this rank's real samples
    span: tuple[int, ...] | None  # the step's place in the stream


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Plans from the cache's tables alone: no token is read, and no other rank is asked."""

    layout: Layout
    first_indices: np.ndarray  # where each source starts among the samples of all
    widths: Callable[[Samples], np.ndarray]
    reserved: Callable[[Samples], int]  # the room that each pack leaves, unless one sample alone needs it
    rank: int
    ranks: int
    micro_batch_size: int
    micro_batches_multiple_of: int
    balance: bool
    equal_micro_batches: bool
    samples_per_prompt: int

    def plans(self, steps: Iterable[Step], selection: Selection) -> Iterator[Plan]:
        """This rank's part of each step, whose indices count through `selection`."""
        # One step at first, so that a resume starts at once; then growing blocks, whose samples are looked up together.
        steps, count = iter(steps), 1
        while block := list(islice(steps, count)):
            samples = selection.describe(np.concatenate([step.indices for step in block]))
            edges = pairwise(accumulate((len(step.indices) for step in block), initial=0))
            yield from [self._plan(step, samples.between(*own)) for step, own in zip(block, edges, strict=True)]
            count = max(1, min(4 * count, _LOOK_AHEAD_SAMPLES // block[-1].size))

    def ranks_of(self, step: Step, samples: Samples) -> list[int]:
        """The rank that gets each sample."""
        ranks = [0] * (step.size + 1)
        for number, micro_batches in enumerate(self._deal(step, samples)):
            for place in chain.from_iterable(micro_batches):
                ranks[place] = (number - step.rotation) % self.ranks
        return ranks[: len(samples.rows)]

    def fill(self, steps: Iterable[Step], selection: Selection) -> float:
        """The share of these steps' slots that hold real tokens. Under a token budget, every pack counts as full."""
        layout, tokens, slots = self.layout, 0, 0
        for step in steps:
            samples = selection.describe(step.indices)
            tokens += int((samples.lengths - layout.shift).sum())
            # Filler's place is past the real ones.
            lengths = np.vstack([samples.lengths, np.full(samples.lengths.shape[1], FILLER_LENGTH)])
            for places in chain.from_iterable(self._deal(step, samples)):
                own = lengths.take(places, axis=0, mode="clip")
                if not layout.pack_to:
                    slots += own.size * layout.padded_length(int(own.max()))
                elif step.packs or layout.pack_fixed_shape:
                    slots += layout.pack_to
                else:
                    slots += round_up(int(layout.packed_length(own).sum()), layout.multiple)
        return tokens / slots

    def plan_samples(self, samples: Samples, places: list[int], group_ids: list[int]) -> Plan:
        """Exactly the samples at `places`, in order, on this rank."""
        costs, most = [1] * len(samples.rows), self.micro_batch_size * self.samples_per_prompt
        if capacity := self.layout.capacity:
            costs, most = self._packed_lengths(samples).tolist(), capacity - self.reserved(samples)
        counts, room = [], 0
        for place in places:
            if costs[place] > room:
                counts.append(0)
                room = most
            counts[-1] += 1
            room -= costs[place]
        plan = self._new_plan(samples, np.array(places), counts)
        plan.group_ids, plan.span = group_ids, None
        return plan

    def _deal(self, step: Step, samples: Samples) -> np.ndarray | list[list[deal.MicroBatch]]:
        if capacity := self.layout.capacity:
            lengths, ranks, balance = self._packed_lengths(samples), self.ranks, self.balance
            if step.packs:
                return deal.deal_packs(lengths, count=step.packs, ranks=ranks, capacity=capacity, balance=balance)
            capacity, multiple = capacity - self.reserved(samples), self.micro_batches_multiple_of
            return deal.deal_packed(lengths, ranks=ranks, capacity=capacity, balance=balance, multiple_of=multiple)
        sizes = {"size": step.size, "ranks": self.ranks, "micro_batch_size": self.micro_batch_size}
        if not (self.balance and step.size > self.micro_batch_size and samples.lengths.size):
            return deal.deal_in_order(**sizes)
        if self.equal_micro_batches:
            # A sample's sequences are padded to one width, so the longest is what it costs.
            return deal.deal_by_length(reduce(np.maximum, samples.lengths.T), **sizes)
        return deal.deal_unequally(self.widths(samples), count=step.size // self.micro_batch_size, ranks=self.ranks)

    def _plan(self, step: Step, samples: Samples) -> Plan:
        own = self._deal(step, samples)[(self.rank + step.rotation) % self.ranks]
        # Within a micro-batch, the samples are in stream order.
        places = np.sort(own).ravel() if isinstance(own, np.ndarray) else np.array([*chain(*map(sorted, own))])
        repeats = self.samples_per_prompt
        plan = self._new_plan(samples, places.repeat(repeats), [len(each) * repeats for each in own])
        plan.group_ids = [step.first_sample + place for place in plan.places.tolist() if place < len(step.indices)]
        plan.span = step.span
        return plan

    def _new_plan(self, samples: Samples, places: np.ndarray, counts: list[int]) -> Plan:
        firsts = self.first_indices[samples.sources.take(places, mode="clip")]
        indices = firsts + samples.indices.take(places, mode="clip")
        indices[places >= len(samples.rows)] = -1
        plan = Plan(indices.tolist())
        plan.samples, plan.places, plan.counts = samples, places, counts
        return plan

    def _packed_lengths(self, samples: Samples) -> np.ndarray:
        return self.layout.packed_length(samples.lengths).sum(axis=1)
