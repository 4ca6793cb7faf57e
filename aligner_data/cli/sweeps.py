"""Where a sweep writes: the folder of each job, and Hydra's own folder."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from aligner_data.config import DataConfig
from aligner_data.config.command import CommandConfig
from aligner_data.config.secrets import without_secrets

# A job's folder is found again by a digest of its config. The first release's keys are always in it. A later key is in
# it only if it is set, so that an upgrade does not start a sweep anew. These lists therefore never change.
_FIRST_COMMAND_KEYS = "model trainer dpo ppo data format run step source row"
_FIRST_DATA_KEYS = (
    "_target_ _recursive_ task max_new_tokens samples_per_prompt train blend samples_per_epoch validation "
    "validation_sets schema columns transform string_prompts tokenizer fast_tokenizer chat_template "
    "chat_template_kwargs train_on max_length overlong bad_rows seed split_seed shuffle global_batch_size "
    "micro_batch_size batch_size_schedule last_batch on_change validation_global_batch_size "
    "validation_micro_batch_size validation_shuffle limit_val_batches layout pack_to pack_fixed_shape balance "
    "pad_to_multiple_of num_workers pin_memory cache_dir prepare_processes"
)
_FIRST_COLUMNS = (
    "answer assistant_mask assistant_masks attention_mask chosen chosen_response completion completion_mask context "
    "conversation conversations functions history input input_ids instruction kto_tag label labels loss_mask mask "
    "messages output prompt question rejected rejected_response response seq_lengths seq_start_id system "
    "system_prompt text token_ids tokens tools"
)


def job_folder_name(config: DictConfig, overrides: list[str]) -> str:
    """Name a job's folder, so that a repeated sweep resumes each job and no job resumes another.

    Args:
        config: The job's config. Its secrets do not count, so they can be renewed.
        overrides: The job's overrides.

    Returns:
        The overrides in plain letters, then a digest of the config.
    """
    typed = " ".join(text for text in overrides if not text.startswith("trainer.output_dir="))
    # No = or comma, so that the folder can be named in an override.
    label = re.sub(r"[^\w.-]+", "_", typed.replace("=", "-"), flags=re.ASCII)[:120]
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    data = _first_or_set(without_secrets(values["data"]), _FIRST_DATA_KEYS, asdict(DataConfig()))
    if isinstance(data.get("columns"), dict):
        data["columns"] = _first_or_set(data["columns"], _FIRST_COLUMNS, {})
    values = _first_or_set({**values, "data": data}, _FIRST_COMMAND_KEYS, asdict(CommandConfig()))
    digest = hashlib.sha256(OmegaConf.to_yaml(values, sort_keys=True).encode()).hexdigest()
    return f"{label or 'job'}-{digest[:10]}"


def hydra_sweep_folder(config: DictConfig, scratch: str, lasting: str) -> str:
    """Choose `hydra.sweep.dir`.

    Args:
        config: The whole config, with its `hydra` node.
        scratch: A temporary folder. It serves Hydra's own launcher, which writes only a copy of the config.
        lasting: A folder for any other launcher. submitit keeps its jobs' logs there, and other nodes must see it.

    Returns:
        One of the two.
    """
    return scratch if config.hydra.launcher._target_.endswith(".BasicLauncher") else lasting


def _first_or_set(values: Mapping[str, Any], first_keys: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in first_keys.split() or value != defaults.get(key)}
