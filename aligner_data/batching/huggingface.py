"""The `huggingface` layout: unshifted labels with -100, for `model(**micro_batch)`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aligner_data.batching.filler import IGNORED_LABEL
from aligner_data.batching.grid import Grid, positions
from aligner_data.batching.layout import Layout, split_by
from aligner_data.batching.sequences import INPUT_IDS, LOSS_MASK, Sequences


class HuggingFaceLayout(Layout):
    """Context-parallel peers get the same whole micro-batch: these models shard a sequence themselves."""

    def micro_batches(self, sequences: Sequences, counts: Sequence[int]) -> list[dict[str, Any]]:
        # A prompt is padded on the left, because generation goes on from the last column.
        grid = self._grid(sequences.lengths, counts, pad_left=self.use == "generate")
        cells = {"input_ids": grid.spread(sequences.columns[INPUT_IDS], self.pad_id, np.int64)}
        if not self.pack_to:
            cells["attention_mask"] = grid.occupied.astype(np.int64)
            if self.cp_size > 1 and self.use != "generate":
                cells["position_ids"] = positions(grid.slots)
        if self.use == "predict":
            cells |= self._targets(sequences, grid, cells["input_ids"])
        for name in sorted(sequences.columns.keys() - {INPUT_IDS, LOSS_MASK}):
            cells[name] = grid.spread(sequences.columns[name])
        micro_batches = grid.tensors(cells)
        if self.pack_to:
            for micro_batch, lengths in zip(micro_batches, split_by(sequences.lengths, counts), strict=True):
                micro_batch |= self.boundaries(lengths.tolist(), micro_batch["input_ids"].shape[1])
        return micro_batches

    def loss_scale(self, global_loss_tokens: int) -> dict[str, Any]:
        from torch import from_numpy

        return {"num_items_in_batch": from_numpy(np.array(global_loss_tokens))}

    def _targets(self, sequences: Sequences, grid: Grid, input_ids: np.ndarray) -> dict[str, np.ndarray]:
        mask = grid.spread(sequences.columns[LOSS_MASK])
        if self.pack_to:
            mask[grid.slots.cumsum() - grid.slots] = 0  # or a sequence's last token would predict the next one's first
        labels = np.full(len(mask), IGNORED_LABEL)
        np.copyto(labels, input_ids, where=mask.astype(bool, copy=False))
        cells = {"labels": labels}
        if mask.dtype.kind == "f":  # weights, which the labels cannot hold
            cells[LOSS_MASK] = mask
        if self.cp_size > 1:  # once a sequence is cut, the model cannot shift across the cut
            cells["shift_labels"] = np.roll(labels, -1)
            cells["shift_labels"][grid.slots.cumsum() - 1] = IGNORED_LABEL
        return cells

    def boundaries(self, lengths: list[int], width: int) -> dict[str, Any]:
        """The keys that keep the sequences of a pack apart, in each of the forms that a kind of layer reads."""
        from torch import from_numpy

        # Padding makes sequences of its own, short enough for a model's table of positions.
        lengths += [min(self.max_length, width - start) for start in range(sum(lengths), width, self.max_length)]
        return {
            "position_ids": from_numpy(positions(np.array(lengths))[None]),
            "seq_idx": from_numpy(np.arange(len(lengths), dtype=np.int32).repeat(lengths)[None]),
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), from_numpy(np.cumsum([0, *lengths], dtype=np.int32))),
            **dict.fromkeys(("max_length_q", "max_length_k"), max(lengths)),
            "use_cache": False,  # with a cache or an attention_mask, transformers lets the samples attend to each other
        }
