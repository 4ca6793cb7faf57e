"""Preference pairs, for DPO, its variants and reward models."""

from aligner_data.encoding.rules import EncodingRules
from aligner_data.records.reading import Reading
from aligner_data.tasks.task import Task


class Dpo(Task):
    name = "dpo"
    sequence_names = ("chosen", "rejected")
    reading = Reading(task=name, takes="pair", detected=("preference",), nearest="preference")
    # A pair is compared on its replies alone.
    encoding = EncodingRules(task=name, is_pair=True, train_on={"all": "assistant"})
