"""How the current data differs from that of a saved state, and whether it may."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from aligner_data.order.record import WHEN_ABSENT, Record
from aligner_data.order.schedule import StepSchedule
from aligner_data.order.state import DataState

# The values of these keys mean nothing to a reader.
_DIGESTS = ("tokenizer", "chat_template", "decontaminate", "content", "transform", "cutoff", "system", "tools")
_FIXED_SETTINGS = ("rules_version", "seed", "task", "shuffle", "hold_out", "hold_out_by", "split_seed")
_HOLD_OUT = "the hold-out (data.validation, unless data.validation_sets replaces it)"


class Rule(Enum):
    """When a difference is accepted."""

    ALWAYS = auto()
    IF_MEANT = auto()  # as `on_change` says
    NEVER = auto()


class Difference(NamedTuple):
    """One way in which the current data is not the saved run's."""

    rule: Rule
    text: str
    rows_of: str = ""  # the source, if this is about its kept rows
    follows_sizes: bool = False  # in a blend without weights, it is only a consequence


def differences(saved: DataState, current: DataState) -> list[Difference]:
    """Everything that differs between a saved state and the first state of the current configuration."""
    before, now = saved._record.course, current._record.course
    found = []
    old, new = ({"seed": state.seed, **state._record.settings} for state in (saved, current))
    for key, (was, is_now) in changed_values(old, new).items():
        rule = Rule.NEVER if key in _FIXED_SETTINGS else Rule.IF_MEANT
        found.append(Difference(rule, _changed(_HOLD_OUT if key == "hold_out" else f"data.{key}", was, is_now, key)))
    found += _source_differences(saved._record, current._record)
    if (was := before.schedule.last_batch) != (is_now := now.schedule.last_batch):
        found.append(Difference(Rule.IF_MEANT, _changed("last_batch", was, is_now)))
    if (was := before.plan.samples_per_epoch) != (is_now := now.plan.samples_per_epoch):
        found.append(Difference(Rule.IF_MEANT, _changed("samples_per_epoch", was, is_now), follows_sizes=True))
    if (was := _step_size(before.schedule)) != (is_now := _step_size(now.schedule)):
        found.append(Difference(Rule.ALWAYS, _changed("the global batch size", was, is_now)))
    return found


def changed_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Both values of each key that differs."""
    if old == new:
        return {}  # every new loader asks, and this is the usual answer
    pairs = {key: (old.get(key, WHEN_ABSENT.get(key)), new.get(key, WHEN_ABSENT.get(key))) for key in {**new, **old}}
    return {key: (was, is_now) for key, (was, is_now) in pairs.items() if was != is_now}


def _step_size(schedule: StepSchedule) -> object:
    sizes = schedule.batch_sizes
    return schedule.budget or (sizes[0][1] if len(sizes) == 1 else [*map(list, sizes)])


def _changed(label: str, old: Any, new: Any, key: str = "") -> str:
    return f"{label} changed" if key in _DIGESTS else f"{label} changed from {old} to {new}"


def _source_differences(saved: Record, current: Record) -> Iterator[Difference]:
    old, new = saved.course.drawn_sources, current.course.drawn_sources
    (old_first, *old_later), (new_first, *new_later) = saved.course.plan.phases, current.course.plan.phases
    yield from (Difference(Rule.IF_MEANT, f"source {name} was removed") for name in old if name not in new)
    # A source of weight 0 is not drawn, but its hold-out is validated on.
    for name, entry in current.entries.items():
        if name in new and name not in old:
            how = "brought back" if name in saved.entries else "added"
            yield Difference(Rule.IF_MEANT, f"source {name} was {how}", rows_of=name)
            continue
        for key, (was, is_now) in changed_values(saved.entries.get(name, entry), entry).items():
            label = f"the {key.replace('held_out', 'hold-out')} of source {name}"
            yield Difference(Rule.IF_MEANT, _changed(label, was, is_now, key))
        if name not in new:
            continue
        if (old[name].size, old[name].kept) != (new[name].size, new[name].kept):
            text = f"the kept rows of source {name} changed ({old[name].size} then, {new[name].size} now)"
            yield Difference(Rule.IF_MEANT, text, rows_of=name)
        if (was := old_first.shares.get(name, 0)) != (is_now := new_first.shares.get(name, 0)):
            text = _changed(f"the weight of source {name}", f"{float(was):.4g}", f"{float(is_now):.4g}")
            yield Difference(Rule.IF_MEANT, text, follows_sizes=True)
    if old_later != new_later:
        start = min(each.start for each in (*old_later, *new_later) if (each in old_later) != (each in new_later))
        yield Difference(
            Rule.IF_MEANT, f"the phases of data.weight_schedule changed, first at {start} consumed samples"
        )
