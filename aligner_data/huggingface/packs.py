"""Finds out whether a model keeps the samples of a pack apart. Some ignore the boundaries without a word."""

from typing import Any

import numpy as np
import torch

from aligner_data import ConfigError

_SECOND_SAMPLE = [7, 8, 9, 10]
# Rounding can move the logits too. So a leak is measured as a share of the effect of having no boundary at all.
_ROUNDING_IN_FLOAT32, _ROUNDING_IN_LOW_PRECISION = 1e-4, 0.1


@torch.no_grad()
def check_packs_stay_apart(model: Any, args: Any) -> None:
    """Run four small packs through the model. Every process must call it, as the model may be sharded.

    Args:
        model: The model as the trainer runs it.
        args: The trainer's arguments, which have its device and precision.

    Raises:
        ConfigError: If the logits of a pack's second sample depend on its first.
    """
    device = args.device

    def logits(first: list[int], lengths: list[int]) -> torch.Tensor:
        offsets = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)
        output = model(
            input_ids=torch.tensor([first + _SECOND_SAMPLE], device=device),
            position_ids=torch.cat([torch.arange(length, device=device) for length in lengths])[None],
            seq_idx=torch.arange(len(lengths), dtype=torch.int32, device=device).repeat_interleave(offsets.diff())[
                None
            ],
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets),
            **dict.fromkeys(("max_length_q", "max_length_k"), max(lengths)),
            use_cache=False,
        )
        return output["logits"][0, -len(_SECOND_SAMPLE) :].float()

    def effect_of_the_first_tokens(lengths: list[int]) -> float:
        return (logits([1, 2, 3, 4], lengths) - logits([14, 13, 12, 11], lengths)).abs().mean().item()

    was_training = model.training
    model.eval()
    try:
        leak, without_boundary = effect_of_the_first_tokens([4, 4]), effect_of_the_first_tokens([8])
    finally:
        model.train(was_training)
    is_low = args.bf16 or args.fp16 or args.tf32 or any(each.dtype != torch.float32 for each in model.parameters())
    if leak > (_ROUNDING_IN_LOW_PRECISION if is_low else _ROUNDING_IN_FLOAT32) * without_boundary:
        raise ConfigError(
            "The model lets packed samples attend to each other, so it would learn from its neighbours' text. "
            "Set data.pack_to=null."
        )
