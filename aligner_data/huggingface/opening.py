"""Builds a trainer together with its data module, from its datasets, from `data=`, or from both."""

import copy
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from transformers import Trainer

from aligner_data import ConfigError, DataConfig, DataModule, Topology
from aligner_data.huggingface import arguments, tokenizer
from aligner_data.huggingface.hooks import library_class, overrides, refuse_overrides, replaced, require
from aligner_data.huggingface.rows import PreparedRows, Row, chat_columns, without_numbers
from aligner_data.huggingface.settings import NO_LIMIT, Keys, Settings

logger = logging.getLogger("aligner_data")

# Beside a train_dataset, any of these has the data module read and tokenize the rows in TRL's place.
_READING_KEYS = (
    *("schema", "columns", "transform", "ignore", "string_prompts", "bad_rows", "overlong", "train_on"),
    *("match_inference", "chat_template", "chat_template_kwargs", "keep_special_tokens"),
    *("processor", "processor_kwargs", "image_folder"),
)
_LOGGED_KEYS = (
    *("task", "global_batch_size", "global_batch_tokens", "micro_batch_size", "pack_to", "seed", "shuffle"),
    *("last_batch", "max_length", "overlong", "train_on"),
)


class Rows(NamedTuple):
    """One of a trainer's datasets.

    Attributes:
        source: Its node in the data config.
        collate: Makes a micro-batch from (row, part) pairs, if the trainer's collator does so and not the data module.
    """

    source: Keys
    collate: Callable[[list[tuple[int, int]]], Any] | None = None


class Opening(Trainer):
    """Comes before a trainer's class among the parents, and opens the data.

    A port is a trainer with a `train_dataset`. TRL then tokenizes the rows as it always does, so that they are the
    same in every version, and the data module takes its tokens and decides which samples make each step.
    """

    task: ClassVar[str]
    arguments_class: ClassVar[str]
    overlong: ClassVar[str] = "truncate"
    required_attributes: ClassVar[tuple[str, ...]] = ()
    required_methods: ClassVar[tuple[str, ...]] = (
        *("set_initial_training_values", "get_batch_samples", "evaluation_loop", "get_test_dataloader"),
        *("get_tp_size", "get_cp_size", "get_sp_size", "_get_num_items_in_batch", "_get_output_dir"),
        *("_init_training_state", "_hp_search_setup", "_run_epoch", "_save_checkpoint", "_track_num_input_tokens"),
        *("_remove_unused_columns", "_get_collator_with_removed_columns"),
    )

    def __init__(self, *positional: Any, data: Mapping[str, Any] | DataConfig | None = None, **keywords: Any) -> None:
        """Build the trainer and the data module.

        Args:
            *positional: The trainer's own arguments.
            data: Keys of the data config. Without a `train_dataset` they name the rows, and beside one they add to
                what the trainer's arguments say, or override it.
            **keywords: The trainer's own arguments.

        Raises:
            ConfigError: If an argument cannot be followed or contradicts `data`, if the data does not suit this
                trainer, or if `processing_class` and `data` name two different tokenizers.
        """
        keywords = {**self._by_name(positional), **keywords}
        self._given = _set_keys(data)
        self._is_port = keywords.get("train_dataset") is not None
        # Building the arguments starts the process group, from which the data module learns its rank.
        args = keywords.get("args") or getattr(self._library_module, self.arguments_class)()
        arguments.check_processes(args)
        self._datasets = {name: keywords.get(name) for name in ("train_dataset", "eval_dataset")}
        self._formatting = keywords.get("formatting_func")
        self._trl_tokenizes = self._is_port and self._leaves_rows_to_the_trainer(args, keywords)
        self._check(args, keywords)
        self._rows: dict[str, Rows] = {}
        self._opened: list[Any] = []
        (self._build_port if self._is_port else self._build_on_config)(args, keywords)
        require(self, self.required_attributes)
        arguments.check_parallelism(self)

    def _build_port(self, args: Any, keywords: dict[str, Any]) -> None:
        if "tokenizer" in self._given and keywords.get("processing_class") is None:
            keywords["processing_class"] = tokenizer.loaded(self._given)
        with replaced(args, **self._arguments_to_build(args, self._given)):
            super().__init__(**keywords)
        self._library_collator = None if keywords.get("data_collator") else self.data_collator
        self._open(self._given)
        if "chat_template" in self._given:
            self.processing_class = copy.deepcopy(self.processing_class)
            self.processing_class.chat_template = self.data.tokenizer.chat_template

    def _build_on_config(self, args: Any, keywords: dict[str, Any]) -> None:
        # The data comes first here, since the trainer needs its tokenizer.
        self.args, self.train_dataset, self.eval_dataset = args, None, keywords.get("eval_dataset")
        self._given |= tokenizer.tokenizer_keys(self._given, keywords, args)
        self._open(self._given)
        self._check_batches()
        processing_class = tokenizer.for_the_trainer(self.data, keywords.get("processing_class"), args)
        placeholder = self._placeholder_dataset(processing_class)
        if self.data._images and hasattr(placeholder, "add_column"):  # so that TRL checks the model for images
            placeholder = placeholder.add_column("images", [None])
        keywords.update(
            args=args, processing_class=processing_class, train_dataset=placeholder, eval_dataset=placeholder
        )
        with replaced(args, **self._arguments_to_build(args, self.data.config.to_dict())):
            super().__init__(**keywords)
        self.train_dataset, self.eval_dataset = None, self._datasets["eval_dataset"]

    def _open(self, given: Keys) -> None:
        """Open the data, unless that was done with the same keys and datasets. A script may have replaced either."""
        keys = self._keys(given)
        objects = [self.train_dataset, self.eval_dataset, self.data_collator if self._is_port else None]
        if self._opened and self._opened[0] == keys and all(map(_is, self._opened[1:], objects)):
            return
        self._rows, sources = {}, {}
        if self._is_port:
            self._rows["train"] = self._rows_of(self.train_dataset, len(self._datasets["train_dataset"]))
            sources["train"] = self._rows["train"].source
        if self.eval_dataset is not None and not {"validation", "validation_sets"} & given.keys():
            sources |= self._validation_sources(self.eval_dataset, self._rows)
        self.data: DataModule = self._module(keys | sources, self._rows)
        self._opened = [keys, *objects]
        if self.args.eval_strategy != "no" or self.args.eval_on_start:
            self._validation_loaders(self.data.initial_state())
        in_force = self.data.config.to_dict()
        logger.info(
            "%s: %s tokenizes the rows, with %s",
            type(self).__name__,
            "the trainer" if self._trl_tokenizes else "the data module",
            ", ".join(f"{key}={in_force[key]}" for key in _LOGGED_KEYS if in_force.get(key) is not None),
        )

    def _module(self, keys: Keys, rows: Mapping[str, Rows]) -> DataModule:
        if any(each.collate for each in rows.values()) and keys.get("pack_to"):
            raise ConfigError("data.pack_to cannot go with a collator of the trainer's, which makes the batches here.")
        collate_fn = None
        if any("dataset" in each.source for each in rows.values()):  # items that the data module does not look into
            keys = {**keys, "pad_to_multiple_of": None}
            collate_fn = self._get_collator_with_removed_columns(self.data_collator)
        return DataModule.from_config(keys, topology=self._topology, collate_fn=collate_fn)

    def _keys(self, given: Keys) -> Keys:
        """The data config without the trainer's datasets."""
        keys = {"task": self.task, **self._settings(self._arguments_on_rows, given).keys()}
        if self._is_port:
            is_ours = tokenizer.reads_images(self.processing_class) and not self._trl_tokenizes
            keys |= {"tokenizer": self.processing_class if is_ours else self._text_tokenizer, "tokenizer_kwargs": None}
        if self._keeps_micro_batches:
            keys.setdefault("balance", False)
        if self._trl_tokenizes and self.data_collator is not self._library_collator:
            keys["max_length"] = NO_LIMIT  # the user's collator gets the rows as they are
        return keys

    def _settings(self, args: Any, given: Keys) -> Settings:
        return Settings(args=args, given=given, is_port=self._is_port, overlong=self.overlong)

    def _validation_sources(self, datasets: Any, rows: dict[str, Rows]) -> Keys:
        """The keys for one dataset, or for a dict of them. Each is added to `rows` under the name of its source."""
        if not isinstance(datasets, Mapping):
            rows["validation"] = self._rows_of(datasets)
            return {"validation": rows["validation"].source}
        found = {str(name): self._rows_of(dataset) for name, dataset in datasets.items()}
        rows |= {f"validation/{name}" if name == "train" else name: each for name, each in found.items()}
        return {"validation_sets": {name: each.source for name, each in found.items()}}

    def _rows_of(self, dataset: Any, size: int = 0) -> Rows:
        _check_is_no_stream(dataset)
        if not self._trl_tokenizes:
            reads_all = not self._is_port or {"schema", "columns", "transform"} & self._given.keys()
            whole = reads_all or self._formatting or self.task == "ppo"
            return Rows({"records": dataset if whole else chat_columns(dataset, has_labels=self.task == "kto")})
        dataset = self._prepared(dataset)
        collate = self._collator_of(dataset)
        if self._text_tokenizer is None or not (sample_of := self._sample_reader(dataset)):
            return Rows({"dataset": without_numbers(dataset)}, lambda samples: collate([row for row, _ in samples]))
        records = PreparedRows(dataset, sample_of, size)
        source = {"records": records, "schema": "prepared"}
        if not self._needs_its_collator(dataset):
            return Rows(source)
        return Rows(source, lambda samples: collate([records.index_of(*each) for each in samples]))

    def _collator_of(self, dataset: Any) -> Callable[[list[int]], Any]:
        """What the trainer's own loader would make of the rows at some indices."""
        dataset, collator = without_numbers(dataset), self.data_collator
        if hasattr(dataset, "remove_columns"):
            dataset = self._remove_unused_columns(dataset)
        else:
            collator = self._get_collator_with_removed_columns(collator)
        return lambda indices: collator([dataset[index] for index in indices])

    def _validation_loaders(self, state: Any) -> dict[str, Any]:
        if loaders := self.data.validation_dataloaders(state):
            return loaders
        raise ConfigError(
            "The trainer is to evaluate, but the data has no validation. Pass an eval_dataset, or set data.validation, "
            "such as 0.05, and a data.limit_val_batches above 0."
        )

    def _check(self, args: Any, keywords: Mapping[str, Any]) -> None:
        if self._is_port == bool({"train", "blend"} & self._given.keys()):
            raise ConfigError("Name the rows to train on once: as train_dataset, or as train or blend in data=.")
        if self._given.get("task", self.task) != self.task or self._given.get("layout", "huggingface") != "huggingface":
            raise ConfigError(f"{type(self).__name__} needs data.task={self.task} and data.layout=huggingface.")
        for datasets in self._datasets.values():
            for dataset in datasets.values() if isinstance(datasets, Mapping) else [datasets]:
                _check_is_no_stream(dataset)
        if "tokenizer" in self._given and hasattr(keywords.get("processing_class"), "get_vocab"):
            tokenizer.check_equal(keywords["processing_class"], self._given)
        self._check_subclass()
        arguments.refuse(self._refusals(args, keywords))

    def _check_subclass(self) -> None:
        loaders = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "_get_dataloader")
        others = ("get_batch_samples", "set_initial_training_values", "_get_train_sampler", "_get_eval_sampler")
        tokenizing = () if self._trl_tokenizes else ("_prepare_dataset", "_tokenize_prompts")
        refuse_overrides(type(self), (*loaders, *others, *tokenizing))
        for name in ("training_step", "prediction_step"):
            if not getattr(type(self), name).__module__.startswith("aligner_data."):
                raise ConfigError(
                    f"{type(self).__name__}.{name} would get a whole step in place of one micro-batch. Derive the "
                    "class from the plain trainer, and pass it to with_data_module."
                )

    def _refusals(self, args: Any, keywords: Mapping[str, Any]) -> Iterator[str]:
        yield from arguments.refusals(args, keywords)
        yield from self._settings(args, self._given).contradictions()
        if not self._trl_tokenizes:
            yield from arguments.refusals_on_our_rows(args, keywords)
        if not self._is_port:
            yield from arguments.refusals_without_a_dataset(args, self._given.get("rules_version"))

    def _check_batches(self) -> None:
        if next(iter(self.data.train_dataloader(self.data.initial_state()))).global_loss_tokens is None:
            raise ConfigError(
                f"{type(self).__name__} cannot train on a torch Dataset in data=. Pass it as train_dataset."
            )

    def _by_name(self, positional: tuple[Any, ...]) -> dict[str, Any]:
        parents = type(self).__mro__
        for parent in parents[parents.index(Opening) + 1 :]:
            parameters = list(inspect.signature(vars(parent).get("__init__", lambda: None)).parameters.values())[1:]
            if names := [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]:
                break
        if len(positional) > len(names):
            raise ConfigError("Pass this trainer's arguments by name, as in model=model, args=args.")
        return dict(zip(names, positional, strict=False))

    @property
    def _library_module(self) -> Any:
        """The module of transformers or TRL that defines this trainer."""
        library = library_class(type(self))
        return sys.modules[library.__module__] if library else None

    @property
    def _text_tokenizer(self) -> Any:
        processing_class = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        found = getattr(processing_class, "tokenizer", processing_class)
        return found if hasattr(found, "get_vocab") else None

    @property
    def _keeps_micro_batches(self) -> bool:
        """Whether a port's loss may depend on which samples share a micro-batch, so that it must get TRL's own."""
        return self._is_port and bool(
            arguments.micro_batch_losses(self.args)
            or any(overrides(type(self), name) for name in ("compute_loss", "_compute_loss", "training_step"))
            or getattr(self, "aux_loss_enabled", False)
            or self.data_collator is not self._library_collator
        )

    # What follows differs from trainer to trainer.

    _topology: ClassVar[Topology | None] = None

    @property
    def _arguments_on_rows(self) -> Any:
        """The arguments, less what the trainer's own preparation or collator has taken over."""
        return self.args

    def _leaves_rows_to_the_trainer(self, args: Any, keywords: Mapping[str, Any]) -> bool:
        return not any(key in self._given for key in _READING_KEYS)

    def _arguments_to_build(self, args: Any, keys: Keys) -> dict[str, Any]:
        """The fields of `args` that have other values while the trainer's constructor runs."""
        return {}

    def _placeholder_dataset(self, processing_class: Any) -> Any:
        """What the trainer's constructor gets in place of its datasets."""
        return [{}]

    def _prepared(self, dataset: Any) -> Any:
        """The dataset as the trainer tokenizes it, which it may have done already."""
        return dataset

    def _sample_reader(self, dataset: Any) -> Callable[[Row, int], Keys] | None:
        """How to find the tokens in a prepared row. Without one, the data module knows only the rows' numbers."""
        raise NotImplementedError

    def _needs_its_collator(self, dataset: Any) -> bool:
        """Whether the trainer's collator must make the micro-batches, since the tokens are not all that they hold."""
        return True


def _set_keys(data: Mapping[str, Any] | DataConfig | None) -> Keys:
    keys = data.to_dict() if isinstance(data, DataConfig) else {} if data is None else data
    if not isinstance(keys, Mapping):
        raise ConfigError(f"data= is a {type(data).__name__}. Pass the `data` node, or a dict of its keys.")
    given = {key: keys[key] for key in keys if keys[key] is not None}
    if isinstance(columns := given.get("columns"), Mapping) and not any(columns.values()):
        del given["columns"]  # Hydra's schema lists every name
    return given


def _check_is_no_stream(dataset: Any) -> None:
    if dataset is not None and not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ConfigError(
            f"A {type(dataset).__name__} has no rows to look up by number, so a run on it cannot resume exactly. Load "
            "the dataset without streaming, or name its files in data.train."
        )


def _is(first: Any, second: Any) -> bool:
    return first is second
