"""Data states in the formats 1 and 2, which hold a full record of each change and mean rules version 1."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from aligner_data.order.blend import Blend
from aligner_data.order.course import Course, Mix, Phase, Plan
from aligner_data.order.record import Record, as_recorded
from aligner_data.order.schedule import Progress, StepSchedule
from aligner_data.order.source import SourceState
from aligner_data.order.state import DataState
from aligner_data.order.turn import Sizing, Turn

_CHECKED_KEYS = (
    *("format_version", "order_version", "step", "consumed_samples", "epoch", "offset", "validation_runs", "seed"),
    *("settings", "sources", "changes"),
)
_FORMS = {
    "string_prompts": '"(auto|chat|plain)"',
    "overlong": '"(drop|truncate|split|error)"',
    "max_length": "[2-9]|[1-9][0-9]+",
    "cutoff": '"[0-9a-f]+"',
}


def read_old_state(saved: Mapping[str, Any]) -> DataState:
    """The state that `saved` describes. For a damaged one it raises whichever built-in error comes first."""
    # A trainer may hand the state back in containers of its own, such as OmegaConf's.
    text = json.dumps({key: saved[key] for key in _CHECKED_KEYS}, sort_keys=True, default=_plain)
    has_checksum = saved["format_version"] > 1 or "checksum" in saved
    if has_checksum and saved["checksum"] != hashlib.sha256(text.encode()).hexdigest()[:32]:
        raise ValueError("its checksum does not fit its contents")
    return state_of(json.loads(text), recompute=not has_checksum)


def state_of(stored: Mapping[str, Any], *, recompute: bool) -> DataState:
    """With `recompute`, each change must follow from the one before, which is all that guards format 1."""
    seed, at = int(stored["seed"]), _progress(stored)
    if not stored["changes"]:
        raise ValueError("its changes are empty")
    first, *later = stored["changes"]
    mix, entries = first["mix"], {name: as_recorded(entry) for name, entry in sorted(stored["sources"].items())}
    record = Record(as_recorded(stored["settings"]), entries, _course(first, mix, seed))
    _check_what_opens_the_data(record)
    if record.course.at != Progress() or first["draw"] or any(source["drawn"] for source in mix):
        raise ValueError("its first change must have 0 for its position, its draw and each source's drawn")
    for change in later:
        course = _course(change, mix := change.get("mix", mix), seed)
        if recompute and not _follows(record, course, seed):
            raise ValueError(
                f"the position, draw or drawn of its change at step {course.at.step} does not follow from the steps "
                "before it"
            )
        changes = (*record.changes, *((course.at.step, what) for what in change["what"]))
        record = replace(record.turned_to(course), changes=changes)
    last = record.course
    if lost := sorted(last.mix.sources.keys() - entries.keys()):
        raise ValueError(f"it lacks the entry of source {lost[0]}")
    if last.schedule.after(last.at, at.step - last.at.step) != at:
        raise ValueError("its step, consumed_samples, epoch and offset do not agree")
    return DataState(seed=seed, validation_runs=_count(stored, "validation_runs"), _record=record)._at(at)


def _check_what_opens_the_data(record: Record) -> None:
    """These values are used, where the others are only compared."""
    values = [(key, value) for key, value in record.settings.items() if key in _FORMS]
    for key, value in values + [("cutoff", each["cutoff"]) for each in record.entries.values() if "cutoff" in each]:
        if not re.fullmatch(_FORMS[key], json.dumps(value)):
            raise ValueError(f"its {key} is {value!r}")


def _follows(record: Record, course: Course, seed: int) -> bool:
    at = record.course.schedule.after(record.course.at, course.at.step - record.course.at.step)
    turn = Turn(DataState(seed=seed, _record=record)._at(at), Sizing(), restart=True)
    known = {name: source[:2] for name, source in turn.mix.sources.items()}
    restarted = {name: SourceState(*new[:2]) for name, new in course.mix.sources.items() if known.get(name) != new[:2]}
    return turn.course(course, restarted) == course


def _course(change: Mapping[str, Any], mix: list[Mapping[str, Any]], seed: int) -> Course:
    if [each["name"] for each in mix] != sorted({each["name"] for each in mix}):
        raise ValueError("its mix does not list each source once, in the order of the names")
    shares = {each["name"]: share for each in mix if (share := Fraction(each["share"]))}
    if sum(shares.values()) != 1 or min(shares.values()) < 0:
        raise ValueError(f"its shares ({', '.join(map(str, shares.values()))}) are not parts that add up to 1")
    # These formats count a source's draws up to the blend's start, and not up to the change.
    counts = Blend(shares, seed).counts(_count(change, "draw"))
    sources = {
        each["name"]: SourceState(
            _count(each, "size"), each["kept"], _count(each, "drawn") + counts.get(each["name"], 0)
        )
        for each in mix
    }
    phases = tuple(
        Phase(start, {name: Fraction(share) for name, share in own}) for start, own in change.get("phases", ())
    ) or (Phase(0, shares),)
    schedule = _schedule(change)
    plan = Plan(phases, schedule.samples_per_epoch)
    return Course(_progress(change), schedule, Mix(sources, shares, change["draw"]), phases, plan)


def _schedule(change: Mapping[str, Any]) -> StepSchedule:
    batch_sizes = tuple((int(start), int(size)) for start, size in change["schedule"])
    starts, sizes = zip(*batch_sizes, strict=True)
    if starts[0] or list(starts) != sorted(set(starts)) or min(sizes) < 1:
        raise ValueError(f"its schedule is {change['schedule']}, not a list of batch sizes from 0 samples on")
    if change["last_batch"] not in ("drop", "pad", "carry"):
        raise ValueError(f"its last_batch is {change['last_batch']!r}")
    return StepSchedule(batch_sizes, change["last_batch"], _count(change, "samples_per_epoch", least=1))


def _progress(stored: Mapping[str, Any]) -> Progress:
    return Progress(*(_count(stored, key) for key in Progress._fields))


def _count(stored: Mapping[str, Any], key: str, least: int = 0) -> int:
    if type(stored[key]) is not int or stored[key] < least:
        raise ValueError(f"its {key} is {stored[key]!r}, not a count")
    return int(stored[key])


def _plain(container: Any) -> Any:
    return dict(container) if isinstance(container, Mapping) else [*container]
