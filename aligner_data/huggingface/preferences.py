"""`DPOTrainer`, `RewardTrainer` and `KTOTrainer`: the loss is the mean over the real samples of the whole step."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from aligner_data import Batch, ConfigError, DataError
from aligner_data.huggingface.hooks import replaced
from aligner_data.huggingface.micro_batches import IGNORED, MicroBatch, Sample, rows_of
from aligner_data.huggingface.rows import Reader, Row, column_names
from aligner_data.huggingface.settings import Keys
from aligner_data.huggingface.trl_adapters import SupervisedAdapter


class PairAdapter(SupervisedAdapter):
    """An adapter for a trainer whose micro-batch has its chosen rows, and then its rejected ones."""

    task = "dpo"

    def _step_of(self, batch: Batch) -> list[MicroBatch]:
        ids = batch.global_sample_ids
        if self._is_port and self._place.dp_size == 1 and len(ids) % self.data.config.micro_batch_size:
            # TRL gives an epoch's short last micro-batch the weight of a full one.
            in_order = self.data.batch_of(ids, parts=batch.global_sample_parts)
            return self._weighted_as_in_trl(self._passes(in_order, self._rows))
        return super()._step_of(batch)

    def _inputs_of(self, tensors: dict[str, Any], real: list[int], size: int, extras: list[dict[str, Any]]) -> Any:
        pairs = real or [0]
        return _trls_rows(tensors, [*pairs, *(size + place for place in pairs)])


class DpoAdapter(PairAdapter):
    """A `DPOTrainer` whose batches come from a `DataModule`. It also takes `data=`, the data config."""

    arguments_class = "DPOConfig"

    def _reader(self, dataset: Any) -> Reader | None:
        if "prompt_ids" not in column_names(dataset):
            return None
        keeps_end = self.args.truncation_mode == "keep_end" and self.data_collator is self._library_collator
        return partial(_replies_of, ("chosen_ids", "rejected_ids"), keeps_end and self.data_collator.max_length)

    def _measured(self, inputs: Any, samples: list[Sample]) -> MicroBatch:
        chosen, rejected = (int(side.sum()) * bool(samples) for side in inputs["completion_mask"][:, 1:].chunk(2))
        counts = {"entropy": chosen + rejected, "mean_token_accuracy": chosen}
        counts |= {"logits/chosen": chosen, "logits/rejected": rejected}
        return replace(super()._measured(inputs, samples), metric_counts=counts)


class RewardAdapter(PairAdapter):
    """A `RewardTrainer` whose batches come from a `DataModule`. It also takes `data=`, the data config."""

    arguments_class = "RewardConfig"
    overlong = "drop"

    def _reader(self, dataset: Any) -> Reader | None:
        return _scored_sides if "chosen_ids" in column_names(dataset) else None

    def _open(self, given: Keys) -> None:
        super()._open(given)
        if self.data._images:
            raise ConfigError("The rows have images, and RewardTrainer reads only text. Use DPOTrainer or your loop.")

    def _inputs_of(self, tensors: dict[str, Any], real: list[int], size: int, extras: list[dict[str, Any]]) -> Any:
        inputs = super()._inputs_of(tensors, real, size, extras)
        del inputs["completion_mask"]
        # The model scores the last token that is not its own pad token.
        inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, self._text_tokenizer.pad_token_id)
        if any(each.get("margin") is not None for each in extras):
            try:
                inputs["margin"] = torch.tensor([float(each.get("margin") or 0) for each in extras])
            except (TypeError, ValueError) as error:
                raise DataError(f"The column margin enters the loss, and must hold numbers: {error}.") from error
        return inputs


class KtoAdapter(SupervisedAdapter):
    """A `KTOTrainer` whose batches come from a `DataModule`. It also takes `data=`, the data config."""

    task = "kto"
    arguments_class = "KTOConfig"

    def _reader(self, dataset: Any) -> Reader | None:
        return _judged_reply if "completion_ids" in column_names(dataset) else None

    def _inputs_of(self, tensors: dict[str, Any], real: list[int], size: int, extras: list[dict[str, Any]]) -> Any:
        places = real or [0]
        inputs: dict[str, Any] = {}
        for prefix, first in (("KL_", size), ("", 0)):
            rows = _trls_rows(tensors, [first + place for place in places])
            inputs |= {prefix + name: value for name, value in rows.items() if name != "desirable"}
        return inputs | {"label": tensors["desirable"][places]}

    def _measured(self, inputs: Any, samples: list[Sample]) -> MicroBatch:
        counts = dict.fromkeys(("entropy", "logits/chosen", "logits/rejected"), 0)
        targets, good = inputs["completion_mask"][:, 1:].sum(1), torch.as_tensor(inputs["label"]).bool()
        for side, rows in (("chosen", good), ("rejected", ~good)) if samples else ():
            counts |= dict.fromkeys((f"rewards/{side}", f"logps/{side}"), int(rows.sum()))
            counts[f"logits/{side}"] = int(targets[rows].sum())
            counts["entropy"] += counts[f"logits/{side}"]
        return replace(super()._measured(inputs, samples), metric_counts=counts)

    def _gathering(self, micro_batch: MicroBatch) -> Any:
        """The reference point is a mean over the ranks, so the gathers stay, less the ranks with only filler."""
        gather, real = self.accelerator.gather, micro_batch.real_ranks
        return replaced(self.accelerator, gather_for_metrics=lambda value, **_: gather(value.reshape(1))[real])


def _trls_rows(tensors: dict[str, Any], places: list[int]) -> dict[str, Any]:
    rows = rows_of(tensors, places)
    rows["completion_mask"] = (rows.pop("labels") != IGNORED).long()
    return rows


def _replies_of(names: tuple[str, ...], last: int | None, row: Row) -> Keys:
    """The prompt before each reply. With `last`, only so many tokens at the end of each are kept."""
    prompt, kept = row["prompt_ids"], slice(-last if last else None, None)
    return {
        "input_ids": [(prompt + row[name])[kept] for name in names],
        "loss_mask": [([0] * len(prompt) + [1] * len(row[name]))[kept] for name in names],
    }


def _scored_sides(row: Row) -> Keys:
    extras = {"margin": row["margin"]} if "margin" in row else {}
    return {"input_ids": [row["chosen_ids"], row["rejected_ids"]], "extras": extras}


def _judged_reply(row: Row) -> Keys:
    return _replies_of(("completion_ids",), None, row) | {"values": {"desirable": bool(row["label"])}}
