"""Filler among a user's own items. It repeats a real item, so its loss must be switched off after the collate."""

from collections.abc import MutableMapping, Sequence
from typing import Any

IGNORED_LABEL = -100


def switch_off_filler(batch: Any, is_filler: Sequence[bool]) -> bool:
    """Take the loss off the rows that are filler, and say whether the batch has a key that can."""
    import torch

    def has_rows(key: str) -> bool:
        return isinstance(batch.get(key), torch.Tensor) and batch[key].shape[:1] == (len(is_filler),)

    if not isinstance(batch, MutableMapping):
        return False
    fills = {"loss_mask": 0} if has_rows("loss_mask") else {}
    # Beside a mask, Megatron's labels stay valid ids. A model that takes `input_ids` reads the labels alone.
    if (
        has_rows("labels")
        and batch["labels"].dtype in (torch.int32, torch.int64)
        and (not fills or "input_ids" in batch)
    ):
        fills["labels"] = IGNORED_LABEL
    if any(is_filler):
        for key, fill in fills.items():
            batch[key] = batch[key].index_fill(
                0, torch.tensor(is_filler, device=batch[key].device).nonzero()[:, 0], fill
            )
    return bool(fills)
