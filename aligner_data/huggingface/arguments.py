"""Refuse each argument of a trainer that would silently do nothing, or change the samples or the loss."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from accelerate.scheduler import AcceleratedScheduler

from aligner_data import ConfigError, Topology
from aligner_data.huggingface.hooks import library_class

_NO_LOGITS = "evaluate() keeps no logits. Compute other metrics in a callback's on_evaluate."
_OWN_COLUMNS = "Name your columns with data.columns, or reshape the rows with data.transform."
_OWN_LOADER = "The data module builds the loaders. It takes data.num_workers and data.pin_memory."
_OWN_ORDER = "The data module decides the order. Set data.shuffle and data.balance."
_PACKING = "Set data.pack_to."
_WHOLE_STEP = "One batch is a whole optimizer step. Set data.global_batch_size and data.micro_batch_size."

# By the name of an argument, what to do in its place. These tables cover the trainers of both libraries.
_KEYWORDS = {
    "train_dataset": "Set data.train, which also takes a Hugging Face Dataset.",
    "eval_dataset": "Set data.validation or data.validation_sets.",
    "data_collator": "The data module pads, packs and masks the samples.",
    "formatting_func": _OWN_COLUMNS,
    "compute_metrics": _NO_LOGITS,
    "preprocess_logits_for_metrics": _NO_LOGITS,
    **dict.fromkeys(
        ("tools", "environment_factory", "rollout_func"),
        "It renders prompts of its own, so the model would not see the data's. Give Batch.prompts to a loop of yours.",
    ),
}
_FIELDS = {
    **dict.fromkeys(("gradient_accumulation_steps", "auto_find_batch_size"), _WHOLE_STEP),
    "per_device_train_batch_size": "Set data.micro_batch_size.",
    "per_device_eval_batch_size": "Set data.validation_micro_batch_size.",
    "average_tokens_across_devices": "The loss is always the mean over the whole step.",
    "data_seed": "Set data.seed.",
    "ignore_data_skip": "A resume always goes on from the saved position, and takes no time to get there.",
    "dataloader_drop_last": "Set data.last_batch.",
    **dict.fromkeys(("train_sampling_strategy", "length_column_name", "shuffle_dataset"), _OWN_ORDER),
    **{
        f"dataloader_{option}": _OWN_LOADER
        for option in ("num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context", "in_order")
    },
    "dataloader_pin_memory": _OWN_LOADER,
    **dict.fromkeys(("remove_unused_columns", "label_names", "dataset_text_field", "dataset_kwargs"), _OWN_COLUMNS),
    **dict.fromkeys(("include_for_metrics", "batch_eval_metrics", "eval_accumulation_steps"), _NO_LOGITS),
    **dict.fromkeys(("eval_do_concat_batches", "eval_use_gather_object"), _NO_LOGITS),
    "dataset_num_proc": "Set data.prepare_processes.",
    "max_length": "Set data.max_length.",
    "truncation_mode": "Set data.overlong.",
    "pad_to_multiple_of": "Set data.pad_to_multiple_of.",
    **dict.fromkeys(("packing", "packing_strategy", "eval_packing", "padding_free"), _PACKING),
    **dict.fromkeys(("assistant_only_loss", "completion_only_loss"), "Set data.train_on."),
    "chat_template_path": "Set data.chat_template.",
    "chat_template_kwargs": "Set data.chat_template_kwargs.",
    **dict.fromkeys(("eos_token", "pad_token"), "Set it on the tokenizer, and pass that as processing_class."),
    **dict.fromkeys(
        ("precompute_ref_log_probs", "precompute_ref_batch_size"),
        "It needs a dataset of TRL's own. With a peft_config, the reference model takes no memory either.",
    ),
    **dict.fromkeys(("num_generations", "num_generations_eval"), "Set data.samples_per_prompt."),
    "max_completion_length": "Set data.max_new_tokens.",
    **dict.fromkeys(("steps_per_generation", "generation_batch_size"), _WHOLE_STEP),
    "num_iterations": "One batch is one optimizer step, so its completions are trained on once.",
}
_ACCELERATOR_FIELDS = ("split_batches", "dispatch_batches", "even_batches", "use_seedable_sampler", "non_blocking")
_MICRO_BATCH_LOSSES = {
    "sft": "",
    "aot": "",
    "aot_unpaired": "",
    "bnpo": ' "dapo" takes the same mean over the whole step.',
}


def check_arguments(args: Any, keywords: Mapping[str, Any], agreeing: Mapping[str, tuple[Any, ...]]) -> None:
    """Raise one error that lists every refused argument.

    Args:
        args: The `TrainingArguments`, or TRL's subclass of them.
        keywords: The other arguments of the trainer's constructor.
        agreeing: For a field of `args`, the values beside its default that say what happens anyway.
    """
    problems = [f"{name}: {fix}" for name, fix in _KEYWORDS.items() if keywords.get(name) is not None]
    problems += _changed_fields(args, _FIELDS, agreeing)
    problems += _changed_fields(args.accelerator_config, dict.fromkeys(_ACCELERATOR_FIELDS, _OWN_LOADER), {})
    problems += _changes_of_the_loss(args, keywords)
    if problems:
        raise ConfigError(
            "With data=, these arguments of the trainer would do nothing, or would change the samples or the loss. "
            "Leave them out." + "".join(f"\n- {problem}" for problem in problems)
        )


def check_processes(args: Any) -> None:
    """Refuse a launch in which the trainer would not average the gradients of exactly the data's ranks."""
    ranks = Topology.detect().dp_size
    if ranks != args.world_size:
        raise ConfigError(
            f"The data is divided among {ranks} processes, but the trainer averages gradients over {args.world_size}. "
            "On CPUs, set use_cpu=True in its arguments."
        )
    if args.n_gpu > 1:
        raise ConfigError(
            f"This process sees {args.n_gpu} GPUs, so the trainer would cut each micro-batch up with DataParallel. "
            f"Launch with torchrun --nproc_per_node={args.n_gpu}, or leave one GPU in CUDA_VISIBLE_DEVICES."
        )


def check_parallelism(trainer: Any) -> None:
    """Refuse the kinds of parallelism under which a process is not a data-parallel rank, or scales its own loss."""
    in_use = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "tensor parallelism": trainer.get_tp_size() > 1,
        "context parallelism": trainer.get_cp_size() > 1,
        "sequence parallelism": trainer.get_sp_size() > 1,
    }
    if refused := [name for name, used in in_use.items() if used]:
        raise ConfigError(
            f"with_data_module does not support {' or '.join(refused)}. Use DDP or FSDP, or write a loop of your own "
            "with Topology.from_mesh."
        )


def _changed_fields(settings: Any, fixes: Mapping[str, str], agreeing: Mapping[str, tuple[Any, ...]]) -> Iterator[str]:
    # The library's defaults count, since a user's subclass may set an argument by changing its default.
    for field in dataclasses.fields(library_class(type(settings)) or settings):
        if field.name in fixes:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            value = getattr(settings, field.name)
            if value not in (default, *agreeing.get(field.name, ())):
                yield f"{field.name}={value!r}: {fixes[field.name]}"


def _changes_of_the_loss(args: Any, keywords: Mapping[str, Any]) -> Iterator[str]:
    if (args.accelerator_config.gradient_accumulation_kwargs or {}).get("num_steps", 1) != 1:
        yield f"gradient_accumulation_kwargs: {_WHOLE_STEP}"
    if any(isinstance(each, AcceleratedScheduler) for each in keywords.get("optimizers") or ()):
        yield "optimizers: A scheduler that accelerate has prepared steps once for each process. Pass the plain one."
    if args.optim in ("lomo", "adalomo"):
        yield f"optim={args.optim.value!r}: It updates the weights after each micro-batch, not once for each step."
    loss_types = getattr(args, "loss_type", [])
    for name in [loss_types] if isinstance(loss_types, str) else loss_types:
        if name in _MICRO_BATCH_LOSSES:
            yield f"loss_type={name!r}: It depends on which samples share a micro-batch.{_MICRO_BATCH_LOSSES[name]}"
