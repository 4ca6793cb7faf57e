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
        self._sources, self._pad_id, self._samples = collator.sources, collator.layout.pad_id, plan.samples
        self.size, self.loss_tokens = len(plan.samples.rows), int(plan.samples.loss_tokens.sum())
        self.places, self.counts = plan.places, plan.counts
        self._own_groups = self._groups(plan.places)
        self.own_sequences = self._read(plan.places, self._own_groups)

    def sequences(self, places: np.ndarray) -> Sequences:
        return self._read(places, self._groups(places))

    def _read(self, places: np.ndarray, groups: list[tuple[CachedSource, np.ndarray, np.ndarray]]) -> Sequences:
        found = [
            Sequences(source.sequences(self._samples.indices[own]), self._samples.lengths[own].ravel())
            for source, own, _ in groups
        ]
        if len(groups) == 1 and len(groups[0][1]) == len(places):
            return found[0]
        each, (missing,) = self._samples.lengths.shape[1], (places >= self.size).nonzero()
        like = found[0] if found else Sequences(self._any_source().sequences(self._samples.indices[:1]), missing)
        order = inverse(np.concatenate([*(slots for _, _, slots in groups), missing]))
        joined = concatenate([*found, filler(like, each * len(missing), self._pad_id)])
        return joined.take((order[:, None] * each + np.arange(each)).ravel())

    def values(self, places: np.ndarray, name: str, fill: float) -> np.ndarray:
        like = self._any_source().values(self._samples.indices[:1])[name]
        values = np.full((len(places), like.shape[1]), fill, like.dtype)
        for source, own, slots in self._groups(places):
            values[slots] = source.values(self._samples.indices[own])[name]
        return values

    def documents(self, name: str) -> list[Any]:
        found = [source.documents(self._samples.indices[own], name) for source, own, _ in self._own_groups]
        if len(found) <= 1:
            return found[0] if found else []
        documents = [document for each in found for document in each]
        return [documents[number] for number in np.concatenate([slots for *_, slots in self._own_groups]).argsort()]

    def _groups(self, places: np.ndarray) -> list[tuple[CachedSource, np.ndarray, np.ndarray]]:
        """For each source, its real samples among `places`, and where they stand in `places`."""
        (slots,) = (places < self.size).nonzero()
        if not len(slots):
            return []
        real = places[slots]
        if len(self._sources) == 1:
            return [(source, real, slots) for source in self._sources.values()]
        by_source = places_by_value(self._samples.sources[real])
        return [(self._sources[number], real[own], slots[own]) for number, own in by_source]

    def _any_source(self) -> CachedSource:
        """The source of the step's first sample, which shows what columns filler needs."""
        return self._sources[int(self._samples.sources[0])]
