"""All sources' samples under one running index, and the step from a planned deal to a `Batch`."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from aligner_data.batching.batch import Batch, SampleId
from aligner_data.batching.layout import Layout
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.selection import SampleIds
from aligner_data.errors import ConfigError
from aligner_data.loaders.collators import ItemCollator, TokenCollator
from aligner_data.loaders.planner import Plan

if TYPE_CHECKING:
    from aligner_data.loaders.images import ImageCollator

_LOOK_AHEAD_STEPS, _LOOK_AHEAD_TOKENS = 16, 2**18


class Pool:
    """The dataset behind every loader of a `DataModule`. A spawned worker gets this, and maps the cache itself."""

    def __init__(self, corpus: Corpus, layout: Layout, collate_fn: Callable[..., Any] | None, ranks: int) -> None:
        numbers = {name: number for number, name in enumerate(corpus.sources)}
        specs = [*corpus.training, *corpus.validation.values()]
        datasets = {numbers[spec.name]: spec.dataset for spec in specs if spec.dataset is not None}
        if collate_fn is not None and not datasets:
            raise ConfigError("collate_fn applies to a torch Dataset, and no source is one. Use data.layout instead.")
        sources = {numbers[name]: each for name, each in corpus.tokenized.items()}
        tokens = TokenCollator(sources, corpus.task, layout)
        self.images: ImageCollator | None = None
        # Text alone needs no positions in three dimensions, and so can be packed for any model.
        if corpus.processor and (corpus.has_images or not layout.pack_to):
            from aligner_data.loaders import images

            readers = {numbers[name]: each for name, each in corpus.readers.items()}
            blanks = ranks > 1 and corpus.has_images
            tokens = self.images = images.ImageCollator(
                sources, corpus.task, layout, readers, corpus.processor, blanks=blanks
            )
        self.widths, self.reserved = tokens.widths, tokens.reserved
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
        return _finished(*self._gather(plan))

    def batches(self, plans: Iterator[Plan]) -> Iterator[Batch]:
        """The batch of each plan, in this process.

        Writing a step's tensors empties the processor's cache, which makes all code after it several times slower. So
        everything else is done for some steps in a row.
        """
        count = 1  # so that a resume starts at once
        while block := list(islice(plans, count)):
            gathered = deque(map(self._gather, block))
            while gathered:
                yield _finished(*gathered.popleft())
            tokens = max(int(block[-1].samples.lengths.sum()), len(block[-1]))
            count = max(1, min(4 * count, _LOOK_AHEAD_STEPS, _LOOK_AHEAD_TOKENS // tokens))

    def _gather(self, plan: Plan) -> tuple[Batch, Callable[[], list[Any]]]:
        samples, has_filler = plan.samples, -1 in plan
        real = plan.places[plan.places < len(samples.rows)] if has_filler else plan.places
        ids: list[SampleId | None] = list(SampleIds(self.names, samples.sources[real], samples.rows[real]))
        if has_filler:
            remaining = iter(ids)
            ids = [None if index == -1 else next(remaining) for index in plan]
        ends = zip(plan.counts, accumulate(plan.counts), strict=True)
        gathered = self.collators[samples.sources[0]].gather(plan)
        batch = Batch(
            micro_batches=[],
            extras=gathered.extras,
            prompts=gathered.prompts,
            global_loss_tokens=gathered.global_loss_tokens,
            micro_batch_ids=[ids[stop - count : stop] for count, stop in ends],
            sample_parts=samples.parts[real].tolist(),
            group_ids=plan.group_ids,
            global_sample_ids=SampleIds(self.names, samples.sources, samples.rows),
            global_sample_parts=samples.parts.tolist(),
            span=plan.span,
        )
        return batch, gathered.make_micro_batches


def _finished(batch: Batch, make_micro_batches: Callable[[], list[Any]]) -> Batch:
    batch.micro_batches = make_micro_batches()
    return batch
