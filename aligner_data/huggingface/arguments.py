"""Refuse each argument of a trainer that would silently do nothing, or do something else than in TRL."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.utils.data import IterableDataset

from aligner_data import ConfigError, Topology
from aligner_data.huggingface.hooks import changed_fields, overrides
from aligner_data.huggingface.settings import is_template_file

_TRL_ROWS = "It acts on rows that the trainer tokenizes itself, and here the data module does that."
_OWN_LOADER = "The data module builds the loaders, and gives each process its share."
_ONE_BATCH = "One batch of prompts is one optimizer step, and its completions are trained on once."

# By the name of an argument, why it is refused unless it has its default. These cover the trainers of both libraries.
REFUSED = {
    "auto_find_batch_size": "The data state counts steps of a known size. Set per_device_train_batch_size.",
    "ignore_data_skip": "A resume always goes on from the saved position, and takes no time to get there.",
    "dataloader_in_order": "Steps must arrive in order for a resume to be exact.",
    "num_iterations": _ONE_BATCH,
    **dict.fromkeys(
        ("environment_factory", "rollout_func"),
        "It makes prompts of its own, which no data state describes. Give Batch.prompts to a loop of yours.",
    ),
}
# These need rows that TRL has tokenized: a `train_dataset`, without assistant_only_loss or a key on how rows are read.
REFUSED_ON_OUR_ROWS = {
    "data_collator": "The data module pads, packs and masks the rows that it tokenizes.",
    "dataset_kwargs": _TRL_ROWS,
    "truncation_mode": _TRL_ROWS,
    "precompute_ref_log_probs": f"{_TRL_ROWS} With a peft_config, the reference model takes no memory either.",
    "label_names": 'The labels are named "labels".',
}
_NEVER_CALLED = (
    *("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "_get_dataloader", "get_batch_samples"),
    *("set_initial_training_values", "_get_train_sampler", "_get_eval_sampler"),
)
_ACCELERATOR_FIELDS = ("split_batches", "dispatch_batches", "even_batches", "use_seedable_sampler", "non_blocking")
_MICRO_BATCH_LOSS_TYPES = ("sft", "aot", "aot_unpaired", "bnpo")
_MICRO_BATCH_FIELDS = ("average_tokens_across_devices", "top_entropy_quantile", "entropy_coef", "use_adaptive_entropy")


def micro_batch_losses(args: Any) -> list[str]:
    """The arguments under which the loss depends on which samples share a micro-batch."""
    changed, types = changed_fields(args), getattr(args, "loss_type", None) or []
    types = [types] if isinstance(types, str) else types
    found = [f"loss_type={name!r}" for name in types if name in _MICRO_BATCH_LOSS_TYPES]
    return found + [f"{name}={getattr(args, name)!r}" for name in _MICRO_BATCH_FIELDS if name in changed]


def refusals(args: Any, keywords: Mapping[str, Any]) -> Iterator[str]:
    """A line for each argument that cannot work, wherever the rows come from."""
    yield from _set_among(REFUSED, args, keywords)
    yield from _set_among(dict.fromkeys(_ACCELERATOR_FIELDS, _OWN_LOADER), args.accelerator_config, {})
    yield from streams(keywords.get("train_dataset"), keywords.get("eval_dataset"))
    if (strategy := args.train_sampling_strategy) not in ("random", "sequential", "batch_rebalance"):
        yield f"train_sampling_strategy={str(strategy)!r}: Leave it out. Each step is dealt by length already."
    if getattr(args, "packing", False) and args.max_length is None:
        yield "max_length=None: With packing, it is the length of a pack. Set it."
    if (args.accelerator_config.gradient_accumulation_kwargs or {}).get("num_steps", 1) != 1:
        yield "gradient_accumulation_kwargs: Set gradient_accumulation_steps in place of its num_steps."
    if any(isinstance(each, AcceleratedScheduler) for each in keywords.get("optimizers") or ()):
        yield "optimizers: A scheduler that accelerate has prepared steps once for each process. Pass the plain one."
    if args.optim in ("lomo", "adalomo"):
        yield f"optim={args.optim.value!r}: It updates the weights after each micro-batch, not once for each step."


def streams(*datasets: Any) -> Iterator[str]:
    """A line for each stream among some datasets, or dicts of them."""
    for dataset in datasets:
        if isinstance(dataset, Mapping):
            yield from streams(*dataset.values())
        elif isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized | None):
            yield (
                f"{type(dataset).__name__}: It has no rows to look up by number, so a run on it cannot resume exactly. "
                "Load the dataset without streaming, or name its files in data.train."
            )


def refusals_of_a_subclass(cls: type, tokenizes: bool) -> Iterator[str]:
    """A line for each method of the user's that would never be called, or not with a micro-batch."""
    for name in (*_NEVER_CALLED, *(() if tokenizes else ("_prepare_dataset", "_tokenize_prompts"))):
        if overrides(cls, name):
            yield (
                f"{cls.__name__} overrides {name}, which would never be called: the data module makes the batches. "
                "Remove it, and use the data config for the samples and compute_loss for the loss."
            )
    for name in ("training_step", "prediction_step"):
        if not getattr(cls, name).__module__.startswith("aligner_data."):
            yield (
                f"{cls.__name__}.{name} would get a whole step in place of one micro-batch. Derive the class from the "
                "plain trainer, and pass it to with_data_module."
            )


def refusals_on_our_rows(args: Any, keywords: Mapping[str, Any]) -> Iterator[str]:
    """A line for each argument that needs rows which TRL has tokenized."""
    for line in _set_among(REFUSED_ON_OUR_ROWS, args, keywords):
        if not line.startswith("label_names=['labels']"):
            yield line
    if getattr(args, "packing", False) and args.packing_strategy == "wrapped":
        yield f"packing_strategy='wrapped': {_TRL_ROWS}"


def refusals_without_a_dataset(args: Any, rules_version: int | None) -> Iterator[str]:
    """A line for each argument that only a port takes."""
    for name in micro_batch_losses(args) if rules_version != 1 else ():
        yield (
            f"{name}: The loss then depends on which samples share a micro-batch. Pass the rows as train_dataset, "
            "which keeps TRL's micro-batches. A saved run goes on with data.rules_version=1."
        )
    if (path := getattr(args, "chat_template_path", None)) and not is_template_file(path):
        yield f"chat_template_path={path!r}: It is no Jinja file. Call trl.clone_chat_template first."


def refuse(problems: Iterable[str]) -> None:
    """Raise one error that lists all of them."""
    if listed := "".join(f"\n- {problem}" for problem in problems):
        raise ConfigError(f"with_data_module cannot follow these arguments of the trainer.{listed}")


def place_among_ranks(args: Any, model: Any) -> Topology:
    """This process's share of a step. Tensor-parallel peers are neighbours, and have the same."""
    ranks = Topology.detect().dp_size
    if ranks != args.world_size:
        raise ConfigError(
            f"The data is divided among {ranks} processes, but the trainer averages gradients over {args.world_size}. "
            "On CPUs, set use_cpu=True in its arguments."
        )
    if args.n_gpu > 1:
        raise ConfigError(
            f"This process sees {args.n_gpu} GPUs, so the trainer would cut each micro-batch up with DataParallel. "
            f"Launch with torchrun --nproc_per_node={args.n_gpu}, or leave one GPU in CUDA_VISIBLE_DEVICES."
        )
    peers = getattr(model, "tp_size", None) or getattr(args.parallelism_config, "tp_size", None) or 1
    return Topology(dp_rank=args.process_index // peers, dp_size=ranks // peers)


def check_parallelism(trainer: Any, place: Topology) -> None:
    """Refuse the kinds of parallelism that `place` does not describe."""
    peers = 1 if trainer.task == "ppo" else trainer.args.world_size // place.dp_size
    if (trainer.get_tp_size(), trainer.get_cp_size(), trainer.get_sp_size()) != (peers, 1, 1):
        raise ConfigError(
            "with_data_module does not support context or sequence parallelism. Tensor parallelism needs a model that "
            "is loaded already or a parallelism_config, and not GRPO. Write a loop of your own with Topology.from_mesh."
        )


def _set_among(reasons: Mapping[str, str], settings: Any, keywords: Mapping[str, Any]) -> Iterator[str]:
    changed = changed_fields(settings)
    for name, reason in reasons.items():
        if name in changed:
            yield f"{name}={getattr(settings, name)!r}: {reason}"
        elif keywords.get(name) is not None:
            yield f"{name}: {reason}"
