"""The digest in the name of a sweep's folder, for a job that began under rules version 1."""

import hashlib
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from aligner_data.compat.rules import VERSION_1_COMMAND_MAX_LENGTH, VERSION_1_DEFAULTS

# These keys are always in the digest. Any other is in it only if it is set to another value than its default.
_COMMAND_KEYS = "model trainer dpo ppo data format run step source row"
_DATA_KEYS = (
    "_target_ _recursive_ task max_new_tokens samples_per_prompt train blend samples_per_epoch validation "
    "validation_sets schema columns transform string_prompts tokenizer fast_tokenizer chat_template "
    "chat_template_kwargs train_on max_length overlong bad_rows seed split_seed shuffle global_batch_size "
    "micro_batch_size batch_size_schedule last_batch on_change validation_global_batch_size "
    "validation_micro_batch_size validation_shuffle limit_val_batches layout pack_to pack_fixed_shape balance "
    "pad_to_multiple_of num_workers pin_memory cache_dir prepare_processes"
)
_COLUMNS = (
    "answer assistant_mask assistant_masks attention_mask chosen chosen_response completion completion_mask context "
    "conversation conversations functions history input input_ids instruction kto_tag label labels loss_mask mask "
    "messages output prompt question rejected rejected_response response seq_lengths seq_start_id system "
    "system_prompt text token_ids tokens tools"
)
_DEFAULTS = {**VERSION_1_DEFAULTS, "max_length": VERSION_1_COMMAND_MAX_LENGTH, "num_workers": 0}


def version_1_digest(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    """`values` is a job's whole config without secrets, and `defaults` are today's for the same keys."""
    data = {key: _DEFAULTS.get(key) if value is None else value for key, value in values["data"].items()}
    data = _digested(data | {"rules_version": None}, _DATA_KEYS, {**defaults["data"], **_DEFAULTS})
    if isinstance(data.get("columns"), dict):
        data["columns"] = dict.fromkeys(_COLUMNS.split()) | _digested(data["columns"], _COLUMNS, {})
    whole = _digested({**values, "data": data}, _COMMAND_KEYS, defaults)
    return hashlib.sha256(OmegaConf.to_yaml(whole, sort_keys=True).encode()).hexdigest()


def _digested(values: Mapping[str, Any], always: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in always.split() or value != defaults.get(key)}
