"""A batch's prompts as the rows that `GRPOTrainer` generates from, equally many on every rank."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from accelerate.utils import gather_object

from aligner_data import ConfigError


class PromptRows(list[dict[str, Any]]):
    """A row for each generation on this rank: its `prompt` and its other columns. Filler comes last.

    Every process must build one at the same time.

    Args:
        prompts: This rank's part of `Batch.prompts`.
        extras: The same part of `Batch.extras`.
        columns: Columns that every row gets, as None if it has no value.

    Attributes:
        input_ids: The tokens of each row's prompt.
        real: The number of this rank's rows that are not filler.
        is_real: The same as a flag for each row of all ranks, in the order in which TRL gathers them.
    """

    def __init__(
        self, prompts: Sequence[dict[str, Any]], extras: Sequence[dict[str, Any]], columns: Iterable[str]
    ) -> None:
        rows = [_row(prompt, extra) for prompt, extra in zip(prompts, extras, strict=True)]
        self.input_ids = [[int(token) for token in prompt["input_ids"]] for prompt in prompts]
        self.real = len(rows)
        names, kinds = {name for row in rows for name in row}, {type(row["prompt"]) is str for row in rows}
        first = (rows[0], self.input_ids[0]) if rows else None
        counts, all_names, all_kinds, firsts = zip(*gather_object([(self.real, names, kinds, first)]), strict=True)
        if len(set().union(*all_kinds)) > 1:
            raise ConfigError(
                "This step has both conversations and plain texts as prompts, and GRPOTrainer decodes all of a step's "
                "completions as one kind. Set data.string_prompts=chat."
            )
        self.is_real = torch.arange(max(counts)).lt(torch.tensor(counts)[:, None]).flatten()
        for _ in range(max(counts) - self.real):
            row, input_ids = next(filter(None, firsts))
            rows.append(row)
            self.input_ids.append(input_ids)
        # TRL takes the names of the columns from the first row, and the sources of a blend may have different ones.
        empty = dict.fromkeys(sorted(set(columns).union(*all_names)))
        super().__init__({**empty, **row} for row in rows)

    @property
    def has_filler(self) -> bool:
        """Whether any rank has filler."""
        return not self.is_real.all()

    @property
    def real_share(self) -> float:
        """The share of the rows of all ranks that are not filler."""
        return int(self.is_real.sum()) / len(self.is_real)


def _row(prompt: dict[str, Any], extras: dict[str, Any]) -> dict[str, Any]:
    tools = {"tools": prompt["tools"]} if prompt.get("tools") else {}
    return {**extras, **tools, "prompt": prompt["messages"] if "messages" in prompt else prompt["text"]}
