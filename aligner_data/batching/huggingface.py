"""The `huggingface` layout: unshifted labels with -100, for `model(**micro_batch)`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from aligner_data.batching.layout import Layout, Side, joined, padded, spans_of

_IGNORED = -100


class HuggingFaceLayout(Layout):
    """Context-parallel peers get the same whole micro-batch: these models shard a sequence themselves."""

    def _padded(self, sides: Sequence[Side]) -> dict[str, Any]:
        ids, mask, lengths = joined(sides)
        spans, width = spans_of(lengths), self._width(max(lengths))
        return {
            "input_ids": padded(ids, spans, width, self.pad_id),
            "attention_mask": _attended(lengths, width),
            "labels": padded(np.where(mask, ids, _IGNORED), spans, width, _IGNORED),
        }

    def _packed(self, sides: Sequence[Side]) -> dict[str, Any]:
        ids, mask, lengths = joined(sides)
        labels, whole, width = np.where(mask, ids, _IGNORED), [(0, len(ids))], self._width(len(ids))
        # Or each sample's last token would learn to predict the next one's first.
        labels[[start for start, _ in spans_of(lengths)]] = _IGNORED
        # Padding makes sequences of its own, short enough for a model's table of positions.
        lengths += [min(self.max_length, width - start) for start in range(len(ids), width, self.max_length)]
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        return {
            "input_ids": padded(ids, whole, width, self.pad_id),
            "labels": padded(labels, whole, width, _IGNORED),
            "position_ids": torch.from_numpy(np.arange(width) - offsets[:-1].repeat(lengths))[None],
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.from_numpy(offsets)),
            **dict.fromkeys(("max_length_q", "max_length_k"), max(lengths)),
            "use_cache": False,  # with a cache or an attention_mask, transformers lets the samples attend to each other
        }

    def _prompts(self, sides: Sequence[Side]) -> dict[str, Any]:
        ids, _, lengths = joined(sides)
        width = self._width(max(lengths))
        # On the left, because generation goes on from the last column.
        input_ids = padded(ids, spans_of(lengths), width, self.pad_id, left=True)
        return {"input_ids": input_ids, "attention_mask": _attended(lengths, width, left=True)}

    def _loss_scale(self, global_loss_tokens: int) -> dict[str, Any]:
        return {"num_items_in_batch": torch.from_numpy(np.array(global_loss_tokens))} if self.task == "sft" else {}


def _attended(lengths: list[int], width: int, *, left: bool = False) -> Any:
    return padded(np.ones(width, np.int64), [(0, length) for length in lengths], width, 0, left=left)
