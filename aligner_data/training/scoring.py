"""Runs a model on a micro-batch and scores the tokens that carry loss."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy

NO_LABEL = -100
# Small enough for the allocator to reuse its memory: with 49,000 logits a token, three times as fast as no chunks.
_CPU_CHUNK_TOKENS = 128
_GPU_CHUNK_TOKENS = 2048


class Scores(NamedTuple):
    """One entry for each target token, row after row."""

    log_probs: torch.Tensor
    hidden_states: torch.Tensor


def score_targets(model: Any, micro_batch: Mapping[str, Any]) -> Scores:
    """Run the model, and make logits only for the tokens that carry loss."""
    labels = micro_batch["labels"][:, 1:]
    is_target = labels != NO_LABEL
    targets, head = labels[is_target], model.get_output_embeddings()
    inputs = {key: value for key, value in micro_batch.items() if key not in ("labels", "num_items_in_batch")}

    def run_model(logit_count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """All targets' hidden states, and the model's logits for the first `logit_count` of them."""
        kept: list[torch.Tensor] = []

        def keep_targets(_head: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
            kept.append(arguments[0][:, :-1][is_target])
            return kept[0][:logit_count].unsqueeze(0)

        with head.register_forward_pre_hook(keep_targets):
            logits = model(**(inputs | {"use_cache": False})).logits.squeeze(0)
        return kept[0], logits

    # Logits take most of the memory, so prompts and padding get none, and targets get theirs a chunk at a time.
    hidden_states, first_logits = run_model(1)
    if torch.equal(first_logits, head(hidden_states[:1].unsqueeze(0)).squeeze(0)):
        size = _CPU_CHUNK_TOKENS if targets.is_cpu else _GPU_CHUNK_TOKENS
        chunks = zip(hidden_states.split(size), targets.split(size), strict=True)
        losses = torch.cat([cross_entropy(head(states), wanted, reduction="none") for states, wanted in chunks])
    else:  # The model scales or caps its logits, so it must make them all itself.
        hidden_states, logits = run_model(len(targets))
        losses = cross_entropy(logits, targets, reduction="none")
    return Scores(-losses, hidden_states)
