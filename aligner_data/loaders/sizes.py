"""Whether the sizes of steps, micro-batches and packs suit each other, the ranks and the data."""

from aligner_data.batching.layout import Layout, round_up
from aligner_data.config import DataConfig
from aligner_data.config.check import schedule_of
from aligner_data.config.sources import hold_out
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.opened import described_in_blocks
from aligner_data.errors import ConfigError, NoStepFitsError
from aligner_data.order.budget import TokenBudget
from aligner_data.order.schedule import StepSchedule
from aligner_data.sampling.arguments import check_divisible


def check_batch_sizes(config: DataConfig, ranks: int) -> None:
    """Every rank must get whole micro-batches."""
    if config.pack_to:
        return  # packing deals single samples, so any size suits any number of ranks
    scheduled = {start for start, _ in config.batch_size_schedule or ()}
    for start, size in schedule_of(config):
        key = "data.global_batch_size"
        if start in scheduled:
            key = f"data.batch_size_schedule: at {start} samples, size"
        check_divisible(key, size, "micro_batch_size", config.micro_batch_size, ranks)
    if hold_out(config) or not isinstance(config.validation, int | float | None) or config.validation_sets:
        key, micro_key = "data.validation_global_batch_size", "validation_micro_batch_size"
        size = config.validation_global_batch_size or config.global_batch_size
        check_divisible(key, size, micro_key, config.validation_micro_batch_size or config.micro_batch_size, ranks)


def token_budget(config: DataConfig, layout: Layout, ranks: int) -> TokenBudget | None:
    """What `global_batch_tokens` comes to, if it is set."""
    if not (config.global_batch_tokens and layout.pack_to and layout.capacity):
        return None
    packs, unit = config.global_batch_tokens // layout.pack_to, ranks * config.micro_batches_multiple_of
    if packs % unit:
        choices = [each * layout.pack_to for each in (packs // unit * unit, round_up(packs, unit)) if each]
        groups = f", in multiples of {config.micro_batches_multiple_of}" if unit > ranks else ""
        raise ConfigError(
            f"data.global_batch_tokens={config.global_batch_tokens} makes {packs} packs, which cannot be shared "
            f"equally among {ranks} ranks{groups}. Use {' or '.join(map(str, choices))}, or another data.pack_to."
        )
    return TokenBudget(packs, layout.capacity, layout.shift, layout.sequence_multiple)


def check_that_samples_fit_a_pack(corpus: Corpus, layout: Layout) -> None:
    """The packer never cuts."""
    sequences = len(corpus.task.sequence_names)
    for source in corpus.tokenized.values():
        # The stored longest sample usually settles it, which keeps a warm start from reading every length.
        if not layout.capacity or source.longest + sequences * (layout.multiple - 1) <= layout.capacity:
            continue
        needed, index, start = 0, 0, 0
        for described in described_in_blocks(source, range(len(source))):
            room = layout.packed_length(described.lengths).sum(axis=1)
            if room.max() > needed:
                needed, index = int(room.max()), start + int(room.argmax())
            start += len(room)
        if needed > layout.capacity:
            raise ConfigError(
                f"data.pack_to={layout.pack_to} is below the longest sample: {source.where(index)} takes {needed} "
                f"tokens. Use {round_up(needed, layout.multiple)} or more, or lower data.max_length."
            )


def check_that_a_step_fits(schedule: StepSchedule) -> None:
    """Under `drop`, an epoch must hold the largest step."""
    largest = max(size for _, size in schedule.batch_sizes)
    if schedule.last_batch == "drop" and largest > schedule.samples_per_epoch:
        key = "batch_size_schedule's size " if len(schedule.batch_sizes) > 1 else "global_batch_size="
        raise NoStepFitsError(
            f"data.{key}{largest} is more than the {schedule.samples_per_epoch} samples of an epoch, so "
            "last_batch=drop would drop them all. Use a smaller batch, or data.last_batch=pad or carry."
        )
