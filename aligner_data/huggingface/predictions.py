"""What `compute_metrics` and `predict` get: the model's outputs for each real row once, in the rows' order."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply, send_to_device
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer, find_batch_size, nested_concat

from aligner_data import Batch
from aligner_data.huggingface.micro_batches import IGNORED, MicroBatch


class Predictions:
    """Collects one evaluation's outputs from all processes, on the CPU. `predict` has it keep all of them."""

    def __init__(self, args: Any, compute_metrics: Callable[..., dict[str, Any]] | None, keeps_all: bool) -> None:
        self._compute = compute_metrics
        self._by_batch = args.batch_eval_metrics
        self._keeps_all = keeps_all or not self._by_batch
        self._included = {{"loss": "losses"}.get(name, name) for name in args.include_for_metrics}
        self._new_container = partial(EvalLoopContainer, args.eval_do_concat_batches, padding_index=IGNORED)
        self._containers: dict[str, EvalLoopContainer] = {}
        self._own: list[tuple[list[tuple[int, Any]], dict[str, Any]]] = []
        self._latest: dict[str, Any] = {}

    def add(self, micro_batch: MicroBatch, loss: Any, logits: Any, labels: Any, inputs: Any) -> None:
        """Take in one pass of this process. A pair has two rows, and all chosen rows come first."""
        if not micro_batch.samples or not (rows := find_batch_size(logits)):
            return
        size = len(micro_batch.samples)
        keys = [(row // size, micro_batch.samples[row % size]) for row in range(rows)]
        optional = {"inputs": inputs, "losses": None if loss is None else loss.repeat(rows)}
        outputs = {"predictions": logits, "label_ids": labels, **{name: optional[name] for name in self._included}}
        self._own.append((keys, send_to_device({k: v for k, v in outputs.items() if v is not None}, "cpu")))

    def end_step(self, batch: Batch) -> None:
        """Bring the passes of all processes into the step's order. Every process must call it."""
        passes, self._own = gather_object(self._own), []
        if not passes:
            return
        ids = zip(batch.global_sample_ids, batch.global_sample_parts, strict=True)
        places = {(*each, part): place for place, (each, part) in enumerate(ids)}
        keys = [(side, places[sample]) for own, _ in passes for side, sample in own]
        order = torch.tensor(sorted(range(len(keys)), key=keys.__getitem__))
        joined = reduce(partial(nested_concat, padding_index=IGNORED), [outputs for _, outputs in passes])
        self._measure_latest(is_last=False)
        self._latest = recursively_apply(lambda rows: rows[order] if rows.shape[:1] == order.shape else rows, joined)
        for name, value in self._latest.items() if self._keeps_all else ():
            self._containers.setdefault(name, self._new_container()).add(value)

    def finish(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """All outputs as numpy arrays, and the user's metrics."""
        arrays = {name: container.get_arrays() for name, container in self._containers.items()}
        if self._by_batch or not self._compute or "label_ids" not in arrays:
            return arrays, self._measure_latest(is_last=True) or {}
        return arrays, self._compute(EvalPrediction(**arrays))

    def _measure_latest(self, *, is_last: bool) -> dict[str, Any] | None:
        if self._by_batch and self._compute and "label_ids" in self._latest:
            return self._compute(EvalPrediction(**self._latest), compute_result=is_last)
        return None
