"""A trainer's dataset as a source of the data module."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from aligner_data.huggingface.micro_batches import IGNORED

ROW = "aligner_data_row"  # the column that carries a row's number through TRL's filters and shuffles
PROMPT_IDS = "aligner_data_prompt_ids"  # the column for the tokens of GRPO's prompts
Row = Mapping[str, Any]
Reader = Callable[[Row], dict[str, Any]]  # gives the tokens of a prepared row, in the form that `read_prepared` takes

_ROWS_AT_A_TIME = 256
_ROLES = {"human": "user", "gpt": "assistant"}
_COLUMNS_OF_A_CHAT = (
    *("messages", "conversations", "prompt", "completion", "chosen", "rejected", "label", "margin"),
    *("tools", "chat_template_kwargs", "image", "images"),
)


class PreparedRows(Sequence[dict[str, Any]]):
    """A dataset that the trainer has tokenized, as the records of `schema=prepared`, numbered as the user's rows are.

    Without the column `ROW`, its rows count in order. `size` is the number of the user's rows, if that is known.
    """

    def __init__(self, dataset: Any, reader: Reader, size: int) -> None:
        is_numbered = ROW in column_names(dataset)
        self._dataset = dataset.with_format(None) if hasattr(dataset, "with_format") else dataset
        self._reader = reader
        self._block: dict[int, list[dict[str, Any]]] = {}  # the last that was read
        numbers = self._dataset.with_format("numpy")[ROW][:] if is_numbered else np.arange(len(dataset))
        self._order = numbers.argsort(kind="stable")
        self._starts = np.concatenate([[0], np.bincount(numbers, minlength=size if is_numbered else 0).cumsum()])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: Any) -> Any:
        block, place = divmod(range(len(self))[number], _ROWS_AT_A_TIME)
        if block not in self._block:
            self._block = {block: self._records(self._starts[block * _ROWS_AT_A_TIME :][: _ROWS_AT_A_TIME + 1])}
        return self._block[block][place]

    def _records(self, starts: np.ndarray) -> list[dict[str, Any]]:
        indices, dataset = self._order[starts[0] : starts[-1]].tolist(), self._dataset
        rows = dataset.__getitems__(indices) if hasattr(dataset, "__getitems__") else [dataset[i] for i in indices]
        return [
            {"samples": list(map(self._reader, rows[start:end])), "prompt": _prompt_of(rows[start])}
            if start < end
            else {"samples": [], "dropped": "too_long"}  # each of TRL's filters follows from its max_length
            for start, end in pairwise(starts - starts[0])
        ]

    def index_of(self, number: int, part: int) -> int:
        """Where a sample stands in the trainer's dataset."""
        return int(self._order[self._starts[number] + part])


def numbered(dataset: Any) -> Any:
    """A `datasets.Dataset` with the column `ROW`."""
    return without_our_columns(dataset).add_column(ROW, np.arange(len(dataset)))


def without_our_columns(dataset: Any) -> Any:
    """The dataset as the trainer would have had it."""
    ours = [name for name in column_names(dataset) if name in (ROW, PROMPT_IDS)]
    return dataset.remove_columns(ours) if ours else dataset


def as_table(rows: Any) -> Any:
    """Rows as a `datasets.Dataset`."""
    from datasets import Dataset

    return rows if isinstance(rows, Dataset) else Dataset.from_list(list(rows))


def column_names(dataset: Any) -> list[str]:
    """The stored columns of a `datasets.Dataset`, or the keys of a list's rows. What is computed on access has none."""
    if isinstance(dataset, list | tuple):
        return list(dataset[0]) if dataset and isinstance(dataset[0], Mapping) else []
    is_stored = hasattr(dataset, "format") and dataset.format["type"] != "custom"
    return dataset.column_names if is_stored else []


def is_only_tokens(dataset: Any, names: Collection[str]) -> bool:
    """Whether `labels` only masks the ids, and `attention_mask` hides none, as far as they are among `names`."""
    is_table = hasattr(dataset, "column_names")
    for rows in dataset.data.to_batches(_ROWS_AT_A_TIME) if is_table else dataset:
        found = {name: np.hstack(rows[name].to_numpy(False) if is_table else [rows[name]]) for name in names}
        ids, labels = found["input_ids"], found.get("labels", found["input_ids"])
        only_masks = len(labels) == len(ids) and np.all((labels == ids) | (labels == IGNORED))
        if not (only_masks and np.all(found.get("attention_mask", 1))):
            return False
    return True


def chat_columns(dataset: Any, *, has_labels: bool) -> Any:
    """The columns that TRL reads of a dataset of conversations. Any other dataset stays whole."""
    names = column_names(dataset)
    is_trls = {"messages", "conversations", "chosen"} & set(names) or {"prompt", "completion"} <= set(names)
    if not is_trls or not hasattr(dataset, "select_columns"):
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
