"""A run's opened sources under one name in the cache, to open them again without the program that made them.

A snapshot holds only names, numbers and a tokenizer's definition, so opening one runs no code.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from aligner_data.cache.fingerprints import digest
from aligner_data.cache.remember import Arrays, recall, remembered, remembered_path
from aligner_data.cache.source import CachedSource
from aligner_data.cache.tokenizer import TokenizerSummary
from aligner_data.config import DataConfig
from aligner_data.config.sources import SourceSpec
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.decontamination import Prompts
from aligner_data.dataset.opened import TorchSource
from aligner_data.dataset.settings import RECORDED_KEYS

_VERSION = 1


def save_snapshot(corpus: Corpus) -> str:
    """Describe the training sources in the cache, and return the name of that description."""
    config, banned, tokenized = corpus.config, corpus.banned_prompts, corpus.tokenized
    sources = {
        spec.name: tokenized[spec.name].reference() if spec.name in tokenized else len(corpus.sources[spec.name])
        for spec in corpus.training
    }
    metadata: dict[str, Any] = {"sources": sources, "banned": banned and banned.digest, "summaries": {}}
    if corpus.trains_on_text:
        for kwargs in (None, config.chat_template_kwargs, *(spec.chat_template_kwargs for spec in corpus.training)):
            summary = corpus.tokenizer.summary(config.chat_template, kwargs)
            metadata["summaries"][digest(kwargs)] = summary._asdict()

        def definition() -> Arrays:
            return Arrays({"json": np.frombuffer(orjson.dumps(corpus.tokenizer.vocabulary.definition), np.uint8)}, {})

        remembered(corpus.cache_dir, _key("tokenizer", summary.tokenizer_digest), definition)
    name = digest(metadata)
    arrays = {"banned": banned.hashes} if banned else {}
    remembered(corpus.cache_dir, _key("sources", name), lambda: Arrays(arrays, metadata))
    return name


def open_snapshot(name: str, config: DataConfig, saved: Mapping[str, Any]) -> Corpus | None:
    """The sources of `config.blend` as the snapshot has them, or None if the cache lacks any part of it."""
    cache_dir = Path(config.cache_dir)
    if (stored := _recalled(cache_dir, "sources", name)) is None:
        return None
    references, summaries = stored.metadata["sources"], stored.metadata["summaries"]
    blend, tokenized, tokenizer = {}, {}, None
    for source, node in config.blend.items():
        blend[source] = {key: value for key, value in node.items() if key in (*RECORDED_KEYS, "weight")}
        if isinstance(reference := references.get(source), int):
            blend[source]["dataset"] = range(reference)
        elif reference and (opened := CachedSource.from_reference(cache_dir, reference)) is not None:
            blend[source]["records"], tokenized[source] = [], opened
        else:
            return None
    if summaries:
        if (definition := _recalled(cache_dir, "tokenizer", summaries[digest(None)]["tokenizer_digest"])) is None:
            return None
        tokenizer = _Decoder(summaries, definition.arrays["json"])
    banned = Prompts(stored.arrays["banned"], stored.metadata["banned"]) if stored.metadata["banned"] else None
    return _Snapshot(replace(config, blend=blend), saved, tokenized, tokenizer, banned)


def _key(kind: str, name: str) -> list[Any]:
    return ["snapshot", _VERSION, TokenizerSummary._fields, kind, name]


def _recalled(cache_dir: Path, kind: str, name: str) -> Arrays | None:
    return recall(remembered_path(cache_dir, _key(kind, name)), verify=True)


class _Decoder:
    """The part of a `LazyTokenizer` that looking at samples needs."""

    def __init__(self, summaries: Mapping[str, Any], definition: np.ndarray) -> None:
        self._summaries, self._definition = summaries, definition

    def summary(self, chat_template: Any = None, chat_template_kwargs: Any = None) -> TokenizerSummary:
        return TokenizerSummary(**self._summaries.get(digest(chat_template_kwargs), self._summaries[digest(None)]))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    @cached_property
    def _backend(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_buffer(self._definition.tobytes())


class _Snapshot(Corpus):
    def __init__(self, config: DataConfig, saved: Mapping[str, Any], *found: Any) -> None:
        self._found = found
        super().__init__(config, saved=saved)

    def _open(self, specs: list[SourceSpec]) -> None:
        self.tokenized, self.tokenizer, self.banned_prompts = self._found
        for spec in specs:
            is_text = spec.dataset is None
            self.sources[spec.name] = self.tokenized[spec.name] if is_text else TorchSource(spec.name, spec.dataset)
