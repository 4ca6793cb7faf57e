"""Carrying a saved state over to the current data: what differs, whether it may, and what the user should know."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

from aligner_data.errors import ResumeError
from aligner_data.order.state import DataState
from aligner_data.order.stored import READ_IT_WHOLE
from aligner_data.order.stream import next_change
from aligner_data.order.versions import OLD_VALUES, beyond_format_1

# The values of these keys mean nothing to a reader.
_DIGESTS = ("tokenizer", "chat_template", "decontaminate", "content", "transform", "cutoff", "system", "tools")
_FIXED_SETTINGS = ("rules_version", "seed", "task", "shuffle", "hold_out", "hold_out_by", "split_seed")
_DECIDE_TEXT = ("content", "split", "schema", "columns", "transform", "format", "encoding")
_FOLLOW_THE_ROWS = {"cutoff", "held_out"}  # these change when the kept rows do
_LEAVE_THE_ROWS = {"weight_by", "passes", "validation_by_source"}  # these never change the kept rows


class Rule(Enum):
    """When a difference is accepted."""

    ALWAYS = auto()
    ON_CONTINUE = auto()
    NEVER = auto()


class Difference(NamedTuple):
    """One way in which the current data is not the saved run's."""

    rule: Rule
    text: str


def differences(saved: DataState, current: DataState) -> list[Difference]:
    """Everything that differs between a saved state and the first state of the current configuration."""
    before, now = saved._changes[-1].schedule, current._changes[-1].schedule
    found = []
    old, new = ({"seed": state.seed, **state._settings} for state in (saved, current))
    for key, (was, is_now) in _changed_values(old, new).items():
        rule = Rule.NEVER if key in _FIXED_SETTINGS else Rule.ON_CONTINUE
        label = (
            "the hold-out (data.validation, unless data.validation_sets replaces it)"
            if key == "hold_out"
            else f"data.{key}"
        )
        found.append(Difference(rule, _changed(label, key, was, is_now)))
    found += [Difference(Rule.ON_CONTINUE, text) for text in _source_differences(saved, current)]
    for key in ("last_batch", "samples_per_epoch"):
        was, is_now = getattr(before, key), getattr(now, key)
        if was != is_now:
            found.append(Difference(Rule.ON_CONTINUE, _changed(key, key, was, is_now)))
    if before.batch_sizes != now.batch_sizes:
        was, is_now = (
            sizes[0][1] if len(sizes) == 1 else [*map(list, sizes)] for sizes in (before.batch_sizes, now.batch_sizes)
        )
        found.append(Difference(Rule.ALWAYS, _changed("the global batch size", "schedule", was, is_now)))
    return found


def resume(saved: DataState, current: DataState, *, accept_changes: bool) -> DataState:
    """`saved`, with a record of whatever differs from `current`. Raises if a difference is not accepted."""
    found = differences(saved, current)
    if not found:
        return saved
    if texts := [each.text for each in found if each.rule is Rule.NEVER]:
        raise _refusal(texts, ["These never change within a run. Put them back, or start a new run."])
    if not accept_changes and (texts := [each.text for each in found if each.rule is Rule.ON_CONTINUE]):
        raise _refusal(texts, [*_advice(saved, current), *hold_out_risks(saved, current)])
    what = tuple(each.text for each in found)
    before, now = saved._changes[-1], current._changes[-1]
    # A source that is not drawn escapes `deduplicate`. Its old record lets it go on from its count when it is back.
    known = {source.name for source in before.mix}
    mix = tuple(source for source in now.mix if source.name in now.drawn_sources or source.name not in known)
    change = next_change(before, saved._progress, replace(now, mix=mix), seed=saved.seed, what=what)
    return replace(
        saved._at(change.at),
        _changes=(*saved._changes, change),
        _settings=current._settings,
        _sources={**saved._sources, **current._sources},
    )


def hold_out_risks(saved: DataState, current: DataState) -> list[str]:
    """How going on with the current data may bring trained rows into validation. A state cannot say which."""
    if not (saved.step and saved._settings.get("hold_out")):
        return []
    last_known = {source.name: source.kept for source in saved._changes[-1].mix}
    # A length rule only drops rows. A transform may rewrite them though its own text is the same.
    rewritten = [
        source.name
        for source in current._changes[-1].mix
        if last_known.get(source.name, source.kept) != source.kept
        and (
            current._sources[source.name].get("transform")
            or _changed_keys(saved, current, source.name).intersection(_DECIDE_TEXT)
        )
    ]
    old, new = (state._changes[-1].drawn_sources for state in (saved, current))
    # The current sources keep only the rows that they still train on out of each other's hold-outs.
    shrunk = [name for name in old if name not in new or (name in rewritten and len(current._sources) > 1)]
    return [
        *(
            f"The hold-out follows a row's text, so a row of source {name} whose text changed may have changed sides. "
            "If you did more than add or remove rows, validation may now hold rows that were trained on."
            for name in rewritten
        ),
        *(
            f"Validation may now hold rows that source {name} trained on and has lost, if another source has them."
            for name in shrunk
            if "hold_out_by" not in saved._settings  # which puts a value on the same side in every source
        ),
    ]


def _refusal(texts: list[str], advice: list[str]) -> ResumeError:
    return ResumeError(f"The saved state does not fit this data: {'; '.join(texts)}. {' '.join(advice)}")


def _changed(label: str, key: str, old: Any, new: Any) -> str:
    return f"{label} changed" if key in _DIGESTS else f"{label} changed from {old} to {new}"


def _changed_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Both values of each key that differs. A side that lacks a key has the value that gives the old behaviour."""
    pairs = {key: (old.get(key, OLD_VALUES.get(key)), new.get(key, OLD_VALUES.get(key))) for key in {**new, **old}}
    return {key: (was, is_now) for key, (was, is_now) in pairs.items() if was != is_now}


def _changed_keys(saved: DataState, current: DataState, name: str) -> set[str]:
    return set(_changed_values(saved._sources[name], current._sources[name]))


def _source_differences(saved: DataState, current: DataState) -> Iterator[str]:
    before, now = saved._changes[-1], current._changes[-1]
    if (before.mix, before.phases, saved._sources) == (now.mix, now.phases, current._sources):
        return  # every new loader asks, and this is the usual answer
    old, new = before.drawn_sources, now.drawn_sources
    yield from (f"source {name} was removed" for name in old if name not in new)
    # A source of weight 0 is not drawn, but its hold-out is validated on.
    for name, entry in current._sources.items():
        if name in new and name not in old:
            yield f"source {name} was {'brought back' if name in saved._sources else 'added'}"
            continue
        for key, (was, is_now) in _changed_values(saved._sources.get(name, entry), entry).items():
            yield _changed(f"the {key.replace('held_out', 'hold-out')} of source {name}", key, was, is_now)
        if name not in new:
            continue
        if (old[name].size, old[name].kept) != (new[name].size, new[name].kept):
            yield f"the kept rows of source {name} changed ({old[name].size} then, {new[name].size} now)"
        was, is_now = (change.plan[0].shares.get(name, 0) for change in (before, now))
        if was != is_now:
            yield f"the weight of source {name} changed from {float(was):.4g} to {float(is_now):.4g}"
    if before.plan[1:] != now.plan[1:]:
        start = min(
            each.start for each in (*before.plan[1:], *now.plan[1:]) if (each in before.plan) != (each in now.plan)
        )
        yield f"the phases of data.weight_schedule changed, first at {start} consumed samples"


def _advice(saved: DataState, current: DataState) -> Iterator[str]:
    """Why rows moved in sources that the user did not touch, and the ways out."""
    before, now = saved._changes[-1], current._changes[-1]
    upgraded = []
    for name in _moved_by_themselves(saved, current):
        # The digest of a transform covers the rows that it gave, so it moves with the kept rows.
        maybe_edited = "transform" in _changed_keys(saved, current, name)
        if not maybe_edited and (causes := _deduplicated_against(saved, current, name)):
            yield (
                f"The kept rows of source {name} moved because data.deduplicate compares them with those of source "
                f"{' and source '.join(causes)}, which changed."
            )
        elif not maybe_edited:
            upgraded.append(f"source {name}")
        elif not any(beyond_format_1(saved._settings, saved._sources)):
            upgraded.append(f"source {name} (unless you edited its transform)")
    if upgraded:
        yield (
            f"Nothing in the files or the settings explains the other rows of {', '.join(upgraded)}, so an upgrade of "
            "aligner-data is the likely cause: a correction can keep a row that was dropped, or drop one that was "
            "kept. You can finish the run on the old release, or set data.on_change=continue to go on and see rows "
            "again."
        )
    else:
        yield "Put that back, or set data.on_change=continue to go on with the new data."
    # In format 1, a change that was lost at an epoch's end looks like one that the user has just made.
    if saved.epoch and saved._format_version == 1 and (before.mix, before.schedule) != (now.mix, now.schedule):
        yield READ_IT_WHOLE


def _moved_by_themselves(saved: DataState, current: DataState) -> Iterator[str]:
    """The sources whose trained or held-out rows changed, though their bytes and the settings did not."""
    if _changed_values(saved._settings, current._settings).keys() - _LEAVE_THE_ROWS:
        return
    old, new = (state._changes[-1].drawn_sources for state in (saved, current))
    for name in sorted(saved._sources.keys() & current._sources.keys()):
        was, is_now, keys = saved._sources[name], current._sources[name], _changed_keys(saved, current, name)
        moved = keys & _FOLLOW_THE_ROWS or (name in old and name in new and old[name].kept != new[name].kept)
        if was.get("transform") and is_now.get("transform"):
            keys.discard("transform")
        # The rows of a torch Dataset are the user's own affair.
        if moved and keys <= _FOLLOW_THE_ROWS | _LEAVE_THE_ROWS and is_now.get("content") != "dataset":
            yield name


def _deduplicated_against(saved: DataState, current: DataState, name: str) -> list[str]:
    """The changed sources whose rows `deduplicate` prefers to those of `name`."""
    if "deduplicate" not in current._settings:
        return []
    old, new = (state._changes[-1].drawn_sources.keys() for state in (saved, current))
    changed = (old ^ new) | {each for each in old & new if _changed_keys(saved, current, each) - _LEAVE_THE_ROWS}
    return sorted(each for each in changed if each < name)
