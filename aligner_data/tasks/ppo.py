"""Prompts to generate from, for PPO, GRPO and other online RL."""

from aligner_data.encoding.rules import EncodingRules
from aligner_data.records.reading import Reading
from aligner_data.tasks.task import Task


class Ppo(Task):
    name = "ppo"
    sequence_names = ("prompt",)
    reading = Reading(
        task=name,
        takes="prompt",
        detected=("messages", "sharegpt", "alpaca", "preference", "prompt", "text", "tokens"),
        choosable=("prompt_completion",),
        nearest="prompt",
    )
    encoding = EncodingRules(task=name, prompt_only=True, has_targets=False, train_on={"all": "assistant"})
