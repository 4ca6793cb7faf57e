"""One tokenizer for both the data and the trainer."""

import copy
import json
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from aligner_data import ConfigError, DataModule, Topology


def tokenizer_keys(given: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that name the tokenizer of a trainer without a dataset: the config's, the trainer's or the model's."""
    theirs, args = keywords.get("processing_class"), keywords["args"]
    if not isinstance(theirs, PreTrainedTokenizerBase | None) and not reads_images(theirs):
        raise ConfigError(
            f"processing_class is a {type(theirs).__name__}, but the data module reads only text and images. Pass a "
            "tokenizer, such as processor.tokenizer."
        )
    if "tokenizer" in given:
        keys = {key: given[key] for key in ("tokenizer", "tokenizer_kwargs") if key in given}
    elif theirs is not None:
        keys = {"tokenizer": theirs, "tokenizer_kwargs": None}
    elif "processor" in given:
        keys = {"tokenizer": given["processor"], "tokenizer_kwargs": given.get("tokenizer_kwargs")}
    else:
        keys = _of_the_model(keywords.get("model"), args, given.get("tokenizer_kwargs", {}))
    if eos_token := getattr(args, "eos_token", None):
        tokenizer = copy.deepcopy(loaded({**given, **keys}))
        if eos_token in tokenizer.get_vocab():  # otherwise the trainer refuses it
            tokenizer.eos_token = eos_token
        keys = {"tokenizer": with_tokenizer(keys["tokenizer"], tokenizer), "tokenizer_kwargs": None}
    return keys


def reads_images(processing_class: Any) -> bool:
    """Whether it is a processor for text and images."""
    return isinstance(processing_class, ProcessorMixin) and hasattr(processing_class, "image_processor")


def with_tokenizer(processor: Any, tokenizer: Any) -> Any:
    """A copy of a processor that has this tokenizer and its template. For anything else, the tokenizer alone."""
    if not reads_images(processor):
        return tokenizer
    processor = copy.copy(processor)
    processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template
    return processor


def loaded(keys: Mapping[str, Any]) -> Any:
    """The tokenizer that these keys name, before any rows are at hand."""
    names = ("tokenizer", "tokenizer_kwargs", "cache_dir")
    config = {"train": {"dataset": [0]}, **{key: keys.get(key) for key in names}}
    return DataModule.from_config(config, topology=Topology()).tokenizer


def for_the_trainer(data: DataModule, theirs: Any, args: Any) -> Any:
    """The tokenizer or processor for the trainer to save, which has the template that the data was rendered with."""
    tokenizer, processor = data.tokenizer, data._images.processor.processor if data._images else theirs
    rendering = attrgetter("chat_template", "eos_token")
    if isinstance(theirs, PreTrainedTokenizerBase) and rendering(theirs) == rendering(tokenizer):
        tokenizer = theirs
    if tokenizer.pad_token is None or getattr(args, "pad_token", None):
        tokenizer = copy.deepcopy(tokenizer)  # TRL sets the pad token, and the data's tokenizer must stay as it was
    return with_tokenizer(processor, tokenizer)


def check_equal(processing_class: Any, given: Mapping[str, Any]) -> None:
    """Refuse a `processing_class` that tokenizes differently from `data.tokenizer`."""
    theirs, ours = _description(processing_class), _description(loaded(given))
    if "chat_template" in given:
        del ours["chat template"]  # the config's replaces that of either
    if different := [name for name in ours if ours[name] != theirs[name]]:
        raise ConfigError(
            f"processing_class and data.tokenizer are two different tokenizers: they differ in their "
            f"{' and '.join(different)}. Give only one of them."
        )


def _of_the_model(model: Any, args: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    name = model if isinstance(model, str) else getattr(getattr(model, "config", None), "name_or_path", None)
    loading = {"trust_remote_code": getattr(args, "trust_remote_code", False)}
    loading |= getattr(args, "model_init_kwargs", None) or {}
    shared = {key: loading[key] for key in ("revision", "trust_remote_code") if loading.get(key)}
    return {"tokenizer": name or None, "tokenizer_kwargs": {**shared, **options} or None}


def _description(tokenizer: Any) -> dict[str, Any]:
    """All that decides a text's tokens. Settings for padding and truncation do not."""
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
    return {
        "vocabulary": tokenizer.get_vocab(),
        "rules": [backend.get(part) for part in ("normalizer", "pre_tokenizer", "model", "post_processor")],
        "special tokens": (tokenizer.bos_token, tokenizer.eos_token),
        "chat template": tokenizer.chat_template,
    }
