"""From a rank's plan to its micro-batches, for each of the two kinds of source."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from aligner_data.batching.filler import switch_off_filler
from aligner_data.batching.grouping import inverse, places_by_value
from aligner_data.batching.layout import Layout, split_by
from aligner_data.batching.sequences import INPUT_IDS, LOSS_MASK, Sequences, concatenate, filler
from aligner_data.cache.source import CachedSource
from aligner_data.dataset.selection import Samples
from aligner_data.loaders.planner import Plan
from aligner_data.tasks.task import Task


class Gathered(NamedTuple):
    """The members of a `Batch` that depend on what its samples hold. The tensors are still to be made."""

    make_micro_batches: Callable[[], list[Any]]
    extras: list[dict[str, Any]]
    global_loss_tokens: int | None = None
    prompts: list[dict[str, Any]] | None = None


class SampleText(NamedTuple):
    """A sample as `show` prints it: the ids and the mask of each sequence, or the text of an opaque item."""

    sequences: dict[str, tuple[list[int], list[bool]] | str]
    values: dict[str, Any]


class TokenCollator:
    """Reads tokenized samples from the cache, and has the task arrange them. `sources` are by their number."""

    def __init__(self, sources: Mapping[int, CachedSource], task: Task, layout: Layout) -> None:
        self.sources, self.task, self.layout = sources, task, layout

    def gather(self, plan: Plan) -> Gathered:
        """Read the plan's samples."""
        step = _RankStep(self, plan)
        make = partial(self.task.micro_batches, step, self.layout)
        return Gathered(make, step.documents("extras"), step.loss_tokens, self.task.prompts(step))

    def widths(self, samples: Samples) -> np.ndarray:
        """The width of a padded micro-batch with each sample of a step alone."""
        values = partial(self.values, samples, np.arange(len(samples.rows)))
        return self.layout.padded_length(self.task.widths(samples.lengths, values, self.layout.max_length))

    def reserved(self, samples: Samples) -> int:
        """The tokens that a pack of some of these samples may gain when it is loaded."""
        return 0

    def values(self, samples: Samples, places: np.ndarray, name: str, fill: float = 0) -> np.ndarray:
        """A row of the column `name` for each of the places, and of `fill` for filler."""
        like = self.sources[samples.sources[0]].values(samples.indices[:1])[name]
        values = np.full((len(places), like.shape[1]), fill, like.dtype)
        for source, own, slots in self.by_source(samples, places):
            values[slots] = source.values(samples.indices[own])[name]
        return values

    def by_source(self, samples: Samples, places: np.ndarray) -> list[tuple[CachedSource, np.ndarray, np.ndarray]]:
        """For each source, its real samples among `places`, and where they stand in `places`."""
        (slots,) = (places < len(samples.rows)).nonzero()
        if not len(slots):
            return []
        real = places[slots]
        if len(self.sources) == 1:
            return [(source, real, slots) for source in self.sources.values()]
        return [(self.sources[number], real[own], slots[own]) for number, own in places_by_value(samples.sources[real])]

    def item(self, source: int, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids and the loss mask of each sequence of one sample."""
        indices = np.array([index])
        lengths, columns = self.sources[source].describe(indices).lengths[0], self.sources[source].sequences(indices)
        ids = columns[INPUT_IDS]
        mask = columns[LOSS_MASK] != 0 if LOSS_MASK in columns else np.zeros(len(ids), bool)
        return list(zip(split_by(ids, lengths.tolist()), split_by(mask, lengths.tolist()), strict=True))

    def text(self, source: int, index: int) -> SampleText:
        """One sample, for a person to read."""
        sequences = [(ids.tolist(), mask.tolist()) for ids, mask in self.item(source, index)]
        values = {name: rows[0] for name, rows in self.sources[source].values(np.array([index])).items()}
        return SampleText(dict(zip(self.task.sequence_names, sequences, strict=True)), self.task.describe(values))


class ItemCollator:
    """Hands the items of users' torch Datasets to their collate function. `datasets` are by their number."""

    def __init__(self, datasets: Mapping[int, Any], collate_fn: Callable[..., Any] | None, layout: Layout) -> None:
        self._datasets, self._collate_fn, self._layout = datasets, collate_fn, layout

    def gather(self, plan: Plan) -> Gathered:
        """A Dataset may be slow or random, so no item is read before its step is asked for."""
        return Gathered(partial(self._micro_batches, plan), [{} for index in plan if index != -1])

    def _micro_batches(self, plan: Plan) -> list[Any]:
        from torch.utils.data import default_collate

        sources, indices = plan.samples.sources.tolist(), plan.samples.indices.tolist()
        # Only a real item can stand in for one.
        stand_in = self.item(sources[0], indices[0]) if -1 in plan else None
        micro_batches = []
        for places in split_by(plan.places, plan.counts):
            items = [
                self.item(sources[place], indices[place]) if place < len(indices) else stand_in for place in places
            ]
            micro_batch = (self._collate_fn or default_collate)(items)
            switch_off_filler(micro_batch, (places >= len(indices)).tolist())
            micro_batches.append(self._layout.own_share(micro_batch))
        return micro_batches

    def item(self, source: int, index: int) -> Any:
        """What the Dataset has at `index`."""
        return self._datasets[source][index]

    def text(self, source: int, index: int) -> SampleText:
        """One item, for a person to read."""
        return SampleText({"item": repr(self.item(source, index))}, {})


class _RankStep:
    """`tasks.task.RankStep` over the cache. Each source is asked once for all its samples."""

    def __init__(self, collator: TokenCollator, plan: Plan) -> None:
        self._collator, self._samples, self.places, self.counts = collator, plan.samples, plan.places, plan.counts
        self.size, self.loss_tokens = len(plan.samples.rows), int(plan.samples.loss_tokens.sum())
        self._own_groups = collator.by_source(plan.samples, plan.places)
        self.own_sequences = self.sequences(plan.places)

    def sequences(self, places: np.ndarray) -> Sequences:
        collator, samples = self._collator, self._samples
        groups = self._own_groups if places is self.places else collator.by_source(samples, places)
        found = [
            Sequences(source.sequences(samples.indices[own]), samples.lengths[own].ravel()) for source, own, _ in groups
        ]
        if len(groups) == 1 and len(groups[0][1]) == len(places):
            return found[0]
        each, (missing,) = samples.lengths.shape[1], (places >= self.size).nonzero()
        like = found[0].columns if found else collator.sources[samples.sources[0]].sequences(samples.indices[:1])
        joined = concatenate([*found, filler(like, each * len(missing), collator.layout.pad_id)])
        order = inverse(np.concatenate([*(slots for _, _, slots in groups), missing]))
        return joined.take((order[:, None] * each + np.arange(each)).ravel())

    def values(self, places: np.ndarray, name: str, fill: float) -> np.ndarray:
        return self._collator.values(self._samples, places, name, fill)

    def documents(self, name: str) -> list[Any]:
        found = [source.documents(self._samples.indices[own], name) for source, own, _ in self._own_groups]
        if len(found) <= 1:
            return found[0] if found else []
        documents = [document for each in found for document in each]
        return [documents[number] for number in np.concatenate([slots for *_, slots in self._own_groups]).argsort()]
