"""`Trainer` and `SFTTrainer`: the loss is the mean over the targets of the whole step."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from aligner_data import Batch
from aligner_data.huggingface.arguments import refusals_on_our_rows
from aligner_data.huggingface.evaluation import Adapter
from aligner_data.huggingface.micro_batches import IGNORED, MicroBatch, Sample, rows_of
from aligner_data.huggingface.packs import check_packs_stay_apart, folded, unpacked
from aligner_data.huggingface.rows import Reader, Row, column_names, is_only_tokens
from aligner_data.huggingface.settings import Keys
from aligner_data.huggingface.trl_adapters import SupervisedAdapter

_TOKEN_COLUMNS = {"input_ids", "attention_mask", "labels"}


class TrainerAdapter(Adapter):
    """A `Trainer` whose batches come from a `DataModule`. It also takes `data=`, the data config."""

    task = "sft"
    arguments_class = "TrainingArguments"
    _has_tried_a_pack = False

    def prediction_step(self, model: Any, *others: Any, **keywords: Any) -> tuple[None, None, None]:
        """Evaluate a batch, if the model suits it."""
        self._try_a_pack(model)
        return super().prediction_step(model, *others, **keywords)

    def _run_step(self, model: Any, micro_batches: list[MicroBatch]) -> torch.Tensor:
        self._try_a_pack(model)
        return super()._run_step(model, micro_batches)

    def _try_a_pack(self, model: Any) -> None:
        # No sooner than the first step, because only then is the model on its device, wrapped and able to run.
        if self.data.config.pack_to is not None and not self._has_tried_a_pack:
            with self.compute_loss_context_manager():
                check_packs_stay_apart(model, self.args, self.data._images)
            self._has_tried_a_pack = True

    def _leaves_rows_to_the_trainer(self, keywords: Mapping[str, Any]) -> bool:
        """A plain `Trainer` tokenizes nothing, so without a collator the data module reads any rows of text."""
        names = set(column_names(self.train_dataset))
        is_text = "input_ids" not in names and names & {"messages", "conversations", "prompt", "instruction", "text"}
        has_collator = keywords.get("data_collator") is not None
        return super()._leaves_rows_to_the_trainer(keywords) and (has_collator or not is_text)

    def _reader(self, dataset: Any) -> Reader | None:
        return _tokens_of if "input_ids" in column_names(dataset) and self._is_causal else None

    def _needs_its_collator(self, dataset: Any) -> bool:
        self._set_signature_columns_if_needed()
        names = set(column_names(dataset))
        used = names.intersection(self._signature_columns) if self.args.remove_unused_columns else names
        is_plain = "input_ids" in used and used <= _TOKEN_COLUMNS and self.data_collator is self._library_collator
        return not (is_plain and is_only_tokens(dataset, used))

    @property
    def _is_causal(self) -> bool:
        can_generate = getattr(self.model, "can_generate", lambda: False)
        return can_generate() and not self.model.config.is_encoder_decoder

    @property
    def _keeps_micro_batches(self) -> bool:
        has_own_loss = self._is_port and (self.compute_loss_func is not None or not self.model_accepts_loss_kwargs)
        return has_own_loss or self._collates or super()._keeps_micro_batches

    @property
    def _collates(self) -> bool:
        return self._is_port and self._rows["train"].collate is not None

    def _inputs_of(self, tensors: dict[str, Any], real: list[int], size: int, extras: list[dict[str, Any]]) -> Any:
        inputs = {name: value for name, value in tensors.items() if name != "num_items_in_batch"}
        return inputs if "cu_seq_lens_q" in inputs else rows_of(inputs, real or [0])

    def _measured(self, inputs: Any, samples: list[Sample]) -> MicroBatch:
        micro_batch, labels = super()._measured(inputs, samples), inputs.get("labels")
        if torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point():
            is_shifted = self._is_causal or not self._is_port
            micro_batch.count = int((labels[:, int(is_shifted) :] != IGNORED).sum()) if samples else 0
            # Every rank must make each pass. Its weight is 0, but a mean over no target would be NaN even so.
            if not micro_batch.count and is_shifted and not (samples and self._keeps_micro_batches):
                inputs["labels"] = inputs["input_ids"].clone()
        micro_batch.items = torch.tensor(max(micro_batch.count, 1), device=self.args.device)
        if self.data.config.pack_to:
            micro_batch.tokens = int(inputs["cu_seq_lens_q"][len(samples)])  # a pack's padding comes after its samples
        return micro_batch

    def _validation_passes(self, batch: Batch, *, by_row: bool) -> list[MicroBatch]:
        micro_batches = super()._validation_passes(batch, by_row=by_row)
        for each in micro_batches if by_row and self.data.config.pack_to else ():
            each.inputs = unpacked(each.inputs, max(len(each.samples), 1))
        return micro_batches


class SftAdapter(SupervisedAdapter, TrainerAdapter):
    """An `SFTTrainer` whose batches come from a `DataModule`. It also takes `data=`, the data config."""

    arguments_class = "SFTConfig"
    metric_gather = "gather_for_metrics"
    _is_causal = True
    _trl_packs = False

    def _leaves_rows_to_the_trainer(self, keywords: Mapping[str, Any]) -> bool:
        args, names = self.args, set(column_names(self.train_dataset))
        has_our_masks = args.assistant_only_loss and keywords.get("data_collator") is None and "input_ids" not in names
        # TRL's collator would put loss on an image's tokens, and cannot pack them or fill in a blank one.
        has_images = names & {"image", "images"} and names & {"messages", "prompt"}
        has_our_images = has_images and not any(refusals_on_our_rows(args, keywords))
        return Adapter._leaves_rows_to_the_trainer(self, keywords) and not (has_our_masks or has_our_images)

    def _refusals(self, keywords: Mapping[str, Any]) -> Iterator[str]:
        yield from super()._refusals(keywords)
        is_all = self.args.completion_only_loss is False
        if is_all and self.args.assistant_only_loss and "completion" in column_names(self.train_dataset):
            yield "completion_only_loss=False: To train on a prompt's replies too, join the two columns into messages."

    def _arguments_to_build(self, keys: Keys) -> dict[str, Any]:
        ours = () if self._trl_tokenizes else ("assistant_only_loss", "packing", "padding_free")
        return super()._arguments_to_build(keys) | dict.fromkeys(ours, False)

    def _arguments_on_rows(self) -> Any:
        args = copy.copy(self.args)
        if self._is_port and args.completion_only_loss is None:
            args.completion_only_loss = self.completion_only_loss
        args.packing &= not self._trl_packs
        args.padding_free &= not (self._collates or self._trl_packs)
        if self._trl_tokenizes and self._prepare_again is None:  # TRL then neither cuts nor packs
            args.packing, args.max_length = False, None
        return args

    def _keys(self, given: Keys) -> Keys:
        keys, field = super()._keys(given), self.args.dataset_text_field
        if self._trl_tokenizes:
            return keys
        if self._formatting is not None and "transform" not in given:
            return keys | {"transform": self._transform}
        columns = {name: column for name, column in given.get("columns", {}).items() if column is not None}
        return keys if field == "text" else keys | {"columns": {"text": field, **columns}}

    @cached_property
    def _transform(self) -> Callable[[Row], Keys]:
        return partial(_formatted, self._formatting)

    def _tokenized(self, dataset: Any, processing_class: Any, args: Any, *others: Any) -> Any:
        """The data module shuffles and packs, so that a sample stays a row, unless only TRL can make the packs."""
        packing, *rest = others
        has_own_labels = "labels" in dataset.column_names and not is_only_tokens(dataset, ("input_ids", "labels"))
        if packing and (args.packing_strategy == "wrapped" or has_own_labels):
            self._trl_packs = args.packing
        else:
            if packing and args.packing_strategy == "bfd_split":
                args.max_length = None
            args.shuffle_dataset = args.use_liger_kernel = packing = False
        return super()._tokenized(dataset, processing_class, args, packing, *rest)

    def _reader(self, dataset: Any) -> Reader | None:
        names, tokenizer = column_names(dataset), self._text_tokenizer
        has_completions = self.completion_only_loss and {"completion", "input_ids"} <= set(names)
        if not has_completions or self._needs_its_collator(dataset):
            return super()._reader(dataset)
        added = tokenizer.added_tokens_decoder
        special = {*tokenizer.all_special_ids, *(number for number in added if added[number].special)}
        return partial(_completion_tokens_of, tokenizer, special)

    def _needs_its_collator(self, dataset: Any) -> bool:
        is_flat_and_unbounded = self.args.padding_free and self.args.max_length is None
        used = {"input_ids", "labels", "seq_lengths"}.intersection(column_names(dataset))  # TRL reads no others
        is_plain = "seq_lengths" not in used and self.data_collator is self._library_collator
        return is_flat_and_unbounded or not (is_plain and is_only_tokens(dataset, used))

    def _step_of(self, batch: Batch) -> list[MicroBatch]:
        micro_batches, config = super()._step_of(batch), self.data.config
        # Without flash attention, the cost of a row grows with the square of its length. So TRL's packs stay rows.
        if self.args.packing and config.pack_to and not self.padding_free:
            attention = self.model.config.get_text_config()._attn_implementation
            for each in micro_batches if attention in ("sdpa", "eager") else ():
                each.inputs = folded(each.inputs, max(len(each.samples), 1), config.max_length or config.pack_to)
        return micro_batches


def _tokens_of(row: Row) -> Keys:
    ids, labels = np.asarray(row["input_ids"]), np.asarray(row.get("labels"))
    mask = labels != IGNORED if labels.shape == ids.shape else np.ones_like(ids)
    return {"input_ids": [ids.tolist()], "loss_mask": [mask.astype(int).tolist()]}


def _completion_tokens_of(tokenizer: Any, special: set[int], row: Row) -> Keys:
    """White space that a template writes after the stop token is never generated, so it carries no loss."""
    sample = _tokens_of(row)
    (ids,), (mask,) = sample["input_ids"], sample["loss_mask"]
    ends_in_one = len(ids) > 1 and ids[-2] in special and mask[-2] and ids[-1] not in special
    if ends_in_one and not isinstance(row["completion"], str) and tokenizer.decode(ids[-1:]).isspace():
        mask[-1] = 0
    return sample


def _formatted(formatting_func: Callable[[Row], str], row: Row) -> Keys:
    return {"text": formatting_func(row)}
