"""The `huggingface` layout: unshifted labels with -100, for `model(**micro_batch)`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from aligner_data.batching.layout import Layout, Side, stack

_IGNORED = -100


class HuggingFaceLayout(Layout):
    """Context-parallel peers get the same whole micro-batch: these models shard a sequence themselves."""

    def _padded(self, sides: Sequence[Side]) -> dict[str, Any]:
        shape = len(sides), self._width(max(len(ids) for ids, _ in sides))
        input_ids, labels = np.full(shape, self.pad_id, np.int64), np.full(shape, _IGNORED, np.int64)
        attention_mask = np.zeros(shape, np.int64)
        for row, (ids, mask) in enumerate(sides):
            place = row, slice(len(ids))
            input_ids[place] = ids
            attention_mask[place] = 1
            np.copyto(labels[place], ids, where=mask)
        return _tensors(input_ids=input_ids, attention_mask=attention_mask, labels=labels)

    def _packed(self, sides: Sequence[Side]) -> dict[str, Any]:
        lengths = [len(ids) for ids, _ in sides]
        width = self._width(sum(lengths))
        ids, mask = (np.concatenate(arrays) for arrays in zip(*sides, strict=True))
        labels = stack([np.where(mask, ids, _IGNORED)], width, _IGNORED)
        # Padding makes sequences of its own, short enough for a model's table of positions.
        lengths += [min(self.max_length, width - start) for start in range(len(ids), width, self.max_length)]
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        labels[0, offsets[:-1]] = _IGNORED  # or each sample's last token would learn to predict the next one's first
        tensors = _tensors(
            input_ids=stack([ids], width, self.pad_id),
            labels=labels,
            position_ids=(np.arange(width) - offsets[:-1].repeat(lengths))[None],
            cu_seq_lens_q=offsets,
            cu_seq_lens_k=offsets,
        )
        # With an attention_mask or a cache, transformers lets the samples attend to each other.
        return {**tensors, "max_length_q": max(lengths), "max_length_k": max(lengths), "use_cache": False}

    def _prompts(self, prompts: Sequence[np.ndarray]) -> dict[str, Any]:
        lengths = np.array([len(ids) for ids in prompts])
        width = self._width(int(lengths.max()))
        attended = np.arange(width) >= width - lengths[:, None]  # padded on the left, where generation ignores it
        input_ids = np.full(attended.shape, self.pad_id, np.int64)
        input_ids[attended] = np.concatenate(prompts)
        return _tensors(input_ids=input_ids, attention_mask=attended.astype(np.int64))

    def _loss_scale(self, global_loss_tokens: int) -> dict[str, Any]:
        return _tensors(num_items_in_batch=np.array(global_loss_tokens)) if self.task == "sft" else {}


def _tensors(**arrays: np.ndarray) -> dict[str, Any]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
