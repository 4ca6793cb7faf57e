"""All sources' samples under one running index, and the step from a planned deal to a `Batch`."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from aligner_data.batching.batch import Batch, SampleId
from aligner_data.batching.layout import Layout
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.selection import SampleIds
from aligner_data.errors import ConfigError
from aligner_data.loaders.collators import ItemCollator, TokenCollator
from aligner_data.loaders.planner import Plan


class Pool:
    """The dataset behind every loader of a `DataModule`. A spawned worker gets this, and maps the cache itself."""

    def __init__(self, corpus: Corpus, layout: Layout, collate_fn: Callable[..., Any] | None) -> None:
        numbers = {name: number for number, name in enumerate(corpus.sources)}
        specs = [*corpus.training, *corpus.validation.values()]
        datasets = {numbers[spec.name]: spec.dataset for spec in specs if spec.dataset is not None}
        if collate_fn is not None and not datasets:
            raise ConfigError("collate_fn applies to a torch Dataset, and no source is one. Use data.layout instead.")
        tokens = TokenCollator({numbers[name]: each for name, each in corpus.tokenized.items()}, corpus.task, layout)
        items = ItemCollator(datasets, collate_fn, layout)
        self.names = np.array(list(numbers), object)
        self.collators = [items if number in datasets else tokens for number in numbers.values()]
        self.first_indices = np.cumsum([0, *map(len, corpus.sources.values())])

    def __len__(self) -> int:
        return int(self.first_indices[-1])

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        number = int(self.first_indices.searchsorted(index, "right")) - 1
        return self.collators[number].item(number, index - int(self.first_indices[number]))

    def __getitems__(self, plan: Plan) -> Batch:
        """A DataLoader calls this with whatever its batch sampler yields."""
        samples, has_filler = plan.samples, -1 in plan
        real = plan.places[plan.places < len(samples.rows)] if has_filler else plan.places
        ids: list[SampleId | None] = list(SampleIds(self.names, samples.sources[real], samples.rows[real]))
        if has_filler:
            remaining = iter(ids)
            ids = [None if index == -1 else next(remaining) for index in plan]
        ends = zip(plan.counts, accumulate(plan.counts), strict=True)
        return Batch(
            **self.collators[samples.sources[0]].collate(plan)._asdict(),
            micro_batch_ids=[ids[stop - count : stop] for count, stop in ends],
            sample_parts=samples.parts[real].tolist(),
            group_ids=_group_ids(plan.groups, real),
            global_sample_ids=SampleIds(self.names, samples.sources, samples.rows),
            global_sample_parts=samples.parts.tolist(),
            span=plan.span,
        )


def _group_ids(groups: int | np.ndarray, places: np.ndarray) -> list[int]:
    return groups[places].tolist() if isinstance(groups, np.ndarray) else (places + groups).tolist()
