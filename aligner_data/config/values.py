"""The values that each key may have, taken one key at a time."""

import math
import os
from collections.abc import Callable, Mapping
from fractions import Fraction
from itertools import pairwise
from typing import Any

from aligner_data.batching import LAYOUTS
from aligner_data.config.schema import RULES_VERSION, DataConfig
from aligner_data.errors import ConfigError, setting, show, suggest
from aligner_data.tasks import TASKS

CHOICES = {
    "task": tuple(TASKS),
    "string_prompts": ("auto", "chat", "plain"),
    "train_on": ("assistant", "last_assistant", "all"),
    "overlong": ("drop", "truncate", "split", "error"),
    "bad_rows": ("error", "skip"),
    "deduplicate": ("row", "prompt"),
    "weight_by": ("samples", "tokens", "loss_tokens"),
    "last_batch": ("drop", "pad", "carry"),
    "on_change": ("error", "continue", "restart"),
    "validation_shuffle": ("fresh", "fixed", "none"),
    "layout": tuple(LAYOUTS),
}
_MOST = 2**20  # far above any real job. A typing slip beyond it would only show as a MemoryError.
_RANGES: dict[tuple[int, float], tuple[str, ...]] = {
    (0, math.inf): ("max_new_tokens", "limit_val_batches"),
    (1, math.inf): ("samples_per_epoch",),
    (2, math.inf): ("max_length", "pack_to"),
    (2, 2**28): ("global_batch_tokens",),
    (1, _MOST): (
        *("global_batch_size", "micro_batch_size", "validation_global_batch_size", "validation_micro_batch_size"),
        *("samples_per_prompt", "pad_to_multiple_of", "micro_batches_multiple_of"),
    ),
    (0, 1024): ("num_workers",),
    (1, 1024): ("prepare_processes",),
}
_MAPPINGS = ("blend", "validation_sets", "columns", "chat_template_kwargs", "tokenizer_kwargs", "processor_kwargs")


def check_values(config: DataConfig) -> None:
    """Refuse a value that its key cannot have, whatever the other keys say."""
    for task in TASKS.values():
        if config.task.lower() in task.also_serves:
            raise ConfigError(f"data.task={config.task} is not a task. Its data is that of data.task={task.name}.")
    for key, choices in CHOICES.items():
        if (value := getattr(config, key)) not in (None, *choices):
            raise ConfigError(f"data.{key}={value} is not a known choice. {suggest(value, choices)}")
    if config.rules_version not in (None, *range(1, RULES_VERSION + 1)):
        raise ConfigError(f"data.rules_version={config.rules_version} is not a version. Use 1 to {RULES_VERSION}.")
    for (least, most), keys in _RANGES.items():
        for key in keys:
            if (value := getattr(config, key)) is not None and not value >= least:
                raise ConfigError(f"data.{key}={value} is too small. Use {least} or more.")
            check_limit(f"data.{key}", value or 0, most)
    check_limit("data.global_batch_size x samples_per_prompt", config.global_batch_size * config.samples_per_prompt)
    if config.pack_fixed_shape:
        check_limit("data.pack_to", config.pack_to or 0, 16 * _MOST)
    for key in _MAPPINGS:
        if not isinstance(getattr(config, key), Mapping | None):  # The value may hold a secret.
            raise ConfigError(f"data.{key} is not a mapping. Write it as +data.{key}.NAME=VALUE.")
    paths = {"chat_template": "a Jinja file, or chatml", "cache_dir": "a folder", "image_folder": "a folder"}
    for key, wanted in paths.items():
        if not isinstance(value := getattr(config, key), str | os.PathLike | None):
            raise ConfigError(f"data.{key}={value!r} is not a path. Name {wanted}.")
    tokens = config.keep_special_tokens
    if tokens is not None and not (isinstance(tokens, list) and all(isinstance(token, str) for token in tokens)):
        raise ConfigError(f"data.keep_special_tokens={tokens!r} is not a list of tokens. Write it like ['<answer>'].")
    _check_validation(config)
    _check_schedules(config)


def check_limit(key: str, value: int, most: float = _MOST) -> None:
    """Refuse a size for which no machine has the memory."""
    if value > most:
        raise ConfigError(f"{key}={value} is too large. The limit is {most:,}.")


def ignored_names(key: str, value: Any) -> list[str] | None:
    """The value of an `ignore` key as a list of names. One name may stand alone."""
    names = value if isinstance(value, list | set | frozenset) else [value]
    if value is not None and not all(type(name) in (str, int) and name != "" for name in names):
        raise ConfigError(
            f"{key}={show(value)} is not a list of names. Write it like {setting(key, ['image', 'cot'])}."
        )
    return None if value is None else sorted(set(map(str, names)))


def exact_number(key: str, value: Any, meaning: str) -> Fraction:
    """The number at `key` as it was typed, so that 0.1 is a tenth. `meaning` says what it is, for the error."""
    try:
        if (number := Fraction(str(value))) >= 0:
            return number
    except (ValueError, ZeroDivisionError):
        pass
    raise ConfigError(f"{key}={value} is not {meaning}. Use a finite number, 0 or more.")


def _check_validation(config: DataConfig) -> None:
    if isinstance(limit := config.limit_val_batches, float) and limit > 1:
        raise ConfigError(
            f"data.limit_val_batches={limit} is a float, so a fraction, and is above 1. To count steps, use an int."
        )
    if isinstance(amount := config.validation, int | float) and (
        isinstance(amount, bool) or not amount >= 0 or (isinstance(amount, float) and amount >= 1)
    ):
        raise ConfigError(
            f"data.validation={amount} cannot be held out. Use a fraction below 1, a whole number of rows, a source, "
            "or null."
        )


def _check_schedules(config: DataConfig) -> None:
    _check_schedule(
        "batch_size_schedule",
        config.batch_size_schedule,
        lambda size: _is_whole(size) and size >= 1,
        "[consumed_samples, size] in whole numbers, with sizes of 1 or more. Write it like [[0,8],[1000,32]]",
    )
    for _, size in config.batch_size_schedule or ():
        check_limit("data.batch_size_schedule's size", int(size))
    _check_schedule(
        "weight_schedule",
        config.weight_schedule,
        lambda weights: isinstance(weights, Mapping),
        "[consumed_samples, {source: weight}]. Write it like [[0,{chat:3,math:1}],[1000,{math:1}]]",
    )


def _check_schedule(key: str, schedule: Any, is_value: Callable[[Any], bool], form: str) -> None:
    def is_entry(entry: Any) -> bool:
        is_pair = isinstance(entry, list | tuple) and len(entry) == 2
        return is_pair and _is_whole(entry[0]) and entry[0] >= 0 and is_value(entry[1])

    if schedule is None:
        return
    if not isinstance(schedule, list) or not all(map(is_entry, schedule)):
        raise ConfigError(f"data.{key}={schedule} is not a list of {form}.")
    for earlier, later in pairwise(schedule):
        if later[0] <= earlier[0]:
            raise ConfigError(
                f"data.{key} is out of order: {later} comes after {earlier}. List the entries by rising "
                "consumed_samples."
            )


def _is_whole(number: Any) -> bool:
    return type(number) in (int, float) and number % 1 == 0
