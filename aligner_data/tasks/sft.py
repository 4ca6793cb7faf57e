"""Supervised fine-tuning: learn the replies of a conversation, or a text."""

from typing import Any

from aligner_data.batching.layout import Layout
from aligner_data.encoding.rules import EncodingRules
from aligner_data.reading.records.needs import Needs
from aligner_data.tasks.task import RankStep, Task


class Sft(Task):
    """A sample is one sequence, and its loss is the mean over the targets of the whole step."""

    name = "sft"
    also_serves = ("pretrain", "pt", "cpt", "chat", "instruct", "lm")
    takes_images = True
    needs = Needs(
        task=name,
        takes="reply",
        detected=("messages", "sharegpt", "alpaca", "prompt_completion", "text", "tokens"),
        choosable=("preference",),
        nearest="prompt_completion",
    )
    encoding = EncodingRules(task=name, can_split=True)

    def micro_batches(self, step: RankStep, layout: Layout) -> list[dict[str, Any]]:
        micro_batches = super().micro_batches(step, layout)
        for micro_batch in micro_batches:
            micro_batch |= layout.loss_scale(step.loss_tokens)
        return micro_batches
