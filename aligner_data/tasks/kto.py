"""KTO: one reply to a prompt, judged good or bad."""

from collections.abc import Callable
from typing import Any

import numpy as np

from aligner_data.batching.layout import Layout, split_by
from aligner_data.batching.sequences import FILLER_LENGTH, Sequences, concatenate
from aligner_data.encoding.encoder import Encoded
from aligner_data.encoding.rules import EncodingRules
from aligner_data.reading.records.example import Example
from aligner_data.reading.records.needs import Needs
from aligner_data.tasks.sample import Sample
from aligner_data.tasks.task import RankStep, Task, firsts_then_seconds


class Kto(Task):
    """A micro-batch has its B samples, and then B mismatched rows, from which the loss takes its reference point.

    Row B + i joins the prompt of sample i to the reply of the next sample of the whole step, so the pairing does not
    depend on the ranks.
    """

    name = "kto"
    also_serves = ("bco", "unpaired")
    needs = Needs(
        task=name,
        takes="reply",
        label="judgement",
        detected=("messages", "sharegpt", "alpaca", "prompt_completion"),
        nearest="prompt_completion",
    )
    # The label judges the last reply alone.
    encoding = EncodingRules(task=name, train_on={"assistant": "last_assistant", "all": "last_assistant"})
    why_not_packed = "each sample comes with a mismatched row, whose length depends on the rest of the step"

    def sample(self, example: Example, encoded: Encoded) -> Sample:
        sample = super().sample(example, encoded)
        sample.values["desirable"] = np.array([example.values["desirable"]], bool)
        sample.values["prompt_length"] = np.array([encoded.prompt_length], np.int32)
        return sample

    def micro_batches(self, step: RankStep, layout: Layout) -> list[dict[str, Any]]:
        from torch import from_numpy

        own, rows = step.own_sequences, np.arange(len(step.places))
        both = concatenate([own, _mismatched(step, layout.max_length)])
        order = firsts_then_seconds(step.counts, rows, rows + len(rows))
        micro_batches = layout.micro_batches(both.take(order), [2 * count for count in step.counts])
        labels = split_by(step.values(step.places, "desirable", False)[:, 0], step.counts)
        for micro_batch, desirable in zip(micro_batches, labels, strict=True):
            micro_batch["desirable"] = from_numpy(desirable)
        return micro_batches

    def widths(self, lengths: np.ndarray, values: Callable[[str], np.ndarray], max_length: int) -> np.ndarray:
        own, prompts = lengths[:, 0], values("prompt_length")[:, 0]
        return np.maximum(own, np.minimum(prompts + np.roll(own - prompts, -1), max_length))

    def describe(self, values: dict[str, np.ndarray]) -> dict[str, Any]:
        return {"desirable": bool(values["desirable"][0])}


def _mismatched(step: RankStep, max_length: int) -> Sequences:
    """For each of the rank's places, its prompt and the next sample's reply. Filler counts as all prompt."""
    is_real = (step.places < step.size) & (step.size > 1)
    pairs = np.where(is_real[:, None], (step.places[:, None] + [0, 1]) % step.size, step.size).ravel()
    sequences = step.sequences(pairs)
    prompt_lengths = step.values(pairs, "prompt_length", FILLER_LENGTH)[:, 0].astype(np.int64)
    starts, lengths = sequences.starts, prompt_lengths.copy()
    starts[1::2] += prompt_lengths[1::2]
    lengths[1::2] = np.minimum(sequences.lengths[1::2] - prompt_lengths[1::2], max_length - prompt_lengths[::2])
    return Sequences(sequences.slices(starts, lengths), lengths[::2] + lengths[1::2])
