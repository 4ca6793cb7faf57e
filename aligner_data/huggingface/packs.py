"""Packs in other shapes, and whether a model keeps their samples apart. Some ignore the boundaries without a word."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.nn.utils.rnn import pad_sequence

from aligner_data import ConfigError
from aligner_data.huggingface.micro_batches import IGNORED

Logits = Callable[[dict[str, Any]], torch.Tensor]

_BOUNDARIES = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "use_cache")
_PER_TOKEN = ("input_ids", "labels", "position_ids")
_SECOND_SAMPLE = [7, 8, 9, 10]
# Rounding can move the logits too. So a leak is measured as a share of the effect of having no boundary at all.
_ROUNDING_IN_FLOAT32, _ROUNDING_IN_LOW_PRECISION = 1e-4, 0.1


@torch.no_grad()
def check_packs_stay_apart(model: Any, args: Any, images: Any = None) -> None:
    """Run a few small packs through the model. Every process must call it, as the model may be sharded.

    Raises `ConfigError` if a sample's logits depend on its neighbours. `images` is the data's collator of images.
    """

    def logits(inputs: dict[str, Any]) -> torch.Tensor:
        return model(**send_to_device(inputs, args.device))["logits"][0].float()

    was_training = model.training
    model.eval()
    try:
        leak, without_boundary = _leak_with_images(logits, *images.probe()) if images else _leak_of_text(logits)
    finally:
        model.train(was_training)
    is_low = args.bf16 or args.fp16 or args.tf32 or any(each.dtype != torch.float32 for each in model.parameters())
    if leak > (_ROUNDING_IN_LOW_PRECISION if is_low else _ROUNDING_IN_FLOAT32) * without_boundary:
        raise ConfigError(
            "The model lets packed samples attend to each other, or gives them other positions than they have alone, "
            "so a pack would not give their loss. Set data.pack_to=null."
        )


def _leak_of_text(logits: Logits) -> tuple[float, float]:
    """How much a pack's first sample moves the logits of its second, with and without a boundary between them."""

    def second(first: list[int], lengths: list[int]) -> torch.Tensor:
        offsets = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32)
        pack = {
            "input_ids": torch.tensor([first + _SECOND_SAMPLE]),
            "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
            "seq_idx": torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(offsets.diff())[None],
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets),
            **dict.fromkeys(("max_length_q", "max_length_k"), max(lengths)),
            "use_cache": False,
        }
        return logits(pack)[-len(_SECOND_SAMPLE) :]

    def effect(lengths: list[int]) -> float:
        return (second([1, 2, 3, 4], lengths) - second([14, 13, 12, 11], lengths)).abs().mean().item()

    return effect([4, 4]), effect([8])


def _leak_with_images(logits: Logits, pack: dict[str, Any], samples: list[dict[str, Any]]) -> tuple[float, float]:
    """How far a pack's logits are from those of its samples alone, with and without its boundaries.

    Text would not show that an image has other positions in a pack, or that its mask lets tokens see their future.
    """
    alone = torch.cat([logits(sample) for sample in samples])
    joined = {name: value for name, value in pack.items() if name not in _BOUNDARIES}
    joined["attention_mask"] = torch.ones_like(pack["input_ids"])
    return (logits(pack) - alone).abs().mean().item(), (logits(joined) - alone).abs().mean().item()


def unpacked(pack: dict[str, Any], samples: int) -> dict[str, Any]:
    """The first `samples` sequences of a pack, as padded rows."""
    lengths, shape = pack["cu_seq_lens_q"].diff().tolist()[:samples], pack["input_ids"].shape
    inputs = {name: value for name, value in pack.items() if name not in _BOUNDARIES}
    # The padding may hold a blank image, whose tokens have to stay with its pixels.
    rest = shape[1] - sum(lengths) if _has_images(pack) else 0
    sizes = [*lengths[:-1], lengths[-1] + rest]
    for name, value in inputs.items():
        if value.shape == shape:
            rows = list(value[0, : sum(sizes)].split(sizes))
            inputs[name] = pad_sequence(rows, batch_first=True, padding_value=IGNORED if name == "labels" else 0)
    return inputs | {"attention_mask": (torch.arange(max(sizes)) < torch.tensor(lengths)[:, None]).long()}


def _has_images(pack: dict[str, Any]) -> bool:
    return bool(pack.keys() - {*_PER_TOKEN, *_BOUNDARIES})


def folded(pack: dict[str, Any], samples: int, most: int) -> dict[str, Any]:
    """The first `samples` sequences of a pack, as a few packed rows of at most `most` tokens."""
    if _has_images(pack) or pack["input_ids"].shape[1] <= most:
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
