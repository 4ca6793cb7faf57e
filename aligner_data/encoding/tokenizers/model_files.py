"""What the files beside a tokenizer say about its model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_LOCATING_ARGUMENTS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "proxies")
_POSITION_KEYS = ("max_position_embeddings", "n_positions")  # GPT-2 and its kin have the second name
_NO_LIMIT = 10**9  # A tokenizer with no limit states 1e30, and some state the largest int32.


@dataclass(frozen=True)
class ModelFacts:
    """What a tokenizer does not load."""

    max_length: int | None = None  # the smaller of `model_max_length` and `max_position_embeddings`, if stated
    stop_ids: Sequence[int] = ()  # the `eos_token_id` of the generation config
    processor_template: str | None = None  # that of `chat_template.json`, with which a multimodal model is served


def read_model_facts(tokenizer: Any, name: str | None, tokenizer_kwargs: Mapping[str, Any]) -> ModelFacts:
    """The facts of a tokenizer that was loaded from `name`. An object, which has none, downloads nothing."""
    arguments = {key: value for key, value in tokenizer_kwargs.items() if key in _LOCATING_ARGUMENTS}
    place = name or tokenizer.name_or_path
    if name is None:
        arguments["local_files_only"] = True

    def read(file: str) -> dict[str, Any]:
        from transformers.utils import cached_file

        try:
            path = cached_file(place, file, **arguments) if place else None
            content = json.loads(Path(path).read_bytes()) if path else None
        except (OSError, ValueError):
            return {}
        return content if isinstance(content, dict) else {}

    config = read("config.json")
    config |= config.get("text_config") or {}
    limits = [tokenizer.model_max_length, *(config.get(key) for key in _POSITION_KEYS)]
    stops = (read("generation_config.json") or config).get("eos_token_id")
    template = read("chat_template.json").get("chat_template") if name else None
    return ModelFacts(
        max_length=min((int(n) for n in limits if isinstance(n, int | float) and 0 < n < _NO_LIMIT), default=None),
        stop_ids=[n for n in (stops if isinstance(stops, list) else [stops]) if isinstance(n, int)],
        processor_template=template if isinstance(template, str) else None,
    )
