"""What a state records of the config and the sources, for a resume to compare. All of it is a stored format."""

from typing import Any

from aligner_data.cache.fingerprints import digest
from aligner_data.config.sources import SourceSpec, hold_out
from aligner_data.dataset.corpus import Corpus, encoding_settings

_ROW_CHOICES = ("hold_out_by", "validation_by_source", "deduplicate", "weight_by")
RECORDED_KEYS = ("format", "encoding", "max_rows", "train_on", "passes", "system", "tools", "chat_template_kwargs")
_AS_JSON: dict[str, Any] = {"passes": float, "system": digest, "tools": digest}


def run_settings(corpus: Corpus) -> dict[str, Any]:
    """The settings of the whole run."""
    config = corpus.config
    settings = {"task": config.task, "shuffle": config.shuffle, "hold_out": hold_out(config)}
    settings |= {"split_seed": config.split_seed, "rules_version": config.rules_version}
    if corpus.trains_on_text:
        summary = corpus.tokenizer.summary(config.chat_template, config.chat_template_kwargs)
        settings |= encoding_settings(config, summary)
    settings |= {key: getattr(config, key) for key in _ROW_CHOICES}
    return {**settings, "decontaminate": corpus.banned_prompts and corpus.banned_prompts.digest}


def source_settings(corpus: Corpus, spec: SourceSpec) -> dict[str, Any]:
    """What a source holds, and its own keys. Where it lies is left out, so that it may move."""
    own = {key: value for key in RECORDED_KEYS if (value := getattr(spec, key)) is not None}
    own |= {key: to_json(own[key]) for key, to_json in _AS_JSON.items() if key in own}
    if (kwargs := own.pop("chat_template_kwargs", None)) is not None:
        own["chat_template"] = corpus.tokenizer.summary(corpus.config.chat_template, kwargs).template_digest
    return {**corpus.sources[spec.name].fingerprint, **own}
