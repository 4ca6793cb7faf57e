"""The sources that a config names, opened: their rows, tokenized and checked."""

import functools
import logging
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from aligner_data.batching.huggingface import HuggingFaceLayout
from aligner_data.batching.layout import Layout, round_up
from aligner_data.batching.megatron import MegatronLayout
from aligner_data.cache.build import old_objects_frozen, usable_cores
from aligner_data.cache.lookup import cached_rows
from aligner_data.cache.rows import CachedRows, OpaqueRows, Rows
from aligner_data.cache.transforms import transform_digests
from aligner_data.config import DataConfig
from aligner_data.config.sources import SourceSpec, hold_out, training_sources, validation_sources
from aligner_data.encoding.encoder import Encoder
from aligner_data.encoding.tokenizers.loading import load_tokenizer
from aligner_data.errors import ConfigError, DataError
from aligner_data.loaders.pool import Pool
from aligner_data.records.source import Source
from aligner_data.tasks import TASKS
from aligner_data.topology import Topology

logger = logging.getLogger("aligner_data")


class Corpus:
    """Building one tokenizes whatever the cache lacks, and raises for anything that would stop training later."""

    def __init__(self, config: DataConfig, topology: Topology, collate_fn: Callable[..., Any] | None) -> None:
        self.config = config
        self.training = training_sources(config)
        taken = {spec.name for spec in self.training}
        # By the name of its loader. A source's name identifies its samples, so no two may share one.
        self.validation = {
            spec.name: replace(spec, name=f"validation/{spec.name}") if spec.name in taken else spec
            for spec in validation_sources(config)
        }
        specs = [*self.training, *self.validation.values()]
        self._check_datasets(specs, collate_fn)
        # Before the slow work, so that a missing file is reported at once.
        sources = {spec.name: self._source(spec) for spec in specs if spec.dataset is None}
        if sources and config.tokenizer is None:
            raise ConfigError("data.tokenizer is not set. Use a Hugging Face name or folder, or builtin.")
        transforms = {id(spec.transform): spec.transform for spec in specs}
        self._transform_digests = {key: transform_digests(transform) for key, transform in transforms.items()}
        self.tokenizer = None if config.tokenizer is None else load_tokenizer(config.tokenizer)
        self._encoder = functools.cache(self._new_encoder)
        self.rows: dict[str, Rows] = {}
        with old_objects_frozen():
            self.settings = self._settings(encoded=self.training[0].dataset is None)
            layout = self._layout(topology, self._encoder(config.fast_tokenizer).pad_id if sources else 0)
            for spec in specs:
                self.rows[spec.name] = rows = self._open(spec, sources.get(spec.name))
                _announce(spec, rows)
                if isinstance(rows, CachedRows):
                    _check_fit(rows, layout)
        self.pool = Pool(self.rows, layout, collate_fn)

    def _check_datasets(self, specs: list[SourceSpec], collate_fn: object) -> None:
        opaque = [spec for spec in specs if spec.dataset is not None]
        if len({spec.dataset is None for spec in self.training}) > 1:
            raise ConfigError(
                f"{opaque[0].key} is a torch Dataset, whose samples cannot share a micro-batch with tokenized rows. "
                "Blend only Datasets, or pass this one as records."
            )
        if collate_fn is not None and not opaque:
            raise ConfigError("collate_fn applies to a torch Dataset, and no source is one. Use data.layout instead.")

    def _source(self, spec: SourceSpec) -> Source:
        options = {key: getattr(spec, key) for key in ("path", "records", "split", "schema", "columns", "transform")}
        return Source(name=spec.name, string_prompts=self.config.string_prompts, **options)

    def _new_encoder(self, fast: bool) -> Encoder:
        keys = ("chat_template", "chat_template_kwargs", "train_on", "max_length", "overlong", "max_new_tokens")
        return Encoder(
            rules=TASKS[self.config.task].encoding,
            tokenizer=self.tokenizer,
            fast=fast,
            **{key: getattr(self.config, key) for key in keys},
        )

    def _encoding(self) -> dict[str, Any]:
        """All that decides a record's tokens, by config key."""
        config, encoder = self.config, self._encoder(self.config.fast_tokenizer)
        keys = ["task", "string_prompts", "max_length", "overlong"]
        keys.append("max_new_tokens" if config.task == "ppo" else "train_on")
        digests = {"tokenizer": encoder.tokenizer_digest, "chat_template": encoder.template_digest}
        return {**digests, **{key: getattr(config, key) for key in keys}}

    def _settings(self, *, encoded: bool) -> dict[str, Any]:
        """What a resume compares, beside the sources."""
        config, amount = self.config, hold_out(self.config)
        settings = {"task": config.task, "shuffle": config.shuffle, "hold_out": amount}
        return {**settings, "split_seed": config.split_seed, **(self._encoding() if encoded else {})}

    def _layout(self, topology: Topology, pad_id: int) -> Layout:
        config = self.config
        layout = (MegatronLayout if config.layout == "megatron" else HuggingFaceLayout)(
            task=config.task,
            pad_id=pad_id,
            max_length=config.max_length,
            pad_to_multiple_of=config.pad_to_multiple_of or 1,
            pack_to=config.pack_to,
            pack_fixed_shape=config.pack_fixed_shape,
            cp_rank=topology.cp_rank,
            cp_size=topology.cp_size,
        )
        if layout.capacity != config.pack_to and (config.pack_fixed_shape or not layout.capacity):
            raise ConfigError(
                f"data.pack_to={config.pack_to} is not a multiple of {layout.multiple}, which pad_to_multiple_of and "
                f"the context-parallel size ask for. Use {round_up(config.pack_to, layout.multiple)}."
            )
        return layout

    def _open(self, spec: SourceSpec, source: Source | None) -> Rows:
        if source is None:
            return OpaqueRows(spec.dataset)
        config = self.config
        if config.string_prompts == "auto" and not self._encoder(config.fast_tokenizer).has_template:
            source.string_prompts = "plain"  # a base model's tokenizer has no turn to put a question in
        return cached_rows(
            source,
            transform=self._transform_digests[id(spec.transform)],
            encoder=self._encoder,
            encoding=self._encoding(),
            fast=config.fast_tokenizer,
            skip_bad_rows=config.bad_rows == "skip",
            cache_dir=Path(config.cache_dir),
            processes=config.prepare_processes or usable_cores(),
        )


def _announce(spec: SourceSpec, rows: Rows) -> None:
    """Say what became of a source's rows, on every start: a warm cache must not hide what was dropped."""
    report = rows.report()
    outcome = f"{report['kept']} of {report['rows']} rows kept" + (f", {report['cut']} cut" if report["cut"] else "")
    for reason, count in report["dropped"].items():
        outcome += f"; {count} dropped as {reason} (first {report['locations'][reason][0]})"
    place = ", ".join(spec.path or ["in memory"])
    if not report["kept"]:
        fix = "Raise data.max_length, or see data.overlong." if "too_long" in report["dropped"] else "Check its rows."
        raise DataError(f"Source {spec.name} ({spec.key}, {place}) is empty: {outcome}. {fix}")
    level = logging.WARNING if report["dropped"] or report["cut"] else logging.INFO
    logger.log(level, "Source %s (%s): %s", spec.name, place, outcome)
    for note, count in report["notes"].items():
        warnings.warn(f"Source {spec.name}, {count} of {report['kept']} rows: {note}.", stacklevel=2)
    if isinstance(rows, CachedRows) and rows.facts["warning"]:
        warnings.warn(f"Source {spec.name}: {rows.facts['warning']}", stacklevel=2)


def _check_fit(rows: CachedRows, layout: Layout) -> None:
    """The packer never cuts, so the longest sample must fit."""
    # The stored longest row usually settles it, which keeps a warm start from reading every length.
    if not layout.capacity or rows.facts["longest"] + rows.sides * (layout.multiple - 1) <= layout.capacity:
        return
    needed = layout.packed_length(rows.lengths()).sum(axis=1)
    longest = int(needed.argmax())
    if needed[longest] > layout.capacity:
        raise ConfigError(
            f"data.pack_to={layout.pack_to} is below the longest sample: {rows.where(longest)} takes {needed[longest]} "
            f"tokens. Use {round_up(needed[longest], layout.multiple)} or more, or lower data.max_length."
        )
