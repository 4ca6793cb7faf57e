"""Finds the processor of a run whose rows have images, or the reason that it cannot read them."""

import os
from typing import TYPE_CHECKING, Any

from aligner_data.config import DataConfig
from aligner_data.encoding.tokenizers.loading import BUILTIN
from aligner_data.errors import ConfigError, show
from aligner_data.tasks import TASKS

if TYPE_CHECKING:
    from aligner_data.images.processor import Processor

_LOADING_ARGUMENTS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "proxies", "trust_remote_code")
_NO_PROCESSOR = "the tokenizer has no image processor. Name that of a model that reads images in data.processor."


def is_processor(value: Any) -> bool:
    """Whether the value is a transformers processor for text and images."""
    return hasattr(value, "image_processor") and hasattr(value, "tokenizer")


def why_no_images(config: DataConfig) -> str | None:
    """What ends the sentence "It is an image, and", if the config allows none."""
    if config.rules_version == 1:
        return "only text can be read under rules version 1."
    if not TASKS[config.task].takes_images:
        return f"data.task={config.task} reads only text. Images need sft, dpo or ppo."
    return None if config.layout == "huggingface" else "images need data.layout=huggingface."


def open_processor(config: DataConfig) -> "Processor | str":
    """That of `data.processor` or else the tokenizer's own, or the reason that there is none."""
    chosen = config.tokenizer if config.processor is None else config.processor
    if not (isinstance(chosen, str | os.PathLike) or is_processor(chosen)) and config.processor is None:
        chosen = getattr(chosen, "name_or_path", None) or BUILTIN
    if config.processor is None and chosen == BUILTIN:
        return _NO_PROCESSOR
    from aligner_data.images.processor import Processor, load_processor

    if isinstance(chosen, str | os.PathLike):
        is_shared = config.processor in (None, config.tokenizer)
        arguments = {key: value for key, value in (config.tokenizer_kwargs or {}).items() if key in _LOADING_ARGUMENTS}
        name, chosen = chosen, load_processor(os.fspath(chosen), arguments if is_shared else {})
        if not is_processor(chosen) and config.processor is None:
            return _NO_PROCESSOR
        chosen = chosen if is_processor(chosen) else name
    if not is_processor(chosen):
        raise ConfigError(f"data.processor={show(chosen)} is no processor for images. Name that of your model.")
    return Processor(chosen, config.processor_kwargs)
