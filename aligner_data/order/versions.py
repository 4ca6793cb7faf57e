"""What each format of the stored state can hold, and what a key means when it is absent."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

FORMAT_VERSION = 2

# A key that is absent, or None, has the value that gives the first release's behaviour. Other keys have None for it.
OLD_VALUES: dict[str, Any] = {
    "rules_version": 1,
    "match_inference": False,
    "keep_special_tokens": [],
    "hold_out_by": "row",
    "validation_by_source": False,
    "weight_by": "samples",
    "encoding": "utf-8",
    "passes": 1,
}

FORMAT_1_SETTINGS = frozenset(
    {"task", "shuffle", "hold_out", "split_seed", "tokenizer", "chat_template", "string_prompts"}
    | {"max_length", "overlong", "train_on", "max_new_tokens"}
)
FORMAT_1_SOURCE_KEYS = frozenset({"content", "split", "schema", "columns", "transform", "cutoff", "held_out"})
_FORMAT_1_VALUES = {"task": ("sft", "dpo", "ppo"), "overlong": ("drop", "truncate", "error")}
_CHECKED_KEYS = (
    *("format_version", "order_version", "step", "consumed_samples", "epoch", "offset", "validation_runs", "seed"),
    *("settings", "sources", "changes"),
)


def without_old_values(values: Mapping[str, Any], format_1_keys: frozenset[str]) -> dict[str, Any]:
    """A copy of settings, or of a source's entry, in plain JSON types and without the later keys that do nothing."""
    # Some writers of JSON turn 2.0 into 2, which must not spoil the checksum.
    plain = json.loads(
        _json(values), parse_float=lambda text: int(number) if (number := float(text)) % 1 == 0 else number
    )
    return {key: plain[key] for key in values if key in format_1_keys or plain[key] not in (None, OLD_VALUES.get(key))}


def beyond_format_1(settings: Mapping[str, Any], sources: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """The settings and source keys, in words, that a state in format 1 cannot have."""
    for key, value in settings.items():
        if key not in FORMAT_1_SETTINGS or value not in _FORMAT_1_VALUES.get(key, (value,)):
            yield f"the setting {key}={value}"
    for name, entry in sources.items():
        yield from (f"the key {key} of source {name}" for key in entry if key not in FORMAT_1_SOURCE_KEYS)


def checksum(stored: Mapping[str, Any]) -> str:
    """The checksum of a state in format 2. The order of the keys does not matter."""
    return hashlib.sha256(_json({key: stored[key] for key in _CHECKED_KEYS}).encode()).hexdigest()[:32]


def _json(value: Any) -> str:
    # A trainer may hand the state back in containers of its own, such as OmegaConf's.
    return json.dumps(value, sort_keys=True, default=lambda each: dict(each) if isinstance(each, Mapping) else [*each])
