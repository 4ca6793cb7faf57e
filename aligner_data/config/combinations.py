"""Keys that contradict each other, or the task."""

from collections.abc import Sequence

from aligner_data.config.schema import DataConfig
from aligner_data.config.sources import SourceSpec, hold_out
from aligner_data.config.values import exact_number
from aligner_data.encoding.lengths import check_room_for_prompt
from aligner_data.errors import ConfigError, suggest
from aligner_data.tasks import TASKS


def check_combinations(config: DataConfig) -> None:
    """Refuse keys of the `data` node that cannot hold together."""
    _check_task(config)
    _check_token_budget(config)
    if config.pack_fixed_shape and not config.pack_to:
        raise ConfigError("data.pack_fixed_shape=true pads to data.pack_to, which is not set. Set data.pack_to.")
    if config.micro_batches_multiple_of != 1 and not config.pack_to:
        raise ConfigError(
            "data.micro_batches_multiple_of applies to packed batches, and data.pack_to is not set. Without packing, a "
            "rank has global_batch_size / (micro_batch_size x ranks) micro-batches, so choose those sizes instead."
        )
    if config.hold_out_by not in (None, "row", "prompt") and not hold_out(config):
        raise ConfigError(
            f"data.hold_out_by={config.hold_out_by} has nothing to hold out. Set data.validation to a fraction or a "
            f"number of rows{', and remove data.validation_sets, which replaces it' if config.validation_sets else ''}."
        )


def check_sources(config: DataConfig, training: Sequence[SourceSpec], validation: Sequence[SourceSpec]) -> None:
    """Refuse sources whose keys contradict each other's, or those of the `data` node."""
    specs = (*training, *validation)
    if config.match_inference and trains_on_all(config, specs):
        raise ConfigError(
            "data.match_inference=true trains each reply after its own prompt, but "
            f"{specs[0].key if specs[0].train_on else 'data'}.train_on=all trains on the prompts too. "
            "Remove one of the two."
        )
    if len({spec.dataset is None for spec in training}) > 1:
        raise ConfigError(
            f"{next(spec.key for spec in training if spec.dataset is not None)} is a torch Dataset, whose samples "
            "cannot share a micro-batch with tokenized rows. Blend only Datasets, or pass this one as records."
        )
    _check_passes(config, training)
    _check_weights(config, training)


def trains_on_all(config: DataConfig, specs: Sequence[SourceSpec]) -> bool:
    """Whether the task follows `train_on=all` in every source, which leaves `match_inference` nothing to do."""
    is_followed = "all" not in TASKS[config.task].encoding.train_on
    return is_followed and all((spec.train_on or config.train_on) == "all" for spec in specs)


def _check_task(config: DataConfig) -> None:
    task = TASKS[config.task]
    if config.pack_to and task.why_not_packed:
        raise ConfigError(f"data.pack_to does not apply to task={task.name}: {task.why_not_packed}. Remove it.")
    if task.encoding.prompt_only:
        if config.max_length:
            check_room_for_prompt(config.max_length, config.max_new_tokens)
    elif config.samples_per_prompt != 1:
        tasks = " and ".join(name for name, each in TASKS.items() if each.encoding.prompt_only)
        raise ConfigError(
            f"data.samples_per_prompt={config.samples_per_prompt} applies to task={tasks} only, and the task is "
            f"{task.name}. Remove it."
        )
    if config.overlong == "split" and not task.encoding.can_split:
        tasks = " and ".join(name for name, each in TASKS.items() if each.encoding.can_split)
        raise ConfigError(
            f"data.overlong=split applies to task={tasks} only: under task={task.name} a piece of a row means nothing "
            "by itself. Use drop, truncate or error."
        )
    if config.weight_by == "loss_tokens" and not task.encoding.has_targets:
        raise ConfigError(
            f"data.weight_by=loss_tokens does not apply to task={task.name}, in which no token carries loss. Use "
            "tokens or samples."
        )


def _check_token_budget(config: DataConfig) -> None:
    if not (tokens := config.global_batch_tokens):
        return
    if why := TASKS[config.task].why_not_packed:
        raise ConfigError(f"data.global_batch_tokens needs packing, which task={config.task} lacks: {why}. Remove it.")
    if not (pack_to := config.pack_to):
        raise ConfigError("data.global_batch_tokens counts packs of data.pack_to tokens, which is not set. Set it.")
    if tokens % pack_to:
        nearest = max(1, round(tokens / pack_to)) * pack_to
        raise ConfigError(
            f"data.global_batch_tokens={tokens} is not a multiple of data.pack_to={pack_to}. Use {nearest}."
        )
    if config.batch_size_schedule:
        raise ConfigError(
            "data.batch_size_schedule counts samples, and data.global_batch_tokens counts tokens. Remove one of the "
            "two. To ramp up a budget, resume with a larger one."
        )


def _check_passes(config: DataConfig, training: Sequence[SourceSpec]) -> None:
    counted = [spec for spec in training if spec.passes is not None]
    if not counted:
        return
    others = [f"{spec.key}.weight" for spec in training if spec.weight is not None]
    keys = ("weight_by", "weight_schedule", "samples_per_epoch")
    others += [f"data.{key}" for key in keys if getattr(config, key) not in (getattr(DataConfig, key), [])]
    if others:
        raise ConfigError(
            f"{counted[0].key}.passes cannot go with {others[0]}: passes already decide each source's share and the "
            "length of an epoch. Remove one of the two."
        )
    if all(spec.passes == 0 for spec in training):
        raise ConfigError("Every source has passes=0, so there is nothing to train on. Give one a number above 0.")


def _check_weights(config: DataConfig, training: Sequence[SourceSpec]) -> None:
    unweighted = [spec for spec in training if spec.weight is None]
    if 0 < len(unweighted) < len(training):
        raise ConfigError(
            f"{unweighted[0].key} has no weight, but other sources have. Give a weight to all, or to none to draw "
            "each row once an epoch."
        )
    schedule, names = config.weight_schedule or [], [spec.name for spec in training]
    own_weights_hold = not schedule or schedule[0][0] > 0
    if own_weights_hold and not unweighted and not any(spec.weight for spec in training):
        raise ConfigError("Every weight of data.blend is 0. Give at least one source a weight above 0.")
    for start, weights in schedule:
        entry = f"data.weight_schedule: at {int(start)} samples,"
        for name in {str(name) for name in weights} - set(names):
            raise ConfigError(f"{entry} {name} is not a source to train on. {suggest(name, names)}")
        if not sum(exact_number(f"{entry} {name}", weight, "a weight") for name, weight in weights.items()):
            raise ConfigError(f"{entry} every weight is 0. Give at least one source a weight above 0.")
