"""Prompts to generate from, for PPO, GRPO and other online RL."""

from itertools import compress
from typing import Any

from aligner_data.batching.layout import split_by
from aligner_data.batching.sequences import INPUT_IDS
from aligner_data.encoding.encoder import Encoded
from aligner_data.encoding.rules import EncodingRules
from aligner_data.reading.records.example import Example, Plain
from aligner_data.reading.records.needs import Needs
from aligner_data.tasks.sample import Sample
from aligner_data.tasks.task import RankStep, Task


class Ppo(Task):
    """A sample is a prompt, kept both as tokens and as the messages or text that it was made from."""

    name = "ppo"
    also_serves = ("grpo", "rloo", "reinforce", "gspo", "dapo", "rl", "rlhf", "rlvr", "online_dpo")
    use = "generate"
    why_not_packed = "generation needs a row a prompt"
    compares_extras = True  # they hold the answer that the reward is taken from
    sequence_names = ("prompt",)
    takes_images = True
    needs = Needs(
        task=name,
        takes="prompt",
        detected=("messages", "sharegpt", "alpaca", "preference", "prompt", "text", "tokens"),
        choosable=("prompt_completion",),
        nearest="prompt",
    )
    encoding = EncodingRules(task=name, prompt_only=True, has_targets=False, train_on={"all": "assistant"})

    def sample(self, example: Example, encoded: Encoded) -> Sample:
        sample, (prompt,) = super().sample(example, encoded), example.sides
        text = prompt.prompt if isinstance(prompt, Plain) else None
        sample.documents["prompt"] = encoded.prompt or {"text": text}
        return sample

    def prompts(self, step: RankStep) -> list[dict[str, Any]]:
        columns, lengths = step.own_sequences
        all_ids = compress(split_by(columns[INPUT_IDS], lengths.tolist()), step.places < step.size)
        return [{INPUT_IDS: ids.tolist(), **each} for ids, each in zip(all_ids, step.documents("prompt"), strict=True)]
