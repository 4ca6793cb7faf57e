"""Builds a trainer together with its data module, from its datasets, from `data=`, or from both."""

import copy
import inspect
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from transformers import Trainer

from aligner_data import ConfigError, DataConfig, DataModule, Topology
from aligner_data.huggingface import arguments, tokenizer
from aligner_data.huggingface.hooks import is_default_collator, library_module, overrides, replaced, require
from aligner_data.huggingface.rows import PreparedRows, Reader, chat_columns, without_our_columns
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
    """One of a trainer's datasets."""

    source: Keys  # its node in the data config
    # Makes a micro-batch from (row, part) pairs, if the trainer's collator does so and not the data module.
    collate: Callable[[list[tuple[int, int]]], Any] | None = None


class Opening(Trainer):
    """Comes before a trainer's class among the parents, and opens the data.

    A port is a trainer with a `train_dataset`. TRL then tokenizes the rows as it always does, so that they are the
    same in every version, and the data module takes its tokens and decides which samples make each step.
    """

    data_collator: Any = None
    processing_class: Any
    train_dataset: Any
    _library_collator: Any = None  # the data_collator, if the trainer has picked it
    task: ClassVar[str]
    arguments_class: ClassVar[str]
    overlong: ClassVar[str] = "truncate"  # what the trainer does with a row over its max_length
    required_attributes: ClassVar[tuple[str, ...]] = ()
    required_methods: ClassVar[tuple[str, ...]] = (
        *("set_initial_training_values", "get_batch_samples", "evaluation_loop", "get_test_dataloader"),
        *("get_tp_size", "get_cp_size", "get_sp_size", "_get_num_items_in_batch", "_get_output_dir"),
        *("_init_training_state", "_hp_search_setup", "_save_checkpoint", "_track_num_input_tokens"),
        *("_remove_unused_columns", "_get_collator_with_removed_columns"),
    )

    def __init__(self, *positional: Any, data: Mapping[str, Any] | DataConfig | None = None, **keywords: Any) -> None:
        """Build the trainer and the data module. `data` has keys of the data config, and all else is the trainer's."""
        keywords = self._by_name(positional) | keywords
        self.args = self._arguments(keywords.get("args"))
        if keywords.get("args") or data:  # otherwise TRL names the output_dir after the model
            keywords["args"] = self.args
        self.train_dataset, self.eval_dataset = keywords.get("train_dataset"), keywords.get("eval_dataset")
        self._given, self._is_port = _set_keys(data), self.train_dataset is not None
        self._formatting: Any = keywords.get("formatting_func")
        self._place = arguments.place_among_ranks(self.args, keywords.get("model"))
        self._trl_tokenizes = self._is_port and self._leaves_rows_to_the_trainer(keywords)
        arguments.refuse(self._refusals(keywords))
        self._size = len(self.train_dataset) if self._is_port else 0  # before the trainer drops any row
        self._datasets: list[Any] = []
        self._opened: Keys = {}
        if "tokenizer" in self._given and hasattr(keywords.get("processing_class"), "get_vocab"):
            tokenizer.check_equal(keywords["processing_class"], self._given)
        (self._build_port if self._is_port else self._build_on_config)(keywords)
        require(self, self.required_attributes)
        arguments.check_parallelism(self, self._place)

    def _build_port(self, keywords: dict[str, Any]) -> None:
        if "tokenizer" in self._given and keywords.get("processing_class") is None:
            keywords["processing_class"] = tokenizer.loaded(self._given)
        self._build(keywords, self._given)
        self._open(self._given)
        if "chat_template" in self._given:
            self.processing_class = copy.deepcopy(self.processing_class)
            self.processing_class.chat_template = self.data.tokenizer.chat_template

    def _build_on_config(self, keywords: dict[str, Any]) -> None:
        # The data comes first here, since the trainer needs its tokenizer.
        self._given |= tokenizer.tokenizer_keys(self._given, keywords)
        self._open(self._given)
        if any(source["tokens"] is None for source in self.data.report().values()):
            raise ConfigError("A trainer cannot train on a torch Dataset in data=. Pass it as train_dataset.")
        processing_class = tokenizer.for_the_trainer(self.data, keywords.get("processing_class"), self.args)
        ours = {"processing_class": processing_class, "train_dataset": self._placeholder(processing_class)}
        self._build(keywords | ours | {"eval_dataset": None}, self.data.config.to_dict())
        self.train_dataset, self.eval_dataset = None, keywords.get("eval_dataset")

    def _build(self, keywords: dict[str, Any], keys: Keys) -> None:
        # The trainer would ask for an eval_dataset, though `data` may hold the validation rows.
        with replaced(self.args, eval_strategy="no", **self._arguments_to_build(keys)):
            super().__init__(**keywords)
        if keywords.get("data_collator") is None and is_default_collator(self.data_collator):  # a subclass may set one
            self._library_collator = self.data_collator

    def _open(self, given: Keys) -> None:
        """Open the data, unless that was done with the same keys and datasets. A script may have replaced either."""
        if not self._trl_tokenizes and self.data_collator is not self._library_collator:
            arguments.refuse(arguments.refusals_on_our_rows(self.args, {"data_collator": self.data_collator}))
        datasets = [self.train_dataset, self.eval_dataset, self._is_port and self.data_collator]
        if not self._datasets or any(map(operator.is_not, datasets, self._datasets)):
            self._rows, self._sources = self._read_datasets()
            self._datasets, self._opened = datasets, {}
        if (keys := self._keys(given) | self._sources) == self._opened:
            return
        self.data: DataModule = self._module(keys, self._rows)
        self._opened = keys
        if self.args.eval_strategy != "no" or self.args.eval_on_start:
            self._validation_loaders(self.data.initial_state())
        in_force = self.data.config.to_dict()
        logger.info(
            "%s: %s tokenizes the rows, with %s",
            type(self).__name__,
            "the trainer" if self._trl_tokenizes else "the data module",
            ", ".join(f"{key}={in_force[key]}" for key in _LOGGED_KEYS if in_force.get(key) is not None),
        )

    def _read_datasets(self) -> tuple[dict[str, Rows], Keys]:
        """The trainer's datasets by the name of their source, and the keys that make them sources."""
        rows = {"train": self._rows_of(self.train_dataset, self._size)} if self._is_port else {}
        held = None if {"validation", "validation_sets"} & self._given.keys() else self.eval_dataset
        if not isinstance(held, Mapping | None):
            rows["validation"] = self._rows_of(held)
        sources = {name: each.source for name, each in rows.items()}
        for name, dataset in held.items() if isinstance(held, Mapping) else ():
            rows["validation/train" if name == "train" else str(name)] = each = self._rows_of(dataset)
            sources.setdefault("validation_sets", {})[str(name)] = each.source
        return rows, sources

    def _rows_of(self, dataset: Any, size: int = 0) -> Rows:
        if not self._trl_tokenizes:
            reads_all = not self._is_port or {"schema", "columns", "transform"} & self._given.keys()
            whole = reads_all or self._formatting or self.task == "ppo"
            return Rows({"records": dataset if whole else chat_columns(dataset, has_labels=self.task == "kto")})
        dataset = self._prepared(dataset)
        collate = self._collator_of(without_our_columns(dataset))
        if self._text_tokenizer is None or not (reader := self._reader(dataset)):
            return Rows({"dataset": without_our_columns(dataset)}, lambda samples: collate([row for row, _ in samples]))
        records = PreparedRows(dataset, reader, size)
        source = {"records": records, "schema": "prepared"}
        if not self._needs_its_collator(dataset):
            return Rows(source)
        return Rows(source, lambda samples: collate([records.index_of(*each) for each in samples]))

    def _collator_of(self, dataset: Any) -> Callable[[list[int]], Any]:
        """What the trainer's own loader would make of the rows at some indices."""
        collator = self.data_collator
        if hasattr(dataset, "remove_columns"):
            dataset = self._remove_unused_columns(dataset)
        else:
            collator = self._get_collator_with_removed_columns(collator)
        return lambda indices: collator([dataset[index] for index in indices])

    def _keys(self, given: Keys) -> Keys:
        """The data config without the trainer's datasets."""
        keys = {"task": self.task, **self._settings(self._arguments_on_rows(), given).keys()}
        if self._is_port:
            is_ours = tokenizer.reads_images(self.processing_class) and not self._trl_tokenizes
            keys |= {"tokenizer": self.processing_class if is_ours else self._text_tokenizer, "tokenizer_kwargs": None}
        if self._trl_tokenizes and self.data_collator is not self._library_collator:
            keys["max_length"] = NO_LIMIT  # the user's collator gets the rows as they are
        if self._keeps_micro_batches:
            keys.setdefault("balance", False)
        elif self.task == "dpo" and given.get("rules_version") != 1:
            keys.setdefault("equal_micro_batches", False)  # since each is weighed by its share of the pairs
        return keys

    def _settings(self, args: Any, given: Keys) -> Settings:
        return Settings(args, given, self._is_port, self.overlong, self._place.dp_size)

    def _module(self, keys: Keys, rows: Mapping[str, Rows]) -> DataModule:
        if any(each.collate for each in rows.values()) and keys.get("pack_to"):
            raise ConfigError("Neither packing nor data.pack_to can go with the collator that makes these batches.")
        collate_fn = None
        if any("dataset" in each.source for each in rows.values()):  # items that the data module does not look into
            keys = {**keys, "pad_to_multiple_of": None}
            collate_fn = self._get_collator_with_removed_columns(self.data_collator)
        # Under GRPO every rank loads the whole step, since a prompt's generations may lie on several.
        topology = Topology() if self.task == "ppo" else self._place
        return DataModule.from_config(keys, topology=topology, collate_fn=collate_fn)

    def _validation_loaders(self, state: Any) -> dict[str, Any]:
        if loaders := self.data.validation_dataloaders(state):
            return loaders
        raise ConfigError(
            "The trainer is to evaluate, but the data has no validation. Pass an eval_dataset, or set data.validation, "
            "such as 0.05, and a data.limit_val_batches above 0."
        )

    def _refusals(self, keywords: Mapping[str, Any]) -> Iterator[str]:
        args, given = self.args, self._given
        if self._is_port == bool({"train", "blend"} & given.keys()):
            yield "train_dataset: Name the rows to train on once, here or as train or blend in data=."
        if given.get("task", self.task) != self.task or given.get("layout", "huggingface") != "huggingface":
            yield f"data: {type(self).__name__} needs data.task={self.task} and data.layout=huggingface."
        if "pack_to" in given and self.task == "dpo":
            yield f"data.pack_to: {type(self).__name__} cannot take packed batches. Remove it."
        yield from arguments.refusals(args, keywords)
        yield from arguments.refusals_of_a_subclass(type(self), self._trl_tokenizes)
        yield from self._settings(args, given).contradictions()
        if not self._trl_tokenizes:
            yield from arguments.refusals_on_our_rows(args, keywords)
        if not self._is_port:
            yield from arguments.refusals_without_a_dataset(args, given.get("rules_version"))

    def _by_name(self, positional: tuple[Any, ...]) -> dict[str, Any]:
        parents = type(self).__mro__
        for parent in parents[parents.index(Opening) + 1 :]:  # a subclass may only pass its *args on
            parameters = list(inspect.signature(parent.__init__).parameters.values())[1:]  # type: ignore[misc]
            if names := [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]:
                break
        if len(positional) > len(names):
            raise ConfigError("Pass this trainer's arguments by name, as in model=model, args=args.")
        return dict(zip(names, positional, strict=False))

    def _arguments(self, args: Any) -> Any:
        """As this trainer's class of arguments, which `SFTTrainer` too would make of plain `TrainingArguments`."""
        kind = getattr(library_module(type(self)), self.arguments_class)
        if isinstance(args, kind):
            return args
        return kind() if args is None else kind(**args.to_dict() | {"hub_token": args.hub_token})

    @property
    def _text_tokenizer(self) -> Any:
        processing_class = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        found = getattr(processing_class, "tokenizer", processing_class)
        return found if hasattr(found, "get_vocab") else None

    @property
    def _keeps_micro_batches(self) -> bool:
        """Whether a port's loss may depend on which samples share a micro-batch, so that it must get TRL's own."""
        return self._is_port and bool(
            self.task in ("kto", "ppo")
            or arguments.micro_batch_losses(self.args)
            or any(overrides(type(self), name) for name in ("compute_loss", "_compute_loss", "training_step"))
            or getattr(self, "aux_loss_enabled", False)
            or self.data_collator is not self._library_collator
            or "dataset" in self._rows["train"].source
        )

    # What follows differs from trainer to trainer.

    def _leaves_rows_to_the_trainer(self, keywords: Mapping[str, Any]) -> bool:
        return not any(key in self._given for key in _READING_KEYS)

    def _arguments_on_rows(self) -> Any:
        """The arguments, less what the trainer's own preparation or collator has taken over."""
        return self.args

    def _arguments_to_build(self, keys: Keys) -> dict[str, Any]:
        """The fields of `args` that have other values while the trainer's constructor runs."""
        return {}

    def _placeholder(self, processing_class: Any) -> Any:
        """The `train_dataset` for the constructor of a trainer that has none."""
        return None

    def _prepared(self, dataset: Any) -> Any:
        """The dataset as the trainer tokenizes it, which it may have done already."""
        return dataset

    def _reader(self, dataset: Any) -> Reader | None:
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
