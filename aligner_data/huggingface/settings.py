"""What a trainer's arguments mean as keys of the data config."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from aligner_data.huggingface.hooks import changed_fields

NO_LIMIT = 2**20
Keys = dict[str, Any]


def _shuffle(args: Any) -> Keys:
    in_order = args.train_sampling_strategy == "sequential"
    if hasattr(args, "num_generations"):
        return {"shuffle": bool(args.shuffle_dataset) and not in_order}
    # SFTTrainer may shuffle the rows once before it goes through them in order, and KTOTrainer always does.
    return {"shuffle": not in_order or getattr(args, "shuffle_dataset", hasattr(args, "desirable_weight"))}


def _train_on(args: Any) -> Keys:
    return {"train_on": "assistant" if args.assistant_only_loss or args.completion_only_loss else "all"}


def _padding(args: Any) -> Keys:
    is_ours = args.pad_to_multiple_of != "auto" and not hasattr(args, "num_generations")  # GRPO pads what it generates
    return {"pad_to_multiple_of": args.pad_to_multiple_of} if is_ours else {}


def is_template_file(path: str) -> bool:
    """Whether TRL takes this `chat_template_path` for a Jinja file, and not for a model to copy tokens from."""
    return os.path.isfile(path) and path.endswith((".jinja", ".j2"))  # noqa: PTH113 (a Path refuses some model names)


# The arguments that stand for one key each. The batch sizes, `seed` and packing are worked out below.
MEANINGS: dict[str, Callable[[Any], Keys]] = {
    "data_seed": lambda args: {"seed": args.data_seed},
    "train_sampling_strategy": _shuffle,
    "shuffle_dataset": _shuffle,
    "dataloader_drop_last": lambda args: {"last_batch": "drop" if args.dataloader_drop_last else "pad"},
    "dataloader_num_workers": lambda args: {"num_workers": args.dataloader_num_workers},
    "dataset_num_proc": lambda args: {"prepare_processes": args.dataset_num_proc},
    "max_length": lambda args: {"max_length": args.max_length or NO_LIMIT},
    "pad_to_multiple_of": _padding,
    "assistant_only_loss": _train_on,
    "completion_only_loss": _train_on,
    "chat_template_kwargs": lambda args: {"chat_template_kwargs": args.chat_template_kwargs},
    "num_generations": lambda args: {"samples_per_prompt": args.num_generations},
    "max_completion_length": lambda args: {"max_new_tokens": args.max_completion_length or 0},
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keys that follow from a trainer's arguments and from `data=` together.

    Attributes:
        args: The `TrainingArguments`, or TRL's subclass of them.
        given: The keys that `data=` sets.
        is_port: Whether the trainer has a `train_dataset`. Then each argument holds at its default too, and `given`
            overrides it. Otherwise only the sizes and the seed do, and `given` must not contradict the others.
        overlong: What the trainer does with a row over its `max_length`.
    """

    args: Any
    given: Mapping[str, Any]
    is_port: bool
    overlong: str

    def keys(self) -> Keys:
        """All the keys but those of a port's datasets."""
        keys = self._defaults() | {key: value for _, key, value in self._stated()} | dict(self.given)
        if "global_batch_tokens" in keys and "global_batch_size" not in self.given:
            keys.pop("global_batch_size", None)
        return keys

    def contradictions(self) -> Iterator[str]:
        """A line for each argument that says something else than `data=` alone does."""
        for name, key, value in () if self.is_port else (*self._stated(), *self._stated_sizes()):
            if self.given.get(key, value) != value:
                yield (
                    f"{name}={getattr(self.args, name)!r}: It means data.{key}={value!r}, but that is "
                    f"{self.given[key]!r}. Set only one of the two."
                )

    @cached_property
    def _changed(self) -> set[str]:
        return changed_fields(self.args)

    @cached_property
    def _generations(self) -> int:
        """How many of the things that the trainer's batch sizes count make one sample."""
        return self.given.get("samples_per_prompt", getattr(self.args, "num_generations", 1))

    def _stated(self) -> Iterator[tuple[str, str, Any]]:
        args = self.args
        for name, meaning in MEANINGS.items():
            if hasattr(args, name) and (self.is_port or name in self._changed):
                yield from ((name, key, value) for key, value in meaning(args).items() if value is not None)
        if not self.is_port and getattr(args, "chat_template_path", None):  # in a port, TRL gives it to the tokenizer
            yield "chat_template_path", "chat_template", args.chat_template_path

    def _stated_sizes(self) -> Iterator[tuple[str, str, Any]]:
        args, each = self.args, self._generations
        sizes = {"per_device_train_batch_size": "micro_batch_size"}
        sizes["per_device_eval_batch_size"] = "validation_micro_batch_size"
        yield from (
            (name, key, _ratio(getattr(args, name), each)) for name, key in sizes.items() if name in self._changed
        )
        if "gradient_accumulation_steps" in self._changed:
            micro = self.given.get("micro_batch_size", args.per_device_train_batch_size / each)
            size = _ratio(micro * args.gradient_accumulation_steps * args.world_size, 1)
            yield "gradient_accumulation_steps", "global_batch_size", size

    def _defaults(self) -> Keys:
        """The keys that give way to `data=` without an error."""
        args = self.args
        keys = self._generation_sizes() if hasattr(args, "num_generations") else self._sizes()
        if self.given.get("rules_version") == 1:  # such a run took nothing from an argument at its default
            return {key: keys[key] for _, key, _ in self._stated_sizes() if key in keys}
        keys |= {"seed": args.seed, "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu"}
        if self.is_port or ("max_length" in self._changed and "max_length" not in self.given):
            keys["overlong"] = self.overlong
        if self.is_port:
            keys |= {"string_prompts": "plain", "validation_shuffle": "none", "max_length": NO_LIMIT}
        return keys | self._packing(keys["micro_batch_size"])

    def _sizes(self) -> Keys:
        args, given, ranks = self.args, self.given, self.args.world_size
        per_device, passes = args.per_device_train_batch_size, args.gradient_accumulation_steps
        micro = given.get("micro_batch_size", per_device)
        keeps_step = per_device * passes % micro == 0 and (self.is_port or passes == 1)
        keys = {"global_batch_size": (per_device if keeps_step else micro) * passes * ranks}
        steps = [size for _, size in given.get("batch_size_schedule", ())]
        steps.append(given.get("global_batch_size", keys["global_batch_size"]))
        keys["micro_batch_size"] = self._fitting("per_device_train_batch_size", steps)
        if self.is_port or "micro_batch_size" not in given or "per_device_eval_batch_size" in self._changed:
            micro = given.get("validation_micro_batch_size", args.per_device_eval_batch_size)
            keys["validation_global_batch_size"] = micro * ranks
            steps = [given.get("validation_global_batch_size", micro * ranks)]
            keys["validation_micro_batch_size"] = self._fitting("per_device_eval_batch_size", steps)
        return keys

    def _fitting(self, name: str, steps: list[int]) -> int:
        """The argument's size or, where `data=` decides the step, its largest part that divides a rank's share."""
        size = getattr(self.args, name)
        if name in self._changed and not self.is_port:
            return size
        return math.gcd(size, *(int(step) // self.args.world_size for step in steps))

    def _generation_sizes(self) -> Keys:
        """GRPO's sizes count completions, and ours count prompts. Every rank loads all of a step's prompts."""
        args, given, each = self.args, self.given, self._generations
        step = max(args.generation_batch_size // each, 1)
        if step % given.get("micro_batch_size", 1):
            step = given["micro_batch_size"] * args.gradient_accumulation_steps * args.world_size
        steps = [given.get("global_batch_size", step), *(int(size) for _, size in given.get("batch_size_schedule", ()))]
        per_pass = max(args.per_device_eval_batch_size // (args.num_generations_eval or each), 1)
        validation = given.get("validation_micro_batch_size", per_pass) * args.world_size
        return {
            "samples_per_prompt": each,
            "max_new_tokens": args.max_completion_length or 0,
            "global_batch_size": step,
            "micro_batch_size": math.gcd(max(args.per_device_train_batch_size // each, 1), *steps),
            "validation_global_batch_size": validation,
            "validation_micro_batch_size": math.gcd(per_pass, given.get("validation_global_batch_size", per_pass)),
        }

    def _packing(self, micro: int) -> Keys:
        """TRL's batch sizes count packs of `max_length` tokens. One of our packs is a whole micro-batch of those."""
        args, given = self.args, self.given
        if not hasattr(args, "packing") or not (args.packing or args.padding_free):
            return {}
        length = given.get("max_length", args.max_length or NO_LIMIT)
        multiple = given.get("pad_to_multiple_of") or _padding(args).get("pad_to_multiple_of") or 1
        pack = given.get("pack_to", math.ceil(given.get("micro_batch_size", micro) * length / multiple) * multiple)
        keys = {"max_length": length, "pack_to": pack}
        if "max_length" not in given or self.is_port:
            keys["overlong"] = "split" if args.packing and args.packing_strategy == "bfd_split" else "truncate"
        if args.packing and not {"global_batch_size", "batch_size_schedule"} & given.keys():
            tokens = args.per_device_train_batch_size * args.gradient_accumulation_steps * length
            keys["global_batch_tokens"] = max(round(tokens / pack), 1) * pack * args.world_size
        return keys


def _ratio(number: float, divisor: int) -> float:
    return int(number // divisor) if number % divisor == 0 else number / divisor
