"""Finds out whether a model keeps the samples of a pack apart. Some ignore the boundaries without a word."""

from typing import Any

import numpy as np
import torch

from aligner_data import ConfigError

_SECOND_SAMPLE = [7, 8, 9, 10]
# In low precision, rounding moves the logits too. So a leak is measured against having no boundary at all.
_LARGEST_SHARE_OF_ROUNDING = 0.1


@torch.no_grad()
def check_packs_stay_apart(model: Any, device: torch.device) -> None:
    """Run four small packs through the model. Every process must call it, as the model may be sharded.

    Raises:
        ConfigError: If the logits of a pack's second sample depend on its first.
    """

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
    if leak > _LARGEST_SHARE_OF_ROUNDING * without_boundary:
        raise ConfigError(
            "The model lets packed samples attend to each other, so it would learn from its neighbours' text. "
            "Set data.pack_to=null."
        )
