"""Carrying a state over to changed data or to fewer rows, and what the user should know of that."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from aligner_data.errors import ResumeError
from aligner_data.order.differences import Difference, Rule, changed_values, differences
from aligner_data.order.record import Record
from aligner_data.order.revise import Revised, SampleList, revise, with_exclusions
from aligner_data.order.source import SourceState
from aligner_data.order.state import DataState
from aligner_data.order.turn import Sizing, Turn

_DECIDE_TEXT = {"content", "split", "schema", "columns", "transform", "format", "encoding"}
_FOLLOW_THE_ROWS = {"cutoff", "held_out"}  # these change when the kept rows do
_LEAVE_THE_ROWS = {"weight_by", "passes", "validation_by_source"}  # these never change the kept rows
_SAME = Revised(None, lost_trained_rows=False)

logger = logging.getLogger("aligner_data")


class Data(NamedTuple):
    """A configuration's training data, opened with the hold-out of the run in question."""

    start: DataState
    sizing: Sizing
    lists: Mapping[str, SampleList]


def resume(saved: DataState, data: Data, on_change: str) -> DataState:
    """`saved`, with a record of whatever differs from the data. Raises if `on_change` does not accept that."""
    if not (found := differences(saved, data.start)):
        return saved
    if fixed := [each for each in found if each.rule is Rule.NEVER]:
        raise _refusal(fixed, "These never change within a run. Put them back, or start a new run.")
    before, now = saved._record, data.start._record
    turn = _turn(saved, data.sizing, restart=on_change == "restart")
    sources, revised = _carry_sources(turn, before, data, restart=on_change == "restart")
    found = [
        each._replace(text=f"{each.text}: {counts}") if (counts := revised.get(each.rows_of, _SAME).counts) else each
        for each in found
        if not (each.follows_sizes and turn.counts_passes)
    ] or found
    risks = [*_hold_out_risks(before, now, revised)] if saved.step and before.settings.get("hold_out") else []
    unknown = [name for name, each in revised.items() if each.state is None]
    if on_change == "error" and (unasked := [each for each in found if each.rule is Rule.IF_MEANT]):
        raise _refusal(unasked, *_advice(before, now, revised), *_missing_list(unknown, saved), *risks)
    if unknown:
        raise _refusal(found, *_missing_list(unknown, saved))

    course = turn.course(now.course, sources)
    changes = (*before.changes, *((saved.step, each.text) for each in found))
    entries = dict(sorted({**before.entries, **now.entries}.items()))
    record = replace(before.turned_to(course), settings=now.settings, entries=entries, changes=changes)
    what, notes = "; ".join(each.text for each in found), "".join(f" {note}" for note in _notes(revised, on_change))
    logger.warning("Resuming after step %d with changes: %s.%s", saved.step, what, notes)
    for risk in risks:
        logger.warning("%s", risk)
    return replace(saved._at(course.at), _record=record)


def exclude(state: DataState, data: Data, rows: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> DataState:
    """`state`, without some rows. For each source, `rows` has their samples and their identities."""
    turn, course, changed = _turn(state, data.sizing), state._record.course, {}
    for name, (samples, identities) in rows.items():
        old = turn.mix.sources.get(name) or data.start._record.course.mix.sources[name]
        new = old._replace(excluded_rows=_union(old.excluded_rows, identities))
        # A source that is not drawn may have other rows than the state knows. It finds its samples when it is back.
        if name in course.drawn_sources:
            new = new._replace(excluded=_union(old.excluded, samples))
        if new != old:
            changed[name] = new
    if not changed:
        return state
    course = turn.course(course, changed)
    entries = {**data.start._record.entries, **state._record.entries}
    return replace(state._at(course.at), _record=replace(state._record.turned_to(course), entries=entries))


def _turn(state: DataState, sizing: Sizing, *, restart: bool = False) -> Turn:
    record = state._record
    if sizing.passes is not None:  # a source that is being removed is no longer in the config
        saved = {name: Fraction(str(entry.get("passes", 1))) for name, entry in record.entries.items()}
        sizing = sizing._replace(passes=saved | {name: passes for name, passes in sizing.passes.items() if passes})
    shuffle = record.settings["shuffle"]
    return Turn(record.course, state._progress, sizing, seed=state.seed, shuffle=shuffle, restart=restart)


def _carry_sources(
    turn: Turn, before: Record, data: Data, *, restart: bool
) -> tuple[dict[str, SourceState], dict[str, Revised]]:
    """The new state of each source that needs one, and the comparison for those whose samples changed."""
    wanted, sources = data.start._record.course, {}
    revised: dict[str, Revised] = {}
    for name, new in wanted.mix.sources.items():
        # A source that is not drawn escapes `deduplicate`. Its old record lets it go on from its count when it is back.
        if (old := turn.mix.sources.get(name)) is None:
            sources[name] = new
        elif name not in wanted.drawn_sources:
            continue
        elif (old.size, old.kept) == (new.size, new.kept):
            if name not in before.course.drawn_sources:
                sources[name] = with_exclusions(old, old.excluded_rows, data.lists[name])
        else:
            if restart:
                revised[name] = Revised(with_exclusions(new, old.excluded_rows, data.lists[name]))
            else:
                revised[name] = revise(turn.order_of(name), turn.pass_number(name), new, data.lists[name])
            sources[name] = revised[name].state or new
    return sources, revised


def _union(ascending: bytes, more: np.ndarray) -> bytes:
    known = np.frombuffer(ascending, more.dtype)
    more = np.unique(more)
    places = known.searchsorted(more)
    is_new = known.take(places, mode="clip") != more if len(known) else slice(None)
    return np.insert(known, places[is_new], more[is_new]).tobytes()


def _refusal(found: list[Difference], *advice: str) -> ResumeError:
    texts = "; ".join(each.text for each in found)
    return ResumeError(f"The saved state does not fit this data: {texts}. {' '.join(advice)}")


def _missing_list(names: list[str], saved: DataState) -> Iterator[str]:
    if not names:
        return
    rules = f", with data.rules_version={saved.rules_version}" if saved.rules_version == 1 else ""
    yield (
        f"To tell which rows were drawn, it takes the old list of row hashes of source {' and source '.join(names)}, "
        f"which this cache lacks. Prepare the old data once with the same data.cache_dir{rules}, or restore this state "
        "on it. Or set data.on_change=restart, which starts the changed sources from their beginning, so that rows "
        "come again."
    )


def _notes(revised: Mapping[str, Revised], on_change: str) -> Iterator[str]:
    for name, each in revised.items():
        if on_change == "restart":
            yield f"Source {name} starts from its beginning, so rows that were trained on come again."
        elif each.forgot_rows:
            yield (
                f"The cache lacks an earlier list of row hashes of source {name}. A row that this pass drew, that was "
                "removed since and that is back now counts as new."
            )


def _advice(before: Record, now: Record, revised: Mapping[str, Revised]) -> Iterator[str]:
    """Why rows moved in sources that the user did not touch, and the ways out."""
    unexplained = []
    for name in _moved_by_themselves(before, now, revised):
        # The digest of a transform covers the rows that it gave, so it moves with the kept rows.
        has_transform = ["transform" in record.entries[name] for record in (before, now)]
        if "transform" not in _changed_keys(before, now, name) and (causes := _deduplicated_against(before, now, name)):
            yield (
                f"The kept rows of source {name} moved because data.deduplicate compares them with those of source "
                f"{' and source '.join(causes)}, which changed."
            )
        elif all(has_transform) and "rules_version" not in now.settings:
            unexplained.append(f"source {name} (unless you edited its transform)")
        elif any(has_transform):
            yield f"The transform of source {name} gives other rows than it did."
        else:
            unexplained.append(f"source {name}")
    yield "Put that back, or set data.on_change=continue to go on with the new data."
    if revised:
        yield "No row that was drawn then comes again in this pass, and every other row comes once."
    if unexplained:
        yield (
            f"Nothing in the files or the settings explains the other rows of {', '.join(unexplained)}, so an upgrade "
            "of aligner-data is the likely cause. You can finish the run on the old release, or set "
            "data.on_change=restart to go on and see rows again."
        )


def _hold_out_risks(before: Record, now: Record, revised: Mapping[str, Revised]) -> Iterator[str]:
    """How going on with the current data may bring trained rows into validation."""
    # A length rule only drops rows. A transform may rewrite them though its own text is the same.
    rewritten = [
        name
        for name in now.entries
        if (revised.get(name, _SAME).lost_trained_rows or _changed_while_paused(before, now, name))
        and (now.entries[name].get("transform") or _changed_keys(before, now, name) & _DECIDE_TEXT)
    ]
    for name in rewritten:
        yield (
            f"The hold-out follows a row's text, so a row of source {name} whose text changed may have changed sides. "
            "If you did more than add or remove rows, validation may now hold rows that were trained on."
        )
    if "hold_out_by" in before.settings and len({entry.get("cutoff") for entry in before.entries.values()}) == 1:
        return  # a prompt or a column's value is on the same side in every source
    # The current sources keep only the rows that they still train on out of each other's hold-outs.
    for name in before.course.drawn_sources:
        if name not in now.course.drawn_sources or (name in rewritten and len(now.entries) > 1):
            yield f"Validation may now hold rows that source {name} trained on and has lost, if another has them."


def _changed_while_paused(before: Record, now: Record, name: str) -> bool:
    old = before.course.mix.sources.get(name)
    return name not in now.course.drawn_sources and old is not None and old.kept != now.course.mix.sources[name].kept


def _changed_keys(before: Record, now: Record, name: str) -> set[str]:
    return set(changed_values(before.entries[name], now.entries[name]))


def _moved_by_themselves(before: Record, now: Record, revised: Mapping[str, Revised]) -> Iterator[str]:
    """The sources whose trained or held-out rows changed, though their bytes and the settings did not."""
    if changed_values(before.settings, now.settings).keys() - _LEAVE_THE_ROWS:
        return
    for name in sorted(before.entries.keys() & now.entries.keys()):
        keys = _changed_keys(before, now, name)
        moved = keys & _FOLLOW_THE_ROWS or (name in revised and name in before.course.drawn_sources)
        # The rows of a torch Dataset are the user's own affair.
        is_dataset = now.entries[name].get("content") == "dataset"
        if moved and keys <= {"transform", *_FOLLOW_THE_ROWS, *_LEAVE_THE_ROWS} and not is_dataset:
            yield name


def _deduplicated_against(before: Record, now: Record, name: str) -> list[str]:
    """The changed sources whose rows `deduplicate` prefers to those of `name`."""
    if "deduplicate" not in now.settings:
        return []
    old, new = before.course.drawn_sources.keys(), now.course.drawn_sources.keys()
    changed = (old ^ new) | {each for each in old & new if _changed_keys(before, now, each) - _LEAVE_THE_ROWS}
    return sorted(each for each in changed if each < name)
