"""Carrying a saved state over to today's data: what differs, whether it may, and where each source goes on."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from fractions import Fraction
from typing import Any, NamedTuple

from aligner_data.errors import ResumeError
from aligner_data.order.blend import Blend, Mix, Share
from aligner_data.order.state import Change, DataState

_FIXED_SETTINGS = ("task", "shuffle", "hold_out", "split_seed")
_DECIDE_TEXT = ("content", "split", "schema", "columns", "transform")
_DIGESTS = ("tokenizer", "chat_template", "content", "transform", "cutoff")  # their values mean nothing to a reader


class Rule(Enum):
    """When a difference is accepted."""

    ALWAYS = auto()
    ON_CONTINUE = auto()
    NEVER = auto()


class Difference(NamedTuple):
    """One way in which today's data is not the saved run's."""

    rule: Rule
    text: str


def differences(saved: DataState, current: DataState) -> list[Difference]:
    """Everything that differs between a saved state and the initial state of today's configuration."""
    before, now = saved._changes[-1], current._changes[-1]
    found = []
    old, new = ({"seed": state.seed, **state._settings} for state in (saved, current))
    # A setting that only one side has was added by a later release, so it cannot have been changed.
    for key in new:
        if key in old and old[key] != new[key]:
            rule = Rule.NEVER if key in ("seed", *_FIXED_SETTINGS) else Rule.ON_CONTINUE
            label = (
                "the hold-out (data.validation, unless data.validation_sets replaces it)"
                if key == "hold_out"
                else f"data.{key}"
            )
            found.append(Difference(rule, _changed(label, key, old[key], new[key])))
    found += [Difference(Rule.ON_CONTINUE, text) for text in _source_differences(saved, current)]
    for key in ("last_batch", "samples_per_epoch"):
        was, is_now = getattr(before.pace, key), getattr(now.pace, key)
        if was != is_now:
            found.append(Difference(Rule.ON_CONTINUE, _changed(key, key, was, is_now)))
    if before.pace.batch_sizes != now.pace.batch_sizes:
        was, is_now = (
            change.pace.batch_sizes[0][1]
            if len(change.pace.batch_sizes) == 1
            else [*map(list, change.pace.batch_sizes)]
            for change in (before, now)
        )
        found.append(Difference(Rule.ALWAYS, _changed("the global batch size", "schedule", was, is_now)))
    return found


def resume(saved: DataState, current: DataState, *, accept_changes: bool) -> DataState:
    """`saved`, with a record of whatever differs today. Raises if a difference is not accepted."""
    found = differences(saved, current)
    if not found:
        return saved
    _refuse(found, Rule.NEVER, "These never change within a run. Put them back, or start a new run.")
    if not accept_changes:
        fix = "Put that back, or set data.on_change=continue to go on with the new data."
        _refuse(found, Rule.ON_CONTINUE, " ".join([fix, *hold_out_risks(saved, current)]))

    before, now = saved._changes[-1], current._changes[-1]
    at, draw, mix = saved._progress, before.draw_at(saved._progress), before.mix
    if _drawn_sources(before.mix) != _drawn_sources(now.mix):
        counts = Blend(before.mix, seed=saved.seed, shuffle=saved._settings["shuffle"]).counts(draw)
        at, draw, mix = at._replace(offset=0), 0, _carry_counts(before.mix, counts, now.mix)
    elif at.offset >= now.pace.samples_per_epoch:
        at = at._replace(epoch=at.epoch + 1, offset=0)
    change = Change(at, draw, now.pace, mix, tuple(difference.text for difference in found))
    at = now.pace.settle(at)
    return replace(
        saved._at(at),
        _changes=(*saved._changes, replace(change, at=at, draw=change.draw_at(at))),
        _settings=current._settings,
        _sources={**saved._sources, **current._sources},
    )


def hold_out_risks(saved: DataState, current: DataState) -> list[str]:
    """How going on with today's data may bring trained rows into validation. The state is too small to say which."""
    if not (saved.step and saved._settings.get("hold_out")):
        return []
    last_known = {source.name: source.kept for source in saved._changes[-1].mix}
    rewritten = []
    for source in current._changes[-1].mix:
        if last_known.get(source.name, source.kept) != source.kept:
            was, is_now = saved._sources[source.name], current._sources[source.name]
            # A length rule only drops rows. A transform may rewrite them though its own text is the same.
            if is_now.get("transform") or any(was.get(key) != is_now.get(key) for key in _DECIDE_TEXT):
                rewritten.append(source.name)
    old, new = (_drawn_sources(state._changes[-1].mix) for state in (saved, current))
    # Today's sources keep only the rows that they still train on out of each other's hold-outs.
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
        ),
    ]


def _refuse(found: list[Difference], rule: Rule, fix: str) -> None:
    if texts := [difference.text for difference in found if difference.rule is rule]:
        raise ResumeError(f"The saved state does not fit this data: {'; '.join(texts)}. {fix}")


def _changed(label: str, key: str, old: Any, new: Any) -> str:
    return f"{label} changed" if key in _DIGESTS else f"{label} changed from {old} to {new}"


def _drawn_sources(mix: Mix) -> dict[str, Share]:
    return {source.name: source._replace(drawn=0) for source in mix if source.share}


def _source_differences(saved: DataState, current: DataState) -> Iterator[str]:
    if (saved._changes[-1].mix, saved._sources) == (current._changes[-1].mix, current._sources):
        return  # every new loader asks, and this is the usual answer
    old, new = (_drawn_sources(state._changes[-1].mix) for state in (saved, current))
    yield from (f"source {name} was removed" for name in old if name not in new)
    # A source of weight 0 is not drawn, but its hold-out is validated on.
    for name, fingerprint in current._sources.items():
        if name in new and name not in old:
            yield f"source {name} was {'brought back' if name in saved._sources else 'added'}"
            continue
        for key, value in fingerprint.items():
            if (was := saved._sources.get(name, {}).get(key, value)) != value:
                yield _changed(f"the {key.replace('held_out', 'hold-out')} of source {name}", key, was, value)
        if (source := new.get(name)) is None:
            continue
        if (old[name].size, old[name].kept) != (source.size, source.kept):
            yield f"the kept rows of source {name} changed ({old[name].size} then, {source.size} now)"
        if old[name].share != source.share:
            yield f"the weight of source {name} changed from {float(old[name].share):.4g} to {float(source.share):.4g}"


def _carry_counts(old: Mix, counts: dict[str, int], new: Mix) -> Mix:
    """The new mix, in which a source whose kept rows are the same goes on from its own count."""
    sources = {each.name: each._replace(share=Fraction(0), drawn=counts.get(each.name, each.drawn)) for each in old}
    for source in new:
        earlier = sources.get(source.name)
        same_rows = earlier is not None and (earlier.size, earlier.kept) == (source.size, source.kept)
        sources[source.name] = source._replace(drawn=earlier.drawn) if earlier and same_rows else source
    return tuple(sorted(sources.values()))
