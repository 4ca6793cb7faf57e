"""`Trainer` and `SFTTrainer`: the loss is the mean over the targets of the whole step."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from aligner_data import Batch
from aligner_data.huggingface.adapter import Adapter
from aligner_data.huggingface.micro_batches import IGNORED, MicroBatch, real_tokens, rows_of
from aligner_data.huggingface.packs import check_packs_stay_apart, folded, unpacked
from aligner_data.huggingface.rows import Row, column_names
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

    def _leaves_rows_to_the_trainer(self, args: Any, keywords: Mapping[str, Any]) -> bool:
        """A plain `Trainer` tokenizes nothing, so without a collator the data module reads any rows of text."""
        names = set(column_names(keywords["train_dataset"]))
        is_text = "input_ids" not in names and names & {"messages", "conversations", "prompt", "instruction", "text"}
        has_collator = keywords.get("data_collator") is not None
        return super()._leaves_rows_to_the_trainer(args, keywords) and (has_collator or not is_text)

    def _sample_reader(self, dataset: Any) -> Callable[[Row, int], Keys] | None:
        return _tokens_of if "input_ids" in column_names(dataset) and self._is_causal else None

    def _needs_its_collator(self, dataset: Any) -> bool:
        self._set_signature_columns_if_needed()
        names = set(column_names(dataset))
        used = names.intersection(self._signature_columns) if self.args.remove_unused_columns else names
        is_plain = "input_ids" in used and used <= _TOKEN_COLUMNS and self._is_causal
        return self.data_collator is not self._library_collator or not is_plain or self._text_tokenizer is None

    @property
    def _is_causal(self) -> bool:
        can_generate = getattr(self.model, "can_generate", lambda: False)
        return can_generate() and not self.model.config.is_encoder_decoder

    @property
    def _keeps_micro_batches(self) -> bool:
        has_own_loss = self._is_port and (self.compute_loss_func is not None or not self.model_accepts_loss_kwargs)
        collates = self._trl_tokenizes and self._needs_its_collator(self.train_dataset)
        return has_own_loss or collates or super()._keeps_micro_batches

    def _inputs_of(self, tensors: dict[str, Any], real: list[int], size: int, extras: list[dict[str, Any]]) -> Any:
        inputs = {name: value for name, value in tensors.items() if name != "num_items_in_batch"}
        return inputs if "cu_seq_lens_q" in inputs else rows_of(inputs, real or [0])

    def _measured(self, inputs: Any, samples: list[tuple[str, int, int]]) -> MicroBatch:
        labels, count = inputs.get("labels"), len(samples)
        if torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point():
            is_shifted = self._is_causal or not self._is_port
            count = int((labels[:, int(is_shifted) :] != IGNORED).sum()) if samples else 0
            # Every rank must make each pass. Its weight is 0, but a mean over no target would be NaN even so.
            if not count and is_shifted and not (samples and self._keeps_micro_batches):
                inputs["labels"] = inputs["input_ids"].clone()
        tokens = real_tokens(inputs) if samples else 0
        if "cu_seq_lens_q" in inputs and self.data.config.pack_to:
            tokens = int(inputs["cu_seq_lens_q"][len(samples)])  # a pack's padding comes after its samples
        return MicroBatch(inputs=inputs, count=count, samples=samples, tokens=tokens)

    def _total_count(self, batch: Batch) -> int:
        assert batch.global_loss_tokens is not None
        return batch.global_loss_tokens

    def _items_in(self, micro_batch: MicroBatch) -> torch.Tensor:
        return torch.tensor(max(micro_batch.count, 1), device=self.args.device)

    def _validation_passes(self, batch: Batch, *, by_row: bool) -> list[MicroBatch]:
        micro_batches = super()._validation_passes(batch, by_row=by_row)
        for each in micro_batches if by_row and self.data.config.pack_to else ():
            each.inputs = unpacked(each.inputs, max(len(each.samples), 1))
        return micro_batches


class SftAdapter(SupervisedAdapter, TrainerAdapter):
    """An `SFTTrainer` whose batches come from a `DataModule`. It also takes `data=`, the data config."""

    arguments_class = "SFTConfig"
    metric_gather = "gather_for_metrics"

    def _leaves_rows_to_the_trainer(self, args: Any, keywords: Mapping[str, Any]) -> bool:
        has_our_masks = getattr(args, "assistant_only_loss", False) and keywords.get("data_collator") is None
        has_images = not {"image", "images"}.isdisjoint(column_names(keywords["train_dataset"]))
        packs_images = has_images and (args.packing or args.padding_free)  # which TRL refuses
        return Adapter._leaves_rows_to_the_trainer(self, args, keywords) and not (has_our_masks or packs_images)

    def _refusals(self, args: Any, keywords: Mapping[str, Any]) -> Iterator[str]:
        yield from super()._refusals(args, keywords)
        is_all = getattr(args, "completion_only_loss", None) is False
        if is_all and args.assistant_only_loss and "completion" in column_names(keywords.get("train_dataset")):
            yield "completion_only_loss=False: To train on a prompt's replies too, join the two columns into messages."

    def _arguments_to_build(self, args: Any, keys: Keys) -> dict[str, Any]:
        fields = super()._arguments_to_build(args, keys)
        if not self._trl_tokenizes:  # TRL would refuse a template that does not mark the replies
            fields |= {"assistant_only_loss": False, "packing": False, "padding_free": False}
        return {name: value for name, value in fields.items() if hasattr(args, name)}

    @property
    def _arguments_on_rows(self) -> Any:
        args = copy.copy(self.args)
        if self._is_port and args.completion_only_loss is None:
            args.completion_only_loss = self.completion_only_loss
        if self._trl_tokenizes and (self._needs_its_collator(self.train_dataset) or _is_wrapped(args)):
            args.packing = args.padding_free = False
        if self._trl_tokenizes and self._prepare_again is None:  # TRL then neither cuts nor packs
            args.packing, args.max_length = False, None
        return args

    def _keys(self, given: Keys) -> Keys:
        keys, field = super()._keys(given), getattr(self.args, "dataset_text_field", "text")
        if self._trl_tokenizes:
            return keys
        if self._formatting is not None and "transform" not in given:
            self._transform = getattr(self, "_transform", None) or partial(_formatted, self._formatting)
            return keys | {"transform": self._transform}
        return keys if field == "text" else keys | {"columns": {"text": field, **_named(given.get("columns", {}))}}

    def _tokenized(self, dataset: Any, processing_class: Any, args: Any, *others: Any) -> Any:
        packing, *rest = others
        if not (packing and _is_wrapped(args)):  # the data module shuffles and packs, so that a sample stays a row
            if packing and args.packing_strategy == "bfd_split":
                args.max_length = None
            args.shuffle_dataset = args.use_liger_kernel = packing = False
        return super()._tokenized(dataset, processing_class, args, packing, *rest)

    def _sample_reader(self, dataset: Any) -> Callable[[Row, int], Keys] | None:
        names = column_names(dataset)
        if "input_ids" not in names:
            return None
        if not self.completion_only_loss or "completion" not in names or self._needs_its_collator(dataset):
            return _tokens_of
        return _WithoutLastLineBreak(self._text_tokenizer)

    def _needs_its_collator(self, dataset: Any) -> bool:
        names = column_names(dataset)
        is_flat_and_unbounded = self.args.padding_free and self.args.max_length is None
        is_plain = "input_ids" in names and "seq_lengths" not in names and not is_flat_and_unbounded
        return self.data_collator is not self._library_collator or not is_plain

    @property
    def _is_causal(self) -> bool:
        return True

    def _passes(self, batch: Batch, rows: Any) -> list[MicroBatch]:
        micro_batches = super()._passes(batch, rows)
        # Without flash attention, the cost of a row grows with the square of its length. So TRL's packs stay rows.
        if self._is_port and self.args.packing and self.data.config.pack_to and self.model.training:
            attention = self.model.config.get_text_config()._attn_implementation
            for each in micro_batches if attention in ("sdpa", "eager") and not self.padding_free else ():
                each.inputs = folded(each.inputs, max(len(each.samples), 1), self.data.config.max_length)
        return micro_batches


class _WithoutLastLineBreak:
    """Reads a completion's tokens. White space that a template writes after the stop token is never generated."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder
        self._decode = tokenizer.decode
        self._special = {*tokenizer.all_special_ids, *(number for number in added if added[number].special)}

    def __call__(self, row: Row, index: int) -> Keys:
        sample = _tokens_of(row, index)
        (ids,), (mask,) = sample["input_ids"], sample["loss_mask"]
        ends_in_one = len(ids) > 1 and ids[-2] in self._special and mask[-2] and ids[-1] not in self._special
        if ends_in_one and not isinstance(row["completion"], str) and self._decode(ids[-1:]).isspace():
            mask[-1] = 0
        return sample


def _tokens_of(row: Row, index: int) -> Keys:
    ids, labels = _listed(row["input_ids"]), _listed(row.get("labels"))
    has_labels = isinstance(labels, list) and len(labels) == len(ids)
    mask = [int(label != IGNORED) for label in labels] if has_labels else [1] * len(ids)
    if has_labels and row.get("attention_mask") is not None and 0 in (real := _listed(row["attention_mask"])):
        kept = [place for place in range(len(ids)) if real[place] or mask[place]]
        ids, mask = [ids[place] for place in kept], [mask[place] for place in kept]
    return {"input_ids": [ids], "loss_mask": [mask]}


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _is_wrapped(args: Any) -> bool:
    return args.packing_strategy == "wrapped" and args.packing


def _formatted(formatting_func: Callable[[Row], str], row: Row) -> Keys:
    return {"text": formatting_func(row)}


def _named(columns: Mapping[str, Any]) -> Keys:
    return {name: column for name, column in columns.items() if column is not None}
