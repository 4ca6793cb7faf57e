"""Preference pairs, for DPO, its variants and reward models."""

from typing import Any

import numpy as np

from aligner_data.batching.layout import Layout
from aligner_data.encoding.rules import EncodingRules
from aligner_data.reading.records.needs import Needs
from aligner_data.tasks.task import RankStep, Task, firsts_then_seconds


class Dpo(Task):
    """A sample is a pair. Padded, the chosen rows come first. Packed, each pair's sequences are adjacent."""

    name = "dpo"
    also_serves = ("rm", "reward", "reward_model", "preference", "orpo", "simpo", "cpo", "ipo", "rpo")
    sequence_names = ("chosen", "rejected")
    takes_images = True
    needs = Needs(task=name, takes="pair", detected=("preference",), nearest="preference")
    # A pair is compared on its replies alone.
    encoding = EncodingRules(task=name, is_pair=True, train_on={"all": "assistant"})

    def micro_batches(self, step: RankStep, layout: Layout) -> list[dict[str, Any]]:
        sequences = step.own_sequences
        if not layout.pack_to:
            chosen = np.arange(0, len(sequences.lengths), 2)
            sequences = sequences.take(firsts_then_seconds(step.counts, chosen, chosen + 1))
        return layout.micro_batches(sequences, [2 * count for count in step.counts])
