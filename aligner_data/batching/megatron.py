"""The `megatron` layout: each sample shifted by one, then sliced for context parallelism."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from aligner_data.batching.grid import positions
from aligner_data.batching.layout import Layout, split_by
from aligner_data.batching.sequences import INPUT_IDS, LOSS_MASK, Sequences
from aligner_data.errors import ConfigError

_DATASET_AXES = {"tokens": 1, "labels": 1, "loss_mask": 1, "position_ids": 1, "attention_mask": 2}


class MegatronLayout(Layout):
    """Labels are always valid ids, because Megatron's cross-entropy does not ignore -100."""

    @property
    def shift(self) -> int:
        return int(self.use == "predict")

    @property
    def sequence_multiple(self) -> int:
        return 2 * self.cp_size if self.cp_size > 1 and self.use != "generate" else 1

    def micro_batches(self, sequences: Sequences, counts: Sequence[int]) -> list[dict[str, Any]]:
        from torch import from_numpy

        columns, lengths = self._columns(sequences)
        grid = self._grid(lengths, counts)
        cells: dict[str, np.ndarray] = {
            name: grid.spread(columns.pop(name), self.pad_id, np.int64)
            for name in ("tokens", "labels")
            if name in columns
        }
        cells |= {
            name: grid.spread(column, 0, np.float32 if name == LOSS_MASK else None) for name, column in columns.items()
        }
        if self.use != "generate":
            cells["position_ids"] = grid.spread(positions(lengths)) if self.pack_to else positions(grid.slots)
        micro_batches = grid.tensors(cells)
        slots_of_each, lengths_of_each = split_by(grid.slots, counts), split_by(lengths, counts)
        for micro_batch, slots, own_lengths in zip(micro_batches, slots_of_each, lengths_of_each, strict=True):
            offsets = np.cumsum([0, *slots], dtype=np.int32) if self.pack_to else (0, slots[0])
            if self.sequence_multiple > 1:
                micro_batch |= self._sliced(micro_batch, dict.fromkeys(cells, 1), offsets)
            if self.use != "predict":  # no mask says where these sequences end
                micro_batch["lengths"] = from_numpy(own_lengths.astype(np.int64))
            if self.pack_to:
                micro_batch["packed_seq_params"] = _packed_seq_params(from_numpy(offsets), int(slots.max()))
        return micro_batches

    def own_share(self, micro_batch: Any) -> Any:
        if self.cp_size == 1:
            return micro_batch
        import torch

        tokens = micro_batch.get("tokens") if isinstance(micro_batch, Mapping) else None
        if not isinstance(tokens, torch.Tensor) or tokens.ndim != 2 or tokens.shape[1] % (2 * self.cp_size):
            raise ConfigError(
                f"To be sliced for {self.cp_size} context-parallel ranks, a micro-batch must be a dict whose `tokens` "
                f"has the shape [batch, a multiple of {2 * self.cp_size}]. Pad to that, or set data.layout=huggingface "
                "to get it whole."
            )
        axes = {
            name: min(axis, micro_batch[name].ndim - 1) for name, axis in _DATASET_AXES.items() if name in micro_batch
        }
        return {**micro_batch, **self._sliced(micro_batch, axes, (0, tokens.shape[1]))}

    def import_dependencies(self) -> None:
        if self.pack_to:
            _packed_seq_params_class()  # the import takes seconds: pay once, not in each epoch's new workers

    def _columns(self, sequences: Sequences) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The columns under Megatron's names, and their lengths. To predict, n tokens give n - 1 inputs."""
        columns = dict(sequences.columns)
        ids = columns.pop(INPUT_IDS)
        if self.use != "predict":
            columns.pop(LOSS_MASK, None)
            return {"tokens": ids, **columns}, sequences.lengths
        has_next = np.ones(len(ids), bool)
        has_next[sequences.lengths.cumsum() - 1] = False
        targets = {name: column[1:][has_next[:-1]] for name, column in {"labels": ids, **columns}.items()}
        return {"tokens": ids[has_next], **targets}, sequences.lengths - 1

    def _sliced(self, tensors: Mapping[str, Any], axes: Mapping[str, int], offsets: Iterable[int]) -> dict[str, Any]:
        """Of each sequence, an early chunk and the matching late one, so that causal attention costs ranks alike."""
        from torch import from_numpy

        chunks = [self.cp_rank, 2 * self.cp_size - 1 - self.cp_rank]
        own = [np.arange(*span).reshape(2 * self.cp_size, -1)[chunks].ravel() for span in pairwise(offsets)]
        cells = from_numpy(np.concatenate(own))
        return {name: tensors[name].index_select(axis, cells) for name, axis in axes.items()}


def _packed_seq_params(offsets: Any, longest: int) -> Any:
    """One tensor of padded offsets stands in all four fields.

    Multi-token prediction reads only `cu_seqlens_q`, and Transformer Engine turns FlashAttention off unless the plain
    and the padded offsets are one object. Padding follows a sequence's tokens, so causal attention never sees it.
    """
    kind = _packed_seq_params_class()
    fields = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"), offsets)
    if "total_tokens" in kind.__dataclass_fields__:  # from megatron-core 0.17 on, for Mamba layers
        fields["total_tokens"] = int(offsets[-1])
    return kind(qkv_format="thd", max_seqlen_q=longest, max_seqlen_kv=longest, **fields)


def _packed_seq_params_class() -> Any:
    try:
        from megatron.core.packed_seq_params import PackedSeqParams
    except ImportError as error:
        raise ConfigError(
            f"layout=megatron with pack_to needs megatron-core, which cannot be imported: {error}. Install it with "
            "`pip install megatron-core` (it has wheels for Linux and Python up to 3.13), or use layout=huggingface."
        ) from error
    return PackedSeqParams
