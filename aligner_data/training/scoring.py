"""Runs a model on a micro-batch and scores the tokens that carry loss."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

NO_LABEL = -100


class Scores(NamedTuple):
    """One entry for each target token, row after row."""

    log_probs: torch.Tensor
    hidden_states: torch.Tensor


def score_targets(model: Any, micro_batch: Mapping[str, Any]) -> Scores:
    """Each target's log-probability, and the hidden state that predicts it. Padded or packed, filler included."""
    targets = micro_batch["labels"][:, 1:]
    is_target = targets != NO_LABEL
    inputs = {key: value for key, value in micro_batch.items() if key not in ("labels", "num_items_in_batch")}
    kept: list[torch.Tensor] = []

    # Logits take most of the memory, so prompts and padding get none. A hook, unlike a direct call of the
    # head, keeps what a model does to its logits afterwards, such as scaling or capping them.
    def keep_targets(_head: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        kept.append(arguments[0][:, :-1][is_target])
        return kept[0].unsqueeze(0)

    with model.get_output_embeddings().register_forward_pre_hook(keep_targets):
        logits = model(**(inputs | {"use_cache": False})).logits.squeeze(0)
    return Scores(-torch.nn.functional.cross_entropy(logits, targets[is_target], reduction="none"), kept[0])


def sum_by_sequence(values: torch.Tensor, micro_batch: Mapping[str, Any]) -> torch.Tensor:
    """Sum one value a target over each row of a padded micro-batch, or each segment of a packed one."""
    is_target = micro_batch["labels"] != NO_LABEL
    is_target[:, 0] = False
    sequences = (
        is_target[0].split(micro_batch["cu_seq_lens_q"].diff().tolist()) if is_packed(micro_batch) else is_target
    )
    return torch.stack([part.sum() for part in values.split([int(sequence.sum()) for sequence in sequences])])


def is_packed(micro_batch: Mapping[str, Any]) -> bool:
    """Whether the micro-batch is one row that holds its samples end to end."""
    return "cu_seq_lens_q" in micro_batch
