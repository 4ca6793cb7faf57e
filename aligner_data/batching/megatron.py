"""The `megatron` layout: each sample shifted by one, then sliced for context parallelism."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from aligner_data.batching.layout import Layout, Side, joined, padded, round_up, spans_of
from aligner_data.errors import ConfigError

_SEQUENCE_AXES = {"tokens": 1, "labels": 1, "loss_mask": 1, "position_ids": 1, "attention_mask": 2}


class MegatronLayout(Layout):
    """Labels are always valid ids, because Megatron's cross-entropy does not ignore -100."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.pack_to:
            _packed_seq_params()  # the import takes seconds: pay once, not in each epoch's new workers

    @property
    def multiple(self) -> int:
        return self.pad_to_multiple_of if self.task == "ppo" else math.lcm(self.pad_to_multiple_of, self._chunks)

    def packed_length(self, length: Any) -> Any:
        return round_up(length - 1, self._chunks)

    @property
    def _chunks(self) -> int:
        return 2 * self.cp_size if self.cp_size > 1 else 1

    def _padded(self, sides: Sequence[Side]) -> dict[str, Any]:
        ids, mask, lengths = joined(sides)
        inputs, width = [(start, stop - 1) for start, stop in spans_of(lengths)], self._width(max(lengths) - 1)
        tensors = {
            "tokens": padded(ids, inputs, width, self.pad_id),
            "labels": padded(ids[1:], inputs, width, self.pad_id),
            "loss_mask": padded(mask[1:].astype(np.float32), inputs, width, 0),
            "position_ids": torch.arange(width).repeat(len(sides), 1),
        }
        return _own_slice(tensors, [0, width], self.cp_rank, self.cp_size)

    def _packed(self, sides: Sequence[Side]) -> dict[str, Any]:
        lengths = [len(ids) - 1 for ids, _ in sides]
        starts = np.cumsum([0, *(self.packed_length(len(ids)) for ids, _ in sides)], dtype=np.int32)
        starts[-1] = width = self._width(int(starts[-1]))
        tokens, labels = np.full((2, 1, width), self.pad_id, np.int64)
        loss_mask, position_ids = np.zeros((1, width), np.float32), np.zeros((1, width), np.int64)
        for (ids, mask), start, length in zip(sides, starts, lengths, strict=False):
            place = 0, slice(start, start + length)
            tokens[place], labels[place], loss_mask[place] = ids[:-1], ids[1:], mask[1:]
            position_ids[place] = np.arange(length)
        arrays = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask, "position_ids": position_ids}
        tensors = {name: torch.as_tensor(array) for name, array in arrays.items()}
        offsets, padded_offsets = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)), torch.from_numpy(starts)
        longest = int(np.diff(starts).max())
        parameters = _packed_seq_params()(
            qkv_format="thd",
            cu_seqlens_q=offsets,
            cu_seqlens_kv=offsets,
            cu_seqlens_q_padded=padded_offsets,
            cu_seqlens_kv_padded=padded_offsets,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
        )
        return {**_own_slice(tensors, starts.tolist(), self.cp_rank, self.cp_size), "packed_seq_params": parameters}

    def _prompts(self, sides: Sequence[Side]) -> dict[str, Any]:
        ids, _, lengths = joined(sides)
        tokens = padded(ids, spans_of(lengths), self._width(max(lengths)), self.pad_id)
        return {"tokens": tokens, "lengths": torch.tensor(lengths)}


def slice_for_context(micro_batch: Any, cp_rank: int, cp_size: int) -> dict[str, Any]:
    """This rank's slice of a micro-batch that a user's Dataset made, such as megatron-core's GPTDataset."""
    tokens = micro_batch.get("tokens") if isinstance(micro_batch, Mapping) else None
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != 2 or tokens.shape[1] % (2 * cp_size):
        raise ConfigError(
            f"To be sliced for {cp_size} context-parallel ranks, a micro-batch must be a dict whose `tokens` has the "
            f"shape [batch, a multiple of {2 * cp_size}]. Pad to that, or set data.layout=huggingface to get it whole."
        )
    return _own_slice(micro_batch, [0, tokens.shape[1]], cp_rank, cp_size)


def _own_slice(micro_batch: Mapping[str, Any], offsets: Sequence[int], cp_rank: int, cp_size: int) -> dict[str, Any]:
    """Of each sequence, one early chunk and the matching late one, so that causal attention costs all ranks alike."""
    sliced = dict(micro_batch)
    if cp_size > 1:
        chunks = [cp_rank, 2 * cp_size - 1 - cp_rank]
        own = [np.arange(*span).reshape(2 * cp_size, -1)[chunks].ravel() for span in pairwise(offsets)]
        columns = torch.from_numpy(np.concatenate(own))
        for name in _SEQUENCE_AXES.keys() & sliced.keys():
            sliced[name] = sliced[name].index_select(min(_SEQUENCE_AXES[name], sliced[name].ndim - 1), columns)
    return sliced


def _packed_seq_params() -> Any:
    from megatron.core.packed_seq_params import PackedSeqParams

    return PackedSeqParams
