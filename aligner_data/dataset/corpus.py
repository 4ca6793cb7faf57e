"""The sources that a config names, opened: their rows, tokenized and checked."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from aligner_data.cache.building import Recipe
from aligner_data.cache.lookup import open_source
from aligner_data.cache.processes import collecting_rarely, usable_cores
from aligner_data.cache.remember import Arrays, remembered
from aligner_data.cache.source import CachedSource
from aligner_data.cache.tokenizer import LazyTokenizer, TokenizerSummary
from aligner_data.cache.transform_inputs import WatchedTransform
from aligner_data.compat.rows import Version1Source
from aligner_data.config import DataConfig
from aligner_data.config.combinations import check_sources, trains_on_all
from aligner_data.config.resolve import Facts, resolve
from aligner_data.config.sources import (
    SourceSpec,
    decontamination_source,
    hold_out,
    training_sources,
    validation_sources,
)
from aligner_data.dataset.announcements import announce
from aligner_data.dataset.decontamination import read_prompts
from aligner_data.dataset.opened import OpenedSource, TorchSource
from aligner_data.dataset.processors import open_processor, why_no_images
from aligner_data.encoding.encoder import Encoder
from aligner_data.encoding.lengths import LengthRules
from aligner_data.errors import ConfigError, DataError
from aligner_data.reading.files.urls import public_url
from aligner_data.reading.records.chat.image_parts import ImagesFound
from aligner_data.reading.records.rules import ModelFormat
from aligner_data.reading.records.source import Source
from aligner_data.tasks import TASKS

if TYPE_CHECKING:
    from aligner_data.images.processor import Processor

_MOST_IMAGE_WORKERS = 4
_DERIVED_VERSION = 2  # part of the key of all that this package keeps in the cache
_SOURCE_KEYS = ("train_on", "chat_template_kwargs", "ignore")
_LENGTH_KEYS = ("max_length", "overlong", "max_new_tokens")
_ENCODER_KEYS = (*_LENGTH_KEYS, "chat_template", "match_inference", "keep_special_tokens")


def encoding_settings(config: DataConfig, tokenizer: TokenizerSummary) -> dict[str, Any]:
    """All that decides a record's tokens, by config key."""
    keys = ["task", "string_prompts", "max_length", "overlong"]
    keys.append("max_new_tokens" if TASKS[config.task].encoding.prompt_only else "train_on")
    tokens = (config.keep_special_tokens or None) if config.rules_version == 1 else config.keep_special_tokens
    return {
        "tokenizer": tokenizer.tokenizer_digest,
        "chat_template": tokenizer.template_digest,
        **{key: getattr(config, key) for key in keys},
        "match_inference": config.match_inference,
        "keep_special_tokens": tokens and sorted(set(tokens)),
        **({"processor": tokenizer.processor_digest} if tokenizer.processor_digest else {}),
    }


class Corpus:
    """Building one tokenizes whatever the cache lacks, and raises for anything that would stop training later.

    `given` has None for the keys that the user left unset. `config` has the values in force, in a new run or in the one
    whose state has the settings `saved`.
    """

    def __init__(self, config: DataConfig, *, saved: Mapping[str, Any] | None = None, verify: bool = False) -> None:
        self.given, self.task, self.cache_dir = config, TASKS[config.task], Path(config.cache_dir)
        self.verify = verify
        self.training = training_sources(config)
        taken = {spec.name for spec in self.training}
        # A source's name identifies its samples, so no two may share one.
        self.validation = {
            spec.name: replace(spec, name=f"validation/{spec.name}") if spec.name in taken else spec
            for spec in validation_sources(config)
        }
        check_sources(config, self.training, list(self.validation.values()))
        specs = [*self.training, *self.validation.values()]
        self._saved, self.facts = saved, Facts()
        self._learn(is_torch_dataset=self.training[0].dataset is not None, trains_on_all=trains_on_all(config, specs))
        self.rules_version = cast(int, self.config.rules_version)
        self.sources: dict[str, OpenedSource] = {}
        self.tokenized: dict[str, CachedSource] = {}  # all but a user's torch Datasets
        self.processor: Processor | None = None
        self._open(specs)

    def _learn(self, **facts: Any) -> None:
        self.facts = self.facts._replace(**facts)
        self.config = resolve(self.given, self.facts, self._saved)

    def _open(self, specs: list[SourceSpec]) -> None:
        """Read and tokenize. A snapshot puts its own sources, tokenizer and banned prompts in place of this."""
        config, benchmark = self.config, decontamination_source(self.config)
        # Before the slow work, so that a missing file is reported at once.
        self.readers = {spec.name: self._reader(spec) for spec in specs if spec.dataset is None}
        if self.readers and config.tokenizer is None:
            raise ConfigError(
                "data.tokenizer is not set. Name your model's, as a Hugging Face name or a folder, since it decides "
                "the template, the masks and the lengths. data.tokenizer=builtin will do for a first look."
            )
        transforms = {id(spec.transform): spec.transform for spec in specs}
        digests = {key: WatchedTransform(transform, self.cache_dir) for key, transform in transforms.items()}
        self.tokenizer: Any = None
        if config.tokenizer is not None:
            options = {"tokenizer_kwargs": config.tokenizer_kwargs, "cache_dir": self.cache_dir}
            self.tokenizer = LazyTokenizer(config.tokenizer, rules_version=self.rules_version, **options)
        if self.readers:
            self._learn(model_limit=self.tokenizer.summary(config.chat_template).max_length)
        reason = why_no_images(self.config)
        self._settle_images(
            reason if reason or config.processor is None or not self.readers else open_processor(config)
        )
        try:
            self._open_sources(specs, digests)
        except ImagesFound:  # The processor's rules hold for all rows, so the sources before this one are opened again.
            self._settle_images(open_processor(config))
            self._open_sources(specs, digests)
        if self.has_images:
            self._learn(image_workers=min(_MOST_IMAGE_WORKERS, usable_cores()))
        self.banned_prompts = benchmark and read_prompts(
            benchmark, self.cache_dir, self.remember, self.rules_version, reads_images=self.processor is not None
        )

    def _settle_images(self, processor: "Processor | str | None") -> None:
        """Read images with this processor, refuse them for this reason, or stop at the first."""
        if processor is None or isinstance(processor, str):
            for reader in self.readers.values():
                reader.refuse_images(processor)
            return
        self.processor = processor
        self.tokenizer.serve_with(processor.processor.chat_template, processor.behaviour)
        for reader in self.readers.values():
            reader.read_images(processor.image_token)

    def _open_sources(self, specs: list[SourceSpec], digests: Mapping[int, WatchedTransform]) -> None:
        encoders: dict[tuple[str, bool], Encoder] = {}
        with collecting_rarely():
            for spec in specs:
                with spec.naming_own_keys():
                    if spec.dataset is None:
                        opened = self._tokenize(spec, digests[id(spec.transform)], encoders)
                        self.sources[spec.name] = self.tokenized[spec.name] = opened
                    else:
                        self.sources[spec.name] = TorchSource(spec.name, spec.dataset)
                    announce(self.config, spec, self.sources[spec.name])
        self._check_value_widths()

    @property
    def has_images(self) -> bool:
        """Whether any sample has one."""
        return self.processor is not None and any("images" in source.report() for source in self.tokenized.values())

    @property
    def pad_id(self) -> int:
        """The token that pads tokenized rows."""
        return self.tokenizer.summary(self.config.chat_template).pad_id if self.tokenized else 0

    @property
    def trains_on_text(self) -> bool:
        """False if the sources to train on are torch Datasets, whose content is not known."""
        return self.training[0].name in self.tokenized

    def remember(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """Something derived from the rows, kept in the cache so that a warm start does not read every row's hash."""
        return remembered(self.cache_dir, [_DERIVED_VERSION, key], compute, verify=self.verify)

    def _reader(self, spec: SourceSpec) -> Source:
        hold_out_by = self.config.hold_out_by if self._is_trained(spec) and hold_out(self.config) else None
        if hold_out_by == "prompt" and self.config.rules_version != 1:
            hold_out_by = None  # a row's parts may differ in their prompts: validation leaves out what would leak
        return (Version1Source if self.config.rules_version == 1 else Source)(
            name=spec.name,
            string_prompts=self.config.string_prompts,
            hold_out_by=hold_out_by,
            rules_version=self.rules_version,
            **spec.reading_options(),
        )

    def _is_trained(self, spec: SourceSpec) -> bool:
        return all(spec is not each for each in self.validation.values())

    def _tokenize(self, spec: SourceSpec, transform: Any, encoders: dict[tuple[str, bool], Encoder]) -> CachedSource:
        own = {key: value for key in _SOURCE_KEYS if (value := getattr(spec, key)) is not None}
        config, reader = replace(self.config, **own), self.readers[spec.name]
        summary = self.tokenizer.summary(config.chat_template, config.chat_template_kwargs)
        reader.model = ModelFormat(*(getattr(summary, name) for name in ModelFormat._fields))
        settings = encoding_settings(config, summary)
        hash_kinds = []
        if self._is_trained(spec):
            hash_kinds += ["group"] if config.hold_out_by not in ("row", "prompt") else []
            hash_kinds += [{"row": "samples", "prompt": "turns"}[config.deduplicate]] if config.deduplicate else []
        limits = {key: getattr(config, key) for key in _LENGTH_KEYS}
        tokens = {key: value for key, value in settings.items() if key not in limits}
        labels = {
            "source": ", ".join(map(public_url, spec.path or [f"{spec.name} (in memory)"])),
            "tokenizer": str(
                getattr(getattr(config.tokenizer, "tokenizer", config.tokenizer), "name_or_path", config.tokenizer)
            ),
        }
        recipe = Recipe(
            source=reader,
            task=self.task,
            transform=transform,
            encoder=functools.partial(self._encoder, config, encoders, repr((settings, config.ignore))),
            encoding=tokens
            | {"model": [summary.max_length, summary.stop_ids, self.processor and self.processor.identity]},
            lengths=LengthRules(rules=self.task.encoding, model_limit=summary.max_length, **limits),
            labels=labels,
            fast=config.fast_tokenizer,
            skip_bad_rows=config.bad_rows == "skip",
            cache_dir=self.cache_dir,
            processes=config.prepare_processes or usable_cores(),
            hash_kinds=tuple(hash_kinds),
            verify=self.verify,
        )
        return open_source(recipe)

    def _encoder(self, config: DataConfig, made: dict[tuple[str, bool], Encoder], key: str, fast: bool) -> Encoder:
        """Sources with equal settings share one, since it takes a moment to set up."""
        if (key, fast) not in made:
            options = {name: getattr(config, name) for name in (*_ENCODER_KEYS, "train_on", "chat_template_kwargs")}
            options |= {"ignore": config.ignore or (), "rules_version": self.rules_version}
            options |= self.tokenizer.encoder_arguments()
            kind: Callable[..., Encoder] = Encoder
            if self.processor:
                from aligner_data.encoding.images import ImageEncoder

                kind = functools.partial(ImageEncoder, self.processor)
            made[key, fast] = kind(rules=self.task.encoding, fast=fast, **options)
        return made[key, fast]

    def _check_value_widths(self) -> None:
        """A micro-batch stacks its samples' values, and a model has one head for each."""
        first: dict[str, tuple[int, str]] = {}
        for source in self.tokenized.values():
            for name, places in source.value_widths.items():
                for width, place in places.items():
                    if (other := first.setdefault(name, (width, place)))[0] != width:
                        raise DataError(
                            f"{place} has {width} {name}, but {other[1]} has {other[0]}. Give every row as many, in "
                            "the same order, with null for one that is missing."
                        )
