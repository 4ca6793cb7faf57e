"""A step's prompts as the rows that `GRPOTrainer` generates from, equally many on every rank."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch

from aligner_data import ConfigError


class Prompt(NamedTuple):
    """One draw: its `prompt` and its other columns, and its tokens unless the trainer makes those."""

    row: dict[str, Any]
    input_ids: list[int] | None = None


class PromptRows(list[dict[str, Any]]):
    """This rank's slice of the rows of all ranks, among which each prompt stands once for each of its generations.

    As in TRL, a prompt's generations may lie on several ranks. Filler, in whole groups at the end, evens the slices.
    Each row has all of `columns`, since TRL takes their names from the first, and the sources of a blend may differ.
    """

    def __init__(self, prompts: Sequence[Prompt], generations: int, args: Any, columns: Iterable[str]) -> None:
        if len({type(each.row["prompt"]) is str for each in prompts}) > 1:
            raise ConfigError(
                "This step has both conversations and plain texts as prompts, and GRPOTrainer decodes all of a step's "
                "completions as one kind. Set data.string_prompts=chat."
            )
        groups = next(number for number in count(len(prompts)) if number * generations % args.world_size == 0)
        self.is_real = torch.arange(groups * generations) < len(prompts) * generations  # for the rows of all ranks
        self.real_share = len(prompts) / groups
        size = len(self.is_real) // args.world_size
        places = range(args.process_index * size, (args.process_index + 1) * size)
        own = [prompts[min(place // generations, len(prompts) - 1)] for place in places]
        self.real = int(self.is_real[places.start : places.stop].sum())  # of this rank's rows
        self.input_ids = [each.input_ids for each in own]
        empty = dict.fromkeys(sorted(set(columns).union(*(each.row for each in prompts))))
        super().__init__({**empty, **each.row} for each in own)


def has_images(row: dict[str, Any]) -> bool:
    """Whether a row that `rendered_prompt` made has an image."""
    contents = (message["content"] for message in row["prompt"]) if isinstance(row["prompt"], list) else ()
    return any(part["type"] == "image" for parts in contents if isinstance(parts, list) for part in parts)


def _with_images(prompt: dict[str, Any]) -> list[dict[str, Any]]:
    """The messages, with each image in its part, where TRL looks for it."""
    if "messages" not in prompt:
        raise ConfigError("GRPOTrainer takes images only in conversations. Set data.string_prompts=chat.")
    images = iter(prompt["images"])

    def filled(content: Any) -> Any:
        if isinstance(content, str):
            return content
        return [part | {"image": next(images)} if part["type"] == "image" else part for part in content]

    return [message | {"content": filled(message["content"])} for message in prompt["messages"]]


def rendered_prompt(prompt: dict[str, Any], extras: dict[str, Any]) -> Prompt:
    """One of `Batch.prompts`, with its `Batch.extras`."""
    tools = {"tools": prompt["tools"]} if prompt.get("tools") else {}
    row = {**extras, **tools, "prompt": prompt["messages"] if "messages" in prompt else prompt["text"]}
    if prompt.get("images"):
        row["prompt"] = _with_images(prompt)
    return Prompt(row, [int(token) for token in prompt["input_ids"]])
