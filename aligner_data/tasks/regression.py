"""Regression: a conversation or a text with scores to predict, as for a reward model with several attributes."""

from typing import Any

import numpy as np

from aligner_data.batching.layout import Layout, split_by
from aligner_data.encoding.encoder import Encoded
from aligner_data.encoding.rules import EncodingRules
from aligner_data.reading.records.example import Example
from aligner_data.reading.records.needs import Needs
from aligner_data.tasks.sample import Sample
from aligner_data.tasks.task import RankStep, Task


class Regression(Task):
    """One sequence and K scores. A missing score is NaN in the cache, and a masked 0 in a micro-batch."""

    name = "regression"
    also_serves = ("regression_rm", "steerlm", "scores")
    needs = Needs(
        task=name,
        takes="reply",
        label="scores",
        detected=("messages", "sharegpt", "alpaca", "prompt_completion", "text", "tokens"),
        nearest="text",
    )
    encoding = EncodingRules(task=name, has_targets=False, train_on={"all": "assistant"})
    use = "score"

    def sample(self, example: Example, encoded: Encoded) -> Sample:
        sample = super().sample(example, encoded)
        sample.values["scores"] = np.array(example.values["scores"], np.float32)
        return sample

    def micro_batches(self, step: RankStep, layout: Layout) -> list[dict[str, Any]]:
        from torch import from_numpy

        micro_batches = super().micro_batches(step, layout)
        all_scores = split_by(step.values(step.places, "scores", np.nan), step.counts)
        for micro_batch, scores in zip(micro_batches, all_scores, strict=True):
            micro_batch |= {"scores": from_numpy(np.nan_to_num(scores)), "score_mask": from_numpy(~np.isnan(scores))}
        return micro_batches

    def describe(self, values: dict[str, np.ndarray]) -> dict[str, Any]:
        # Through text, so that the float32 nearest to 0.1 prints as 0.1.
        return {"scores": [None if np.isnan(score) else float(str(score)) for score in values["scores"]]}
