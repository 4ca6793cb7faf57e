"""The values in force of the keys that a config leaves unset."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from aligner_data.compat.rules import VERSION_1_DEFAULTS
from aligner_data.config.schema import RULES_VERSION, DataConfig
from aligner_data.encoding.lengths import NO_LIMIT
from aligner_data.errors import ResumeError

RESOLVED_KEYS = ("rules_version", *VERSION_1_DEFAULTS)


class Facts(NamedTuple):
    """What the defaults depend on beside the config."""

    is_torch_dataset: bool = False  # the sources to train on are
    trains_on_all: bool = False  # every source has train_on=all
    model_limit: int | None = None
    image_workers: int = 0  # how many processes should decode images, if rows have any


def resolve(given: DataConfig, facts: Facts, saved: Mapping[str, Any] | None = None) -> DataConfig:
    """`given` with its unset keys filled in, for a new run or for the one whose state has the settings `saved`.

    Under version 2, `overlong` and `string_prompts` stay None, since their defaults decide row by row.
    """
    version = saved["rules_version"] if saved else given.rules_version or RULES_VERSION
    if given.rules_version not in (None, version):
        raise ResumeError(
            f"data.rules_version={given.rules_version} is set, but the saved run began under version {version}, and "
            "a run keeps its rules. Remove data.rules_version, or start a new run."
        )
    if version == 1:
        defaults = {key: (saved or {}).get(key, value) for key, value in VERSION_1_DEFAULTS.items()}
    else:
        defaults = {
            "match_inference": not facts.trains_on_all,
            "hold_out_by": "row" if facts.is_torch_dataset else "prompt",
            "max_length": facts.model_limit or NO_LIMIT,
            "last_batch": "carry" if facts.is_torch_dataset else "pad",
            # That loss is a mean over the step's tokens, however they are split. Others may count on equal shares.
            "equal_micro_batches": (given.task, given.layout) != ("sft", "huggingface"),
        }
    defaults["num_workers"] = facts.image_workers
    unset = {key: value for key, value in defaults.items() if getattr(given, key) is None}
    return replace(given, rules_version=version, **unset)
