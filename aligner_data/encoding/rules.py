"""What a task asks of the encoder. Each task fills one of these in, so that the encoder need not know the tasks."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class EncodingRules:
    """How a task's examples become token sequences.

    Attributes:
        task: The task's name, for messages.
        prompt_only: The sequence is a prompt to generate from. It ends in the generation prompt, leaves room for
            `max_new_tokens`, and keeps its end when it is cut.
        has_targets: Some tokens carry loss, so a sequence in which none does is dropped.
        is_pair: The sequences are compared with each other, so they share their prompt's tokens and must differ.
        can_split: One example may give several samples, under `overlong=split` and `match_inference`.
        train_on: For each value of `data.train_on` that the task cannot follow, the one that it uses instead.
    """

    task: str
    prompt_only: bool = False
    has_targets: bool = True
    is_pair: bool = False
    can_split: bool = False
    train_on: Mapping[str, str] = field(default_factory=dict)
