"""A tokenizer that transformers loads only if the cache has not seen it, or if the user asks for it.

Importing transformers and loading a tokenizer takes seconds. A warm start needs only a few digests, and encoding and
decoding need only the tokenizer's backend, so those are stored in the cache under the identity of its files.
"""

import copy
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from aligner_data.cache.array_file import Arrays, write_array_file
from aligner_data.cache.fingerprints import digest
from aligner_data.cache.remember import recall
from aligner_data.encoding.templates.template import TemplateChoice
from aligner_data.encoding.tokenizers.identity import files_identity
from aligner_data.encoding.tokenizers.loading import BUILTIN, BUILTIN_PAD_ID, chatml_template, load_tokenizer
from aligner_data.encoding.tokenizers.model_files import ModelFacts, read_model_facts
from aligner_data.encoding.tokenizers.vocabulary import Vocabulary
from aligner_data.errors import ConfigError

_LAYOUT_VERSION = 4


class TokenizerSummary(NamedTuple):
    """What a start needs to know of a tokenizer and a chat template when all rows are in the cache."""

    tokenizer_digest: str
    template_digest: str
    has_template: bool
    is_chat_model: bool  # whether there is a template, other than the one that lets anything be tried on `builtin`
    takes_parts: bool  # whether the template loops over a message's content
    pad_id: int
    max_length: int | None  # the model's own limit, if it states one
    stop_ids: tuple[int, ...]  # of the model's generation config
    control_tokens: tuple[str, ...]  # the added tokens that show a text to have been through the template
    processor_digest: str | None = None  # of how images become tokens


@dataclass(frozen=True)
class _Metadata:
    """The last four fields have a tokenizer's own names, so that this can stand in for one."""

    digest: str
    pad_id: int
    special_tokens: list[str]
    eos_token: str | None
    eos_token_id: int | None
    chat_template: str | dict[str, str] | None
    special_tokens_map: dict[str, Any]


class LazyTokenizer:
    """The tokenizer of a config. It can be pickled, and a tokenizer that it loaded by name stays out of the pickle.

    From rules version 2 on, the template in a model's `chat_template.json` counts as the tokenizer's own. So does that
    of a processor, which may be given in the tokenizer's place.
    """

    def __init__(
        self,
        name_or_object: Any,
        *,
        tokenizer_kwargs: Mapping[str, Any] | None = None,
        cache_dir: str | Path,
        rules_version: int = 2,
    ) -> None:
        self._processor_template: Any = None
        self._processor_digest: str | None = None
        if hasattr(name_or_object, "image_processor"):
            self._processor_template, name_or_object = name_or_object.chat_template, name_or_object.tokenizer
        self._name = str(name_or_object) if isinstance(name_or_object, str | Path) else None
        if tokenizer_kwargs and self._name in (None, BUILTIN):
            raise ConfigError(
                "data.tokenizer_kwargs is passed to from_pretrained, which is not called for a tokenizer object or for "
                "builtin. Remove data.tokenizer_kwargs, or set data.tokenizer to a Hugging Face name or a folder."
            )
        self._tokenizer = name_or_object if self._name is None else None
        self._kwargs, self._cache_dir = dict(tokenizer_kwargs or {}), Path(cache_dir)
        self._metadata: _Metadata | None = None
        self._identity: Any = None
        self._model, self._rules_version = ModelFacts(), rules_version

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in ("vocabulary", "_stored_backend")}
        return state if self._name is None else state | {"_tokenizer": None}

    def serve_with(self, template: Any, behaviour: Any) -> None:
        """Take a processor's template, if it has one, and what the processor does with images."""
        self._processor_template, self._processor_digest = template or self._processor_template, digest(behaviour)

    def load(self) -> Any:
        """The transformers tokenizer. Raises `ConfigError` if it is no longer the one that `summary` described."""
        if self._tokenizer is None:
            tokenizer = load_tokenizer(str(self._name), self._kwargs)
            is_same = self._metadata is None or (self._identity is not None and self._identity == self._identify())
            if not is_same and _describe(tokenizer, Vocabulary(tokenizer)) != self._metadata:
                raise ConfigError(
                    f"data.tokenizer={self._name} has changed since the data was opened. Put it back, or start again. "
                    "For a tokenizer from the hub, data.tokenizer_kwargs={revision: COMMIT} keeps one version."
                )
            self._tokenizer = tokenizer
        return self._tokenizer

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The tokenizer's definition, which takes a moment to read and so is shared by all encoders."""
        if self._tokenizer is None and self._metadata is not None and self._stored_backend is not None:
            stored = Vocabulary(SimpleNamespace(backend_tokenizer=self._stored_backend, **vars(self._metadata)))
            if stored.digest == self._metadata.digest:  # Reading a definition back can number its added tokens anew.
                return stored
        return Vocabulary(self.load())

    def encoder_arguments(self) -> dict[str, Any]:
        """What an `Encoder` needs of the tokenizer, without importing transformers if the cache has it."""
        return {"tokenizer": self._as_served(), "vocabulary": self.vocabulary, "model": self._model}

    def summary(
        self, chat_template: str | None = None, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> TokenizerSummary:
        """Describe the tokenizer with these values of the config, and load it only if the cache has not seen it."""
        metadata = self._as_served()
        templates = TemplateChoice(metadata, chat_template, chat_template_kwargs)
        written = [token for token in metadata.special_tokens if templates.names(token) or token == metadata.eos_token]
        # It may come as an object, or from a folder that it was saved to.
        is_builtin = chat_template is None and (metadata.pad_id, templates.text) == (BUILTIN_PAD_ID, chatml_template())
        return TokenizerSummary(
            tokenizer_digest=metadata.digest,
            template_digest=templates.digest,
            has_template=templates.text is not None,
            is_chat_model=templates.text is not None and not is_builtin,
            takes_parts=templates.takes_parts,
            pad_id=metadata.pad_id,
            max_length=self._model.max_length,
            stop_ids=tuple(self._model.stop_ids),
            control_tokens=tuple(written),
            processor_digest=self._processor_digest,
        )

    def decode(self, ids: Sequence[int]) -> str:
        """The text with its special tokens and its spaces as they are, if possible without importing transformers."""
        self._recall()
        backend = (self._tokenizer is None and self._stored_backend) or self.load().backend_tokenizer
        return str(backend.decode(list(ids), skip_special_tokens=False))

    def with_template(self, chat_template: str | None) -> Any:
        """The tokenizer with the template that the data is rendered with, which is a copy if its own is another."""
        tokenizer = self.load()
        text = self._served_template or tokenizer.chat_template
        if chat_template is not None:
            text = TemplateChoice(tokenizer, chat_template, None).text
        if text != tokenizer.chat_template:
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.chat_template = text
        return tokenizer

    @property
    def _served_template(self) -> Any:
        self._recall()
        return (self._processor_template or self._model.processor_template) if self._rules_version > 1 else None

    def _as_served(self) -> _Metadata:
        return replace(self._recall(), chat_template=self._served_template or self._recall().chat_template)

    def _recall(self) -> _Metadata:
        if self._metadata is None:
            self._identity = self._identify(ask_hub=True)
            stored = self._stored()
            facts = stored.metadata if stored else self._store()
            self._metadata, self._model = _Metadata(**facts["tokenizer"]), ModelFacts(**facts["model"])
        return self._metadata

    def _identify(self, *, ask_hub: bool = False) -> Any:
        return None if self._name is None else files_identity(self._name, self._kwargs, ask_hub=ask_hub)

    def _path(self) -> Path:
        versions = [_LAYOUT_VERSION, *_library_versions()]
        arguments = sorted(item for item in self._kwargs.items() if item[0] != "token")
        return self._cache_dir / "tokenizers" / digest(versions, self._name, arguments, self._identity)

    def _stored(self) -> Arrays | None:
        return None if self._identity is None else recall(self._path())

    def _store(self) -> dict[str, Any]:
        was_loaded, tokenizer = self._tokenizer is not None, self.load()
        described = _describe(tokenizer, self.vocabulary)
        model = ModelFacts() if self._name == BUILTIN else read_model_facts(tokenizer, self._name, self._kwargs)
        facts: dict[str, Any] = {"tokenizer": asdict(described), "model": asdict(model)}
        # Only what was loaded from files that stood still is stored. A read-only cache works, and starts more slowly.
        if not was_loaded and self._identity is not None and self._identity == self._identify():
            definition = tokenizer.backend_tokenizer.to_str().encode()
            facts["checksum"] = zlib.crc32(definition)
            with suppress(OSError):
                write_array_file(self._path(), {"definition": np.frombuffer(definition, np.uint8)}, facts)
        return facts

    @cached_property
    def _stored_backend(self) -> Any:
        stored = self._stored()
        if stored is None or zlib.crc32(definition := stored.arrays["definition"].data) != stored.metadata["checksum"]:
            return None
        from tokenizers import Tokenizer

        return Tokenizer.from_buffer(definition.tobytes())


def _describe(tokenizer: Any, vocabulary: Vocabulary) -> _Metadata:
    return _Metadata(
        digest=vocabulary.digest,
        pad_id=next(n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if n is not None),
        special_tokens=[token["content"] for token in vocabulary.added_tokens if token["special"]],
        eos_token=vocabulary.eos_text,
        eos_token_id=vocabulary.eos_id,
        chat_template=tokenizer.chat_template,
        special_tokens_map=dict(tokenizer.special_tokens_map),
    )


@cache
def _library_versions() -> tuple[str, str]:
    """transformers builds some tokenizers from its own code rather than from their tokenizer.json."""
    return version("transformers"), version("tokenizers")
