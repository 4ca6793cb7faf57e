"""Supervised fine-tuning: learn the replies of a conversation, or a text."""

from aligner_data.encoding.rules import EncodingRules
from aligner_data.records.reading import Reading
from aligner_data.tasks.task import Task


class Sft(Task):
    name = "sft"
    reading = Reading(
        task=name,
        takes="reply",
        detected=("messages", "sharegpt", "alpaca", "prompt_completion", "text", "tokens"),
        choosable=("preference",),
        nearest="prompt_completion",
    )
    encoding = EncodingRules(task=name, can_split=True)
