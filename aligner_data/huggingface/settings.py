"""What a trainer's arguments mean as keys of the data config."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from aligner_data.huggingface.hooks import changed_fields

NO_LIMIT = 2**20
Keys = dict[str, Any]


def _is_grpo(args: Any) -> bool:
    return hasattr(args, "num_generations")


def _shuffle(args: Any) -> Keys:
    in_order = args.train_sampling_strategy == "sequential"
    if _is_grpo(args):
        return {"shuffle": bool(args.shuffle_dataset) and not in_order}
    # SFTTrainer may shuffle the rows once before it goes through them in order, and KTOTrainer always does.
    return {"shuffle": not in_order or getattr(args, "shuffle_dataset", hasattr(args, "desirable_weight"))}


def _last_batch(args: Any) -> Keys:
    return {"last_batch": "drop" if args.dataloader_drop_last or _is_grpo(args) else "pad"}


def _train_on(args: Any) -> Keys:
    return {"train_on": "assistant" if args.assistant_only_loss or args.completion_only_loss else "all"}


def _padding(args: Any) -> Keys:
    is_ours = args.pad_to_multiple_of != "auto" and not _is_grpo(args)  # GRPO pads what it generates
    return {"pad_to_multiple_of": args.pad_to_multiple_of} if is_ours else {}


def is_template_file(path: str) -> bool:
    """Whether TRL takes this `chat_template_path` for a Jinja file, and not for a model to copy tokens from."""
    return os.path.isfile(path) and path.endswith((".jinja", ".j2"))  # noqa: PTH113 (a Path refuses some model names)


# The arguments that stand for one key each. The batch sizes, `seed` and packing are worked out below.
MEANINGS: dict[str, Callable[[Any], Keys]] = {
    "data_seed": lambda args: {"seed": args.data_seed},
    "train_sampling_strategy": _shuffle,
    "shuffle_dataset": _shuffle,
    "dataloader_drop_last": _last_batch,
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


@dataclass(frozen=True)
class Settings:
    """The keys that follow from a trainer's arguments and from `data=` together.

    In a port each argument holds at its default too, and `data=` overrides it. Otherwise only the sizes and the seed
    hold at their defaults, and `data=` must not contradict an argument that was changed.
    """

    args: Any
    given: Keys
    is_port: bool
    overlong: str
    ranks: int  # the data-parallel ones

    def keys(self) -> Keys:
        """All the keys but those of a port's datasets."""
        # A pass of GRPO may hold a fraction of a prompt's generations.
        keys = {key: value for _, key, value in self._stated() if not isinstance(value, float)} | self.given
        if self.given.get("rules_version") != 1:  # such a run took nothing from an argument at its default
            keys = self._defaults(keys) | keys
        if "global_batch_tokens" in keys and "global_batch_size" not in self.given:
            keys.pop("global_batch_size", None)
        return keys

    def contradictions(self) -> Iterator[str]:
        """A line for each argument that says something else than `data=` alone does."""
        for name, key, value in () if self.is_port else self._stated():
            if self.given.get(key, value) != value:
                yield (
                    f"{name}={getattr(self.args, name)!r}: It means data.{key}={value!r}, but that is "
                    f"{self.given[key]!r}. Set only one of the two."
                )

    @property
    def _generations(self) -> tuple[int, int]:
        """In training and in evaluation, how many of the things that the trainer's sizes count make one sample."""
        each = self.given.get("samples_per_prompt", getattr(self.args, "num_generations", 1))
        return each, getattr(self.args, "num_generations_eval", None) or each

    def _stated(self) -> Iterator[tuple[str, str, Any]]:
        """Each argument that counts as set, with a key and the value that it gives that key."""
        args, given, changed = self.args, self.given, changed_fields(self.args)
        meanings = {name: meaning(args) for name, meaning in MEANINGS.items() if hasattr(args, name)}
        if not self.is_port:
            micro = args.per_device_train_batch_size / self._generations[0]
            passes = args.gradient_accumulation_steps * self.ranks
            step: Keys = {"global_batch_size": _whole(given.get("micro_batch_size", micro) * passes)}
            if "global_batch_tokens" in given and not getattr(args, "packing", False):
                step = {"global_batch_tokens": given.get("pack_to", 0) * passes or None}
            held = _whole(args.per_device_eval_batch_size / self._generations[1])
            meanings |= {
                "per_device_train_batch_size": {"micro_batch_size": _whole(micro)},
                "per_device_eval_batch_size": {"validation_micro_batch_size": held},
                "gradient_accumulation_steps": step,
                # In a port, TRL gives it to the tokenizer.
                "chat_template_path": {"chat_template": getattr(args, "chat_template_path", None)},
            }
        for name, keys in meanings.items():
            if self.is_port or name in changed:
                yield from ((name, key, value) for key, value in keys.items() if value is not None)

    def _defaults(self, chosen: Keys) -> Keys:
        """The keys that give way to the `chosen` ones without an error."""
        args, (each, each_held) = self.args, self._generations
        keys = {"seed": args.seed, "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu"}
        keys |= self._sizes(chosen, "", args.per_device_train_batch_size, args.gradient_accumulation_steps, each)
        # A micro-batch that was chosen to fit the device serves validation too.
        if self.is_port or "micro_batch_size" not in self.given or "validation_micro_batch_size" in chosen:
            keys |= self._sizes(chosen, "validation_", args.per_device_eval_batch_size, 1, each_held)
        if _is_grpo(args):
            keys |= {"samples_per_prompt": each, "max_new_tokens": args.max_completion_length or 0}
        if self.is_port or ("max_length" in chosen and "max_length" not in self.given):
            keys["overlong"] = self.overlong
        if self.is_port:
            keys |= {"validation_shuffle": "none", "max_length": NO_LIMIT}
            if not getattr(args, "assistant_only_loss", False):  # under which TRL takes no strings at all
                keys["string_prompts"] = "plain"
        return keys | self._packing(chosen.get("micro_batch_size", keys["micro_batch_size"]))

    def _sizes(self, chosen: Keys, prefix: str, per_device: int, passes: int, generations: int) -> Keys:
        """The trainer's sizes of a step and of a micro-batch. If one was chosen, the other is made to fit it."""
        step_key, micro_key = f"{prefix}global_batch_size", f"{prefix}micro_batch_size"
        shares = 1 if _is_grpo(self.args) else self.ranks
        step = max(per_device * passes * self.ranks // generations, 1)
        if step % (chosen.get(micro_key, 1) * shares):
            step = chosen[micro_key] * passes * self.ranks
        steps = [chosen.get(step_key, step), *(size for _, size in chosen.get(f"{prefix}batch_size_schedule", ()))]
        micro = math.gcd(max(per_device // generations, 1), *(int(each) // shares for each in steps))
        return {step_key: step, micro_key: micro}

    def _packing(self, micro: int) -> Keys:
        """TRL's batch sizes count packs of `max_length` tokens. One of our packs is a whole micro-batch of those."""
        args, given = self.args, self.given
        if not hasattr(args, "packing") or not (args.packing or args.padding_free):
            return {}
        length = given.get("max_length", args.max_length or NO_LIMIT)
        multiple = given.get("pad_to_multiple_of") or _padding(args).get("pad_to_multiple_of") or 1
        pack = given.get("pack_to", math.ceil(micro * length / multiple) * multiple)
        keys = {"max_length": length, "pack_to": pack}
        if "max_length" not in given or self.is_port:
            keys["overlong"] = "split" if args.packing and args.packing_strategy == "bfd_split" else "truncate"
        if args.packing and not {"global_batch_size", "batch_size_schedule"} & given.keys():
            tokens = args.per_device_train_batch_size * args.gradient_accumulation_steps * length
            keys["global_batch_tokens"] = max(round(tokens / pack), 1) * pack * self.ranks
        return keys


def _whole(number: float) -> float:
    return round(number) if math.isclose(number, round(number)) else number
