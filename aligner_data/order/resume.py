"""Carrying a state over to changed data or to fewer rows, and what the user should know of that."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from aligner_data.errors import ResumeError
from aligner_data.order.differences import Difference, differences
from aligner_data.order.record import Record
from aligner_data.order.revise import Identities, Revised, revise, with_exclusions
from aligner_data.order.source import SourceState
from aligner_data.order.state import DataState
from aligner_data.order.turn import Sizing, Turn

# Sets of `Difference.key`.
_FIXED = {"rules_version", "seed", "task", "shuffle", "hold_out", "hold_out_by", "split_seed"}
_DECIDE_TEXT = {"content", "split", "schema", "columns", "transform", "format", "encoding"}
_FOLLOW_THE_ROWS = {"kept", "cutoff", "held_out"}
_FOLLOW_THE_SIZES = {"weight", "samples_per_epoch"}  # in a blend without weights
_LEAVE_THE_ROWS = {*_FOLLOW_THE_SIZES, "weight_by", "passes", "phases", "validation_by_source", "last_batch"}

logger = logging.getLogger("aligner_data")


class Data(NamedTuple):
    """A configuration's training data, opened with the hold-out of the run in question."""

    start: DataState
    sizing: Sizing
    identities: Mapping[str, Identities]


def resume(saved: DataState, data: Data, on_change: str) -> DataState:
    """`saved`, with a record of whatever differs from the data. Raises if `on_change` does not accept that."""
    if not (found := differences(saved, data.start)):
        return saved
    if fixed := [each for each in found if each.key in _FIXED]:
        raise _refusal(fixed, "These never change within a run. Put them back, or start a new run.")
    before, now, restart = saved._record, data.start._record, on_change == "restart"
    turn = Turn(saved, data.sizing, restart=restart)
    sources, revised = _carry_sources(turn, before, data, restart=restart)
    counts = {name: f": {each.counts}" for name, each in revised.items() if each.counts}
    found = [
        each._replace(text=each.text + counts.get(each.source, "")) if each.key in ("kept", "added") else each
        for each in found
        if not (each.key in _FOLLOW_THE_SIZES and turn.counts_passes)
    ] or found
    risks = [*_hold_out_risks(found, before, now, revised)] if saved.step and before.settings.get("hold_out") else []
    unknown = [name for name, each in revised.items() if each.state is None]
    missing = [_missing_list(unknown, saved)] if unknown else []
    if on_change == "error" and (unasked := [each for each in found if each.key != "batch_size"]):
        raise _refusal(unasked, *_advice(unasked, before, now), *missing, *risks)
    if missing:
        raise _refusal(found, *missing)

    course = turn.course(now.course, sources)
    changes = (*before.changes, *((saved.step, each.text) for each in found))
    entries = dict(sorted({**before.entries, **now.entries}.items()))
    record = replace(before.turned_to(course), settings=now.settings, entries=entries, changes=changes)
    what, notes = "; ".join(each.text for each in found), "".join(f" {note}" for note in _notes(revised, restart))
    logger.warning("Resuming after step %d with changes: %s.%s", saved.step, what, notes)
    for risk in risks:
        logger.warning("%s", risk)
    return replace(saved._at(course.at), _record=record)


def exclude(state: DataState, data: Data, rows: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> DataState:
    """`state`, without some rows. For each source, `rows` has their samples and their identities."""
    turn, course, changed = Turn(state, data.sizing), state._record.course, {}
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


def _carry_sources(
    turn: Turn, before: Record, data: Data, *, restart: bool
) -> tuple[dict[str, SourceState], dict[str, Revised]]:
    """The new state of each source that needs one, and the comparison for those whose samples changed."""
    wanted, sources = data.start._record.course, {}
    revised: dict[str, Revised] = {}
    for name, new in wanted.mix.sources.items():
        # A source that is not drawn escapes `deduplicate`. Its old record lets it go on from its count when it is back.
        old, samples = turn.mix.sources.get(name), data.identities[name]
        if old is None:
            sources[name] = new
        elif name not in wanted.drawn_sources:
            continue
        elif (old.size, old.kept) != (new.size, new.kept):
            restarted = restart and Revised(with_exclusions(new, old.excluded_rows, samples))
            revised[name] = restarted or revise(turn, name, new, samples)
            sources[name] = revised[name].state or new
        elif name not in before.course.drawn_sources:
            sources[name] = with_exclusions(old, old.excluded_rows, samples)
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


def _missing_list(names: list[str], saved: DataState) -> str:
    rules = " and data.rules_version=1" if saved.rules_version == 1 else ""
    return (
        f"To tell which rows were drawn, it takes the old list of row hashes of source {' and source '.join(names)}, "
        f"which this cache lacks. Prepare the old data once with the same data.cache_dir{rules}, or restore this state "
        "on it. Or set data.on_change=restart, which starts the changed sources from their beginning, so that rows "
        "come again."
    )


def _notes(revised: Mapping[str, Revised], restart: bool) -> Iterator[str]:
    for name, each in revised.items():
        if restart:
            yield f"Source {name} starts from its beginning, so rows that were trained on come again."
        elif each.forgot_rows:
            yield (
                f"The cache lacks an earlier list of row hashes of source {name}. A row that this pass drew, that was "
                "removed since and that is back now counts as new."
            )


def _advice(found: list[Difference], before: Record, now: Record) -> Iterator[str]:
    """The ways out, and why rows moved in a source whose files and settings are as they were."""
    yield "Put that back, or set data.on_change=continue to go on with the new data."
    if any(each.key == "kept" for each in found):
        yield "No row that was drawn then comes again in this pass, and every other row comes once."
    # The digest of a transform covers the rows that it gave, so it moves with them.
    entries = before.entries, now.entries
    transformed = {name for name in now.entries if all("transform" in each.get(name, ()) for each in entries)}
    causes = [each for each in found if each.key not in _FOLLOW_THE_ROWS | _LEAVE_THE_ROWS]
    touched = {each.source for each in causes if not (each.key == "transform" and each.source in transformed)}
    moved = set() if "" in touched else {each.source for each in found if each.key in _FOLLOW_THE_ROWS} - touched
    for name in sorted(moved):
        if "deduplicate" in now.settings and (rivals := sorted({each.source for each in causes if each.source < name})):
            yield (
                f"The kept rows of source {name} moved because data.deduplicate compares them with those of source "
                f"{' and source '.join(rivals)}, which changed."
            )
        elif name in transformed and "rules_version" in now.settings:
            yield f"The transform of source {name} gives other rows than it did."
        elif now.entries[name]["content"] != "dataset":  # whose length is the user's own affair
            yield (
                f"Nothing in the files or the settings explains the other rows of source {name}"
                f"{' (unless you edited its transform)' if name in transformed else ''}, so an upgrade of aligner-data "
                "is the likely cause. You can finish the run on the old release, or set data.on_change=restart to go "
                "on and see rows again."
            )


def _hold_out_risks(
    found: list[Difference], before: Record, now: Record, revised: Mapping[str, Revised]
) -> Iterator[str]:
    """How going on with the current data may bring trained rows into validation."""
    drawn, cutoffs = now.course.drawn_sources, {entry.get("cutoff") for entry in before.entries.values()}
    # With one cutoff, a prompt or a column's value is on the same side in every source.
    sides_differ = "hold_out_by" not in before.settings or len(cutoffs) > 1
    for name in before.entries:
        keys = {each.key for each in found if each.source == name}
        has_lost = revised[name].lost_trained_rows if name in revised else name not in drawn
        # A length rule only drops rows. A transform may rewrite them though its own text is the same.
        has_transform = "kept" in keys and "transform" in now.entries[name]
        is_rewritten = has_lost and (has_transform or keys & {*_DECIDE_TEXT, "added"})
        causes = ["a row whose text changed may have changed sides"] if is_rewritten else []
        if sides_differ and ("removed" in keys or (is_rewritten and len(now.entries) > 1)):
            causes.append("another source may hold out a row that it has lost")
        if causes:
            yield (
                f"Validation may now hold rows that source {name} trained on, since {', and '.join(causes)}. To rule "
                "that out, validate on a separate file."
            )
