"""How the current data differs from that of a saved state, and whether it may."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from aligner_data.order.course import Course
from aligner_data.order.record import WHEN_ABSENT, Record
from aligner_data.order.state import DataState

# The values of these keys mean nothing to a reader.
_DIGESTS = ("tokenizer", "chat_template", "decontaminate", "content", "transform", "cutoff", "system", "tools")
_HOLD_OUT = "the hold-out (data.validation, unless data.validation_sets replaces it)"


class Difference(NamedTuple):
    """One way in which the current data is not the saved run's."""

    key: str  # of the settings or of a source's entry, or else a word for what differs
    text: str
    source: str = ""


def differences(saved: DataState, current: DataState) -> list[Difference]:
    """Everything that differs between a saved state and the first state of the current configuration."""
    found = [
        _changed(key, _HOLD_OUT if key == "hold_out" else f"data.{key}", *values)
        for key, values in _changed_values(*({"seed": each.seed, **each._record.settings} for each in (saved, current)))
    ]
    found += _source_differences(saved._record, current._record)
    for key, values in _changed_values(_sizes(saved._record.course), _sizes(current._record.course)):
        found.append(_changed(key, "the global batch size" if key == "batch_size" else key, *values))
    return found


def _changed_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for key in {**new, **old} if old != new else ():  # every new loader asks, and usually they are equal
        if (was := old.get(key, WHEN_ABSENT.get(key))) != (is_now := new.get(key, WHEN_ABSENT.get(key))):
            yield key, (was, is_now)


def _sizes(course: Course) -> dict[str, Any]:
    sizes, length = course.schedule.batch_sizes, course.plan.samples_per_epoch
    size = course.schedule.budget or (sizes[0][1] if len(sizes) == 1 else [*map(list, sizes)])
    return {"last_batch": course.schedule.last_batch, "samples_per_epoch": length, "batch_size": size}


def _changed(key: str, label: str, old: Any, new: Any, source: str = "") -> Difference:
    return Difference(key, f"{label} changed" if key in _DIGESTS else f"{label} changed from {old} to {new}", source)


def _source_differences(saved: Record, current: Record) -> Iterator[Difference]:
    old, new = saved.course.drawn_sources, current.course.drawn_sources
    (old_first, *old_later), (new_first, *new_later) = saved.course.plan.phases, current.course.plan.phases
    for name in old:
        if name not in new:
            yield Difference("removed", f"source {name} was removed, with {old[name].size} samples", name)
    # A source of weight 0 is not drawn, but its hold-out is validated on.
    for name, entry in current.entries.items():
        if name in new and name not in old:
            how = "brought back" if name in saved.entries else "added"
            yield Difference("added", f"source {name} was {how}, with {new[name].size} samples", name)
            continue
        for key, values in _changed_values(saved.entries.get(name, entry), entry):
            yield _changed(key, f"the {key.replace('held_out', 'hold-out')} of source {name}", *values, name)
        if name not in new:
            continue
        if (old[name].size, old[name].kept) != (new[name].size, new[name].kept):
            text = f"the kept rows of source {name} changed ({old[name].size} then, {new[name].size} now)"
            yield Difference("kept", text, name)
        if (was := old_first.shares.get(name, 0)) != (is_now := new_first.shares.get(name, 0)):
            yield _changed("weight", f"the weight of source {name}", f"{float(was):.4g}", f"{float(is_now):.4g}", name)
    if old_later != new_later:
        start = min(each.start for each in (*old_later, *new_later) if (each in old_later) != (each in new_later))
        yield Difference("phases", f"the phases of data.weight_schedule changed, first at {start} consumed samples")
