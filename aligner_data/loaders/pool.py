"""All sources' kept rows under one running index, and the step from a planned deal to a `Batch`."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset, default_collate

from aligner_data.batching.batch import Batch, SampleId
from aligner_data.batching.layout import Layout
from aligner_data.batching.megatron import MegatronLayout, slice_for_context
from aligner_data.cache.rows import CachedRows, Rows
from aligner_data.cache.shards import OFFSETS, ROW, TARGETS


class Samples(NamedTuple):
    """What is known of some samples before a token is read. A user's Dataset tells no lengths or targets."""

    indices: list[int]  # in the pool
    ids: list[SampleId]
    entries: list[list[int]]  # where each one's source keeps it
    lengths: np.ndarray | None  # a line for each sample, a column for each side
    loss_tokens: int | None


class Plan(list[int]):
    """A rank's indices for one step, as any batch sampler yields them, and the rest that its `Batch` needs.

    A place counts through the step's real samples, and one past them is filler. In the list, filler is -1.
    """

    def __init__(
        self, samples: Samples, places: list[list[int]], first_group: int = 0, span: tuple[int, ...] | None = None
    ) -> None:
        indices, real = samples.indices, len(samples.ids)
        super().__init__([indices[place] if place < real else -1 for each in places for place in each])
        self.samples, self.places, self.first_group, self.span = samples, places, first_group, span


class Pool(Dataset[Any]):
    """The dataset behind every loader of a `DataModule`."""

    def __init__(self, sources: Mapping[str, Rows], layout: Layout, collate_fn: Callable[..., Any] | None) -> None:
        self.sources, self.layout = sources, layout
        self._collate_fn = collate_fn or default_collate
        self._firsts = list(accumulate(map(len, sources.values()), initial=0))
        self.first_index = dict(zip(sources, self._firsts, strict=False))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        number = bisect_right(self._firsts, index) - 1
        rows = list(self.sources.values())[number]
        return rows.fetch(rows.entries(np.array([index - self._firsts[number]]))[0].tolist())

    def __getitems__(self, plan: Plan) -> Batch:
        """A DataLoader calls this with whatever its batch sampler yields."""
        _, ids, entries, _, loss_tokens = plan.samples
        # Only a real row can stand in for one of a user's Dataset.
        needs_row = loss_tokens is None and -1 in plan
        filler = self.sources[ids[0].source].fetch(entries[0]) if needs_row else None
        micro_batches, extras, group_ids = [], [], []
        for places in plan.places:
            samples = []
            for place in places:
                if place < len(ids):
                    rows, entry = self.sources[ids[place][0]], entries[place]
                    samples.append(rows.fetch(entry))
                    extras.append(rows.extras(entry))
                    group_ids.append(plan.first_group + place)
                else:
                    samples.append(filler)
            micro_batches.append(self._collate(samples, loss_tokens))
        return Batch(
            micro_batches=micro_batches,
            micro_batch_ids=[[ids[place] if place < len(ids) else None for place in each] for each in plan.places],
            extras=extras,
            group_ids=group_ids,
            global_sample_ids=ids,
            global_loss_tokens=loss_tokens,
            span=plan.span,
        )

    def _collate(self, samples: list[Any], loss_tokens: int | None) -> Any:
        if loss_tokens is not None:
            return self.layout.collate(samples, loss_tokens)
        micro_batch = self._collate_fn(samples)
        if isinstance(self.layout, MegatronLayout) and self.layout.cp_size > 1:
            return slice_for_context(micro_batch, self.layout.cp_rank, self.layout.cp_size)
        return micro_batch


class Selection:
    """Some rows of some sources, counted one after another: what a training mix or a validation set draws from."""

    def __init__(self, pool: Pool, chosen: Mapping[str, np.ndarray | range]) -> None:
        """`chosen` has each source's indices among its kept rows. A range stands for all of them, or for none."""
        self._parts = [(pool.sources[name], own) for name, own in chosen.items()]
        self._names = np.array(list(chosen), object)
        self._pool_firsts = np.array([pool.first_index[name] for name in chosen])
        self._firsts = np.cumsum([0, *map(len, chosen.values())])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def describe(self, indices: np.ndarray) -> Samples:
        """One or more rows of the selection. The work in Python goes by source, not by sample."""
        numbers = self._firsts.searchsorted(indices, "right") - 1
        indices, any_rows = indices - self._firsts[numbers], self._parts[numbers[0]][0]
        entries = np.empty((len(indices), any_rows.entry_size), np.int64)
        for number in set(numbers.tolist()):
            (rows, chosen), (places,) = self._parts[number], (numbers == number).nonzero()
            if not isinstance(chosen, range):
                indices[places] = chosen[indices[places]]
            entries[places] = rows.entries(indices[places])
        # The same as SampleId(source, row) for each, without a call in Python.
        pairs = zip(self._names[numbers].tolist(), entries[:, ROW].tolist(), strict=True)
        ids = list(map(tuple.__new__, repeat(SampleId), pairs))
        lengths, loss_tokens = None, None
        if isinstance(any_rows, CachedRows):
            lengths = entries[:, OFFSETS + 1 :] - entries[:, OFFSETS:-1]
            loss_tokens = int(entries[:, TARGETS].sum())
        return Samples((indices + self._pool_firsts[numbers]).tolist(), ids, entries.tolist(), lengths, loss_tokens)
