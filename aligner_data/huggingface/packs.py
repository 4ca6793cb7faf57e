"""Packs in other shapes, and whether a model keeps their samples apart. Some ignore the boundaries without a word."""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from aligner_data import ConfigError
from aligner_data.huggingface.micro_batches import IGNORED

_PER_TOKEN = ("input_ids", "labels", "position_ids")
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


def unpacked(pack: dict[str, Any], samples: int) -> dict[str, Any]:
    """The first `samples` sequences of a pack, as padded rows."""
    lengths = pack["cu_seq_lens_q"].diff().tolist()
    ids, labels = (pack[name][0].split(lengths)[:samples] for name in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


def folded(pack: dict[str, Any], samples: int, most: int) -> dict[str, Any]:
    """The first `samples` sequences of a pack, as a few packed rows of at most `most` tokens."""
    if pack["position_ids"].ndim > 2 or pack["input_ids"].shape[1] <= most:
        return pack
    lengths = pack["cu_seq_lens_q"].diff().tolist()
    rows: list[list[int]] = []
    used: list[int] = []
    for sample in sorted(range(samples), key=lambda sample: -lengths[sample]):
        row = next((row for row, tokens in enumerate(used) if tokens + lengths[sample] <= most), len(rows))
        if row == len(rows):
            rows, used = [*rows, []], [*used, 0]
        rows[row].append(sample)
        used[row] += lengths[sample]

    def arranged(name: str, padding: int) -> torch.Tensor:
        sequences = pack[name][0].split(lengths)
        joined = [torch.cat([sequences[sample] for sample in row]) for row in rows]
        return pad_sequence(joined, batch_first=True, padding_value=padding)

    # Each padding token is a sequence of its own, since its position is 0.
    tensors = {name: arranged(name, IGNORED if name == "labels" else 0) for name in _PER_TOKEN}
    return {**tensors, "use_cache": False}
