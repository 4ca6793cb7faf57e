"""Adds the images to a rank's micro-batches. They are decoded only when their step is asked for."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch.nn.functional import pad

from aligner_data.batching.filler import IGNORED_LABEL
from aligner_data.batching.huggingface import HuggingFaceLayout
from aligner_data.batching.layout import Layout, round_up, split_by
from aligner_data.batching.sequences import INPUT_IDS
from aligner_data.cache.processes import usable_cores
from aligner_data.cache.source import CachedSource
from aligner_data.dataset.selection import Samples
from aligner_data.errors import BadRow, ConfigError, DataError
from aligner_data.images.image import Image
from aligner_data.images.positions import PackPositions
from aligner_data.images.processor import Processor
from aligner_data.loaders.collators import Gathered, TokenCollator
from aligner_data.loaders.planner import Plan
from aligner_data.reading.records.source import Source
from aligner_data.tasks.task import Task

_DECODED_AT_A_TIME = 64
Pixels = list[list[PIL.Image.Image]]  # for each of some sequences, its images
MicroBatch = dict[str, Any]


class ImageCollator(TokenCollator):
    """`readers` are by their number, as `sources` are. With `blanks`, every micro-batch runs the vision tower."""

    layout: HuggingFaceLayout

    def __init__(
        self,
        sources: Mapping[int, CachedSource],
        task: Task,
        layout: Layout,
        readers: Mapping[int, Source],
        processor: Processor,
        *,
        blanks: bool,
    ) -> None:
        super().__init__(sources, task, layout)
        if layout.cp_size > 1:
            raise ConfigError("Images cannot go with context parallelism, which would cut them. Use data parallelism.")
        self._in_memory = {number: each for number, each in readers.items() if each.keeps_images}
        self.processor, self._blanks = processor, blanks
        self._positions = PackPositions(processor) if layout.pack_to else None

    def gather(self, plan: Plan) -> Gathered:
        gathered = super().gather(plan)
        return gathered._replace(make_micro_batches=partial(self._with_images, plan, gathered))

    def reserved(self, samples: Samples) -> int:
        groups = self.by_source(samples, np.arange(len(samples.rows))) if self._blanks else []
        all_have_images = all(all(source.documents(samples.indices[own], "image_places")) for source, own, _ in groups)
        return 0 if all_have_images else len(self.processor.blank.ids)

    def pixels(self, source: int, index: int) -> Pixels:
        """One sample's images, decoded."""
        cached, indices = self.sources[source], np.array([index])
        (stored,), (places,) = (cached.documents(indices, name) for name in ("images", "image_places"))
        try:
            images = [Image.from_json(digest, each) for digest, each in stored.items()]
            if any(image.content is None for image in images):
                row = int(cached.describe(indices).rows[0])
                now = self._in_memory[source].images_of(row, self.task.needs)
                images = [now.get(image.digest, image) for image in images]
            decoded = {image.digest: image.pixels() for image in images}
        except BadRow as fault:
            raise DataError(f"{cached.where(index)}: {fault}") from None
        return [[decoded[digest] for digest, _ in own] for own in places or [[]] * cached.sequences_per_sample]

    def decode_all(self) -> None:
        """Decode every sample's images. Raises `DataError` for the first that cannot be."""
        with ThreadPoolExecutor(usable_cores()) as threads:  # Pillow lets go of the interpreter.
            for number, source in self.sources.items():
                for start in range(0, len(source), _DECODED_AT_A_TIME):
                    indices = range(len(source))[start : start + _DECODED_AT_A_TIME]
                    deque(threads.map(partial(self.pixels, number), indices), 0)

    def complete(self, micro_batch: MicroBatch, images: Pixels, where: Callable[[int], str] = str) -> MicroBatch:
        """Add all that the processor would give beside the ids. `where` names a sequence for a message."""
        input_ids = micro_batch[INPUT_IDS]
        if any(images):
            # Some processors give every sequence as many tiles as the largest has, and a pack has many sequences.
            numbers = [number for number, own in enumerate(images) if own or not self._positions]
            tensors, counts = self.processor.inputs([images[number] for number in numbers])
            rows = input_ids[0].split(micro_batch["cu_seq_lens_q"].diff().tolist()) if self._positions else input_ids
            for number, count in zip(numbers, counts, strict=True):
                if count != (own := int(np.isin(rows[number].numpy(), self.processor.image_ids).sum())):
                    raise DataError(
                        f"{where(number)}: the processor gives its images {count} tokens, and gave blank images of "
                        f"their sizes {own}. Lengths cannot be known with this processor and these "
                        "data.processor_kwargs. If it treats an image by its neighbours, set data.micro_batch_size=1."
                    )
            micro_batch |= tensors
        micro_batch |= self.processor.inputs_of_tokens(input_ids)
        if self._positions:
            micro_batch["position_ids"] = self._positions.of(micro_batch)
        return micro_batch

    def probe(self) -> tuple[MicroBatch, list[MicroBatch]]:
        """A pack of a sample with an image, one without and one with, and each of them as the processor gives it."""
        processor, words = self.processor, np.array(self.processor.ids_of("one two three"))
        image, ids = processor.blank
        images = [[image], [], [PIL.Image.radial_gradient("L").convert("RGB").resize(image.size)]]
        samples = [np.concatenate([words, ids, words]), words[::-1], np.concatenate([words[:2], ids, words])]
        alone = []
        for sample, own in zip(samples, images, strict=True):
            input_ids = torch.from_numpy(sample.copy())[None]
            inputs = {INPUT_IDS: input_ids, "attention_mask": torch.ones_like(input_ids)}
            alone.append(inputs | processor.inputs_of_tokens(input_ids) | (processor.inputs([own])[0] if own else {}))
        joined, lengths = np.concatenate(samples), [*map(len, samples)]
        pack = {INPUT_IDS: torch.from_numpy(joined)[None], **self.layout.boundaries(lengths, len(joined))}
        return self.complete(pack, images), alone

    def _with_images(self, plan: Plan, gathered: Gathered) -> list[MicroBatch]:
        samples, sides = plan.samples, len(self.task.sequence_names)
        micro_batches, prompts = gathered.make_micro_batches(), iter(gathered.prompts or ())
        for micro_batch, places in zip(micro_batches, split_by(plan.places, plan.counts), strict=True):
            real = [place for place in places.tolist() if place < len(samples.rows)]
            own = {place: (int(samples.sources[place]), int(samples.indices[place])) for place in real}
            decoded = {place: self.pixels(*sample) for place, sample in own.items()}
            for place, prompt in zip(real, prompts, strict=False):
                prompt["images"] = decoded[place][0]
            # A pack has a sample's sequences side by side. Padded rows have all first sequences first.
            order = [(place, side) for place in places.tolist() for side in range(sides)]
            order = order if self._positions else sorted(order, key=lambda each: each[1])
            images = [decoded[place][side] if place in decoded else [] for place, side in order]
            if self._blanks and not any(images):
                self._add_blank(micro_batch, images, [n for n, (place, _) in enumerate(order) if place in own] or [0])
            self.complete(micro_batch, images, partial(self._where, [own.get(place) for place, _ in order]))
        return micro_batches

    def _where(self, samples: Sequence[tuple[int, int] | None], number: int) -> str:
        sample = samples[number] if number < len(samples) else None
        return self.sources[sample[0]].where(sample[1]) if sample else "The blank image"

    def _add_blank(self, micro_batch: MicroBatch, images: Pixels, real_rows: list[int]) -> None:
        """Put a blank image into the padding, which grows if it has no room. No other token attends to it."""
        (image, ids), layout = self.processor.blank, self.layout
        width = micro_batch[INPUT_IDS].shape[1]
        if self._positions:
            lengths = micro_batch["cu_seq_lens_q"].diff().tolist()[: len(images)]
            row, used = 0, sum(lengths)
            images.append([image])
        else:
            used, row = min((int(micro_batch["attention_mask"][each].sum()), each) for each in real_rows)
            images[row] = [image]
        more = max(0, round_up(used + len(ids), layout.multiple) - width)
        is_left = layout.use == "generate"
        for name, fill in {INPUT_IDS: layout.pad_id, "attention_mask": 0, "labels": IGNORED_LABEL}.items():
            if name in micro_batch:
                micro_batch[name] = pad(micro_batch[name], (more, 0) if is_left else (0, more), value=fill)
        start = 0 if is_left else used
        micro_batch[INPUT_IDS][row, start : start + len(ids)] = torch.from_numpy(ids)
        if self._positions:
            micro_batch |= layout.boundaries([*lengths, len(ids)], width + more)
