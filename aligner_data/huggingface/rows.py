"""A trainer's dataset as a source of the data module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

ROW = "aligner_data_row"  # the column that carries a row's number through TRL's filters and shuffles
Row = Mapping[str, Any]

_ROLES = {"human": "user", "gpt": "assistant"}
_COLUMNS_OF_A_CHAT = (
    *("messages", "conversations", "prompt", "completion", "chosen", "rejected", "label", "margin"),
    *("tools", "chat_template_kwargs", "image", "images"),
)


class PreparedRows(Sequence[dict[str, Any]]):
    """A dataset that the trainer has tokenized, as the records of `schema=prepared`, numbered as the user's rows are.

    Args:
        dataset: What the trainer made of the user's dataset. Without the column `ROW`, its rows count in order.
        sample_of: Gives the tokens of the row of `dataset` at an index, in the form that `read_prepared` takes.
        size: The number of the user's rows, if it is known.
    """

    def __init__(self, dataset: Any, sample_of: Callable[[Row, int], dict[str, Any]], size: int = 0) -> None:
        is_numbered = ROW in column_names(dataset)
        self._dataset = dataset.with_format(None) if hasattr(dataset, "with_format") else dataset
        self._sample_of = sample_of
        numbers = self._dataset.with_format("numpy")[ROW][:] if is_numbered else np.arange(len(dataset))
        self._order = numbers.argsort(kind="stable")
        self._starts = np.concatenate([[0], np.bincount(numbers, minlength=size if is_numbered else 0).cumsum()])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: Any) -> Any:
        number = range(len(self))[number]
        indices = self._order[self._starts[number] : self._starts[number + 1]].tolist()
        if not indices:
            return {"samples": [], "dropped": "too_long"}  # each of TRL's filters follows from its max_length
        rows = [self._dataset[index] for index in indices]
        return {"samples": list(map(self._sample_of, rows, indices)), "prompt": _prompt_of(rows[0])}

    def index_of(self, number: int, part: int) -> int:
        """Where a sample stands in the trainer's dataset."""
        return int(self._order[self._starts[number] + part])


def numbered(dataset: Any) -> Any:
    """A `datasets.Dataset` with the column `ROW`."""
    return without_numbers(dataset).add_column(ROW, np.arange(len(dataset)))


def without_numbers(dataset: Any) -> Any:
    """The dataset as the trainer would have had it."""
    return dataset.remove_columns(ROW) if ROW in column_names(dataset) else dataset


def column_names(dataset: Any) -> list[str]:
    """The stored columns of a `datasets.Dataset`, or the keys of a list's rows. What is computed on access has none."""
    if isinstance(dataset, list | tuple):
        return list(dataset[0]) if dataset and isinstance(dataset[0], Mapping) else []
    is_stored = hasattr(dataset, "column_names") and dataset.format["type"] != "custom"
    return dataset.column_names if is_stored else []


def chat_columns(dataset: Any, *, has_labels: bool) -> Any:
    """The columns that TRL reads of a dataset of conversations. Any other dataset stays whole."""
    names = column_names(dataset)
    if not hasattr(dataset, "select_columns") or not {"messages", "conversations", "prompt", "chosen"} & set(names):
        return dataset
    unread = [] if has_labels else ["label"]
    if "prompt" in names and "completion" not in names and "messages" in names:
        unread.append("prompt")
    return dataset.select_columns([name for name in names if name in _COLUMNS_OF_A_CHAT and name not in unread])


def _prompt_of(row: Row) -> list[dict[str, str]] | None:
    """The text by which a hold-out, `deduplicate` and `decontaminate` know the row."""
    value = next((row[name] for name in ("prompt", "messages", "chosen", "text") if row.get(name)), None)
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if not isinstance(value, list) or not all(isinstance(each, Mapping) and "role" in each for each in value):
        return None
    return [{"role": _ROLES.get(each["role"], each["role"]), "content": _text(each.get("content"))} for each in value]


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part.get("text") or "" if isinstance(part, Mapping) else str(part) for part in content)
    return str(content or "")
