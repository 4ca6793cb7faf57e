"""Finds the processor of a run whose rows have images, or the reason that it cannot read them."""

import os
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from aligner_data.config import DataConfig
from aligner_data.encoding.tokenizers.loading import BUILTIN
from aligner_data.errors import ConfigError, safe_cause, show
from aligner_data.tasks import TASKS

if TYPE_CHECKING:
    from aligner_data.images.processor import Processor

_LOADING_ARGUMENTS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "proxies", "trust_remote_code")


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
    if config.processor is None and not is_processor(chosen):
        chosen = getattr(chosen, "name_or_path", chosen)
    if isinstance(chosen, str | os.PathLike) and chosen not in ("", BUILTIN):
        is_shared = config.processor in (None, config.tokenizer)
        chosen = _load(os.fspath(chosen), config.tokenizer_kwargs if is_shared else None)
    if is_processor(chosen):
        from aligner_data.images.processor import Processor

        return Processor(chosen, config.processor_kwargs)
    if config.processor is None:
        return "the tokenizer has no image processor. Name that of a model that reads images in data.processor."
    raise ConfigError(f"data.processor={show(config.processor)} is no processor for images. Name that of your model.")


def _load(name: str, tokenizer_kwargs: dict[str, Any] | None) -> Any:
    """The processor of a model for text alone is its tokenizer."""
    arguments = {key: value for key, value in (tokenizer_kwargs or {}).items() if key in _LOADING_ARGUMENTS}
    try:
        from transformers import AutoProcessor

        # Left unset, transformers would stop to ask at the terminal whether to run a repository's code.
        return AutoProcessor.from_pretrained(name, **{"trust_remote_code": False, **arguments})
    except Exception as error:  # The hub, the file readers and missing back ends share no narrower class.
        import aligner_data.images  # noqa: F401 (which raises if the extra is what is missing)

        raise ConfigError(
            f"The processor of {name}, which images need, cannot be loaded: {shorten(str(error), 300).rstrip('.')}. "
            "Set data.processor to the name or folder of a model that reads images."
        ) from safe_cause(error)
