"""One tokenizer for both the data and the trainer."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from aligner_data import ConfigError, DataConfig, DataModule


def data_and_tokenizer(config: Mapping[str, Any] | DataConfig, processing_class: Any) -> tuple[DataModule, Any]:
    """The data module, and the tokenizer for the trainer to save, which has the template that is trained with."""
    if not isinstance(processing_class, PreTrainedTokenizerBase | None):
        raise ConfigError(
            f"processing_class is a {type(processing_class).__name__}, but the data module reads only text. Pass a "
            "tokenizer, such as processor.tokenizer."
        )
    named = config.get("tokenizer") if isinstance(config, Mapping) else getattr(config, "tokenizer", None)
    data = DataModule.from_config(config, tokenizer=processing_class if named is None else None)
    tokenizer = data.tokenizer
    if processing_class is not None and named is not None:
        _check_equal(processing_class, data)
        if processing_class.chat_template == tokenizer.chat_template:
            tokenizer = processing_class
    if tokenizer is not None and tokenizer.pad_token is None:
        tokenizer = copy.deepcopy(tokenizer)  # TRL sets a pad token, and the data's tokenizer must stay as it was
    return data, tokenizer


def _check_equal(processing_class: Any, data: DataModule) -> None:
    theirs, ours = _description(processing_class), _description(data.tokenizer)
    if data.config.chat_template is not None:
        del ours["chat template"]  # the config's replaces that of either
    if different := [name for name in ours if ours[name] != theirs[name]]:
        raise ConfigError(
            f"processing_class and data.tokenizer are two different tokenizers: they differ in their "
            f"{' and '.join(different)}. Give only one of them."
        )


def _description(tokenizer: Any) -> dict[str, Any]:
    """All that decides a text's tokens. Settings for padding and truncation do not."""
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
    return {
        "vocabulary": tokenizer.get_vocab(),
        "rules": [backend.get(part) for part in ("normalizer", "pre_tokenizer", "model", "post_processor")],
        "special tokens": (tokenizer.bos_token, tokenizer.eos_token),
        "chat template": tokenizer.chat_template,
    }
