"""All sources' kept rows under one running index, and the step from a planned deal to a `Batch`."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import Dataset, default_collate

from aligner_data.batching.batch import Batch, SampleId
from aligner_data.batching.layout import Layout
from aligner_data.batching.megatron import MegatronLayout, slice_for_context
from aligner_data.store.rows import Rows


class Plan(list[int]):
    """A rank's indices for one step, as any batch sampler yields them, and the rest that its `Batch` needs.

    A place counts through the step's real samples, and one past them is filler. In the list, filler is -1.
    """

    def __init__(
        self,
        *,
        indices: Sequence[int],
        ids: list[SampleId],
        places: list[list[int]],
        loss_tokens: int | None,
        first_group: int,
        span: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(indices[place] if place < len(ids) else -1 for each in places for place in each)
        self.indices, self.ids, self.places = indices, ids, places
        self.loss_tokens, self.first_group, self.span = loss_tokens, first_group, span


class Pool(Dataset[Any]):
    """The dataset behind every loader of a `DataModule`."""

    def __init__(self, sources: Mapping[str, Rows], layout: Layout, collate_fn: Callable[..., Any] | None) -> None:
        self.layout = layout
        self._collate_fn = collate_fn or default_collate
        self._sources = list(sources.items())
        self._firsts = list(accumulate(map(len, sources.values()), initial=0))
        self.first_index = dict(zip(sources, self._firsts, strict=False))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        _, rows, within = self.locate(range(len(self))[index])
        return rows.fetch(within)

    def locate(self, index: int) -> tuple[str, Any, int]:
        """The source's name, its rows, and the index among them."""
        number = bisect_right(self._firsts, index) - 1
        return *self._sources[number], index - self._firsts[number]

    def describe(self, indices: Iterable[int]) -> tuple[list[SampleId], list[list[int]] | None, int | None]:
        """The samples' ids, each one's side lengths, and their targets in all. A user's Dataset tells only ids."""
        located = [self.locate(index) for index in indices]
        ids = [SampleId(name, rows.row_number(within)) for name, rows, within in located]
        if located and not hasattr(located[0][1], "size"):
            return ids, None, None
        sizes = [rows.size(within) for _, rows, within in located]
        return ids, [lengths for lengths, _ in sizes], sum(targets for _, targets in sizes)

    def __getitems__(self, plan: Plan) -> Batch:
        """A DataLoader calls this with whatever its batch sampler yields."""
        real = len(plan.ids)
        micro_batches, extras, group_ids = [], [], []
        for places in plan.places:
            samples = []
            for place in places:
                if place < real:
                    _, rows, within = self.locate(plan.indices[place])
                    samples.append(rows.fetch(within))
                    extras.append(rows.extras(within))
                    group_ids.append(plan.first_group + place)
                else:
                    # Only a real row can stand in for one of a user's Dataset.
                    samples.append(self[plan.indices[0]] if plan.loss_tokens is None else None)
            micro_batches.append(self._collate(samples, plan.loss_tokens))
        return Batch(
            micro_batches=micro_batches,
            micro_batch_ids=[[plan.ids[place] if place < real else None for place in each] for each in plan.places],
            extras=extras,
            group_ids=group_ids,
            global_sample_ids=plan.ids,
            global_loss_tokens=plan.loss_tokens,
            span=plan.span,
        )

    def _collate(self, samples: list[Any], loss_tokens: int | None) -> Any:
        if loss_tokens is not None:
            return self.layout.collate(samples, loss_tokens)
        micro_batch = self._collate_fn(samples)
        if isinstance(self.layout, MegatronLayout) and self.layout.cp_size > 1:
            return slice_for_context(micro_batch, self.layout.cp_rank, self.layout.cp_size)
        return micro_batch


@dataclass(frozen=True)
class Selection:
    """Some rows of some sources, counted one after another: what a training mix or a validation set draws from."""

    first_indices: Sequence[int]  # of each source in the pool
    chosen: Sequence[np.ndarray | range]  # of each source, the indices among its kept rows

    def __len__(self) -> int:
        return sum(map(len, self.chosen))

    def pool_indices(self, indices: np.ndarray) -> list[int]:
        """Where these rows of the selection are in the pool."""
        starts = list(accumulate(map(len, self.chosen), initial=0))
        found = []
        for index in indices.tolist():
            number = bisect_right(starts, index) - 1
            found.append(self.first_indices[number] + int(self.chosen[number][index - starts[number]]))
        return found
