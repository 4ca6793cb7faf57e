"""Carrying a source's place over to its changed samples, by comparing the samples' identities."""

from typing import NamedTuple, Protocol

import numpy as np

from aligner_data.order.passes import Revision, gone_and_added
from aligner_data.order.source import SourceOrder, SourceState


class SampleList(Protocol):
    """The identities of the samples that a source trains on. `dataset.identities` says what they are."""

    @property
    def samples(self) -> np.ndarray: ...

    @property
    def rows(self) -> np.ndarray: ...

    def is_numbered_like(self, kept: str, size: int) -> bool: ...

    @property
    def has_parts(self) -> bool: ...

    def earlier(self, kept: str, size: int) -> np.ndarray | None: ...


class Revised(NamedTuple):
    """A source's state over its new samples, and what the user should hear."""

    state: SourceState | None  # None if the old list is needed and missing
    counts: str = ""
    lost_trained_rows: bool = True  # or may have
    forgot_rows: bool = False  # an older list is missing, so rows that are back may come twice in the pass


def revise(order: SourceOrder, pass_number: int, new: SourceState, samples: SampleList) -> Revised:
    """The source of `order`, which is in this pass or has just ended it, with the size and the digest of `new`."""
    old = order.state
    slot, revisions = old.drawn - pass_number * old.size, old.revisions_of(pass_number)
    has_begun = bool(slot or revisions)
    state = with_exclusions(new._replace(drawn=pass_number * new.size), old.excluded_rows, samples)
    if samples.is_numbered_like(old.kept, old.size):
        runs = np.array([[0], [0], [min(old.size, new.size)]], np.int64)  # a list of numbers could be huge
    elif (before := samples.earlier(old.kept, old.size)) is not None:
        runs = _runs_that_stay(before, samples.samples)
    else:
        return Revised(None if has_begun else state)
    revision = Revision(pass_number, slot, old.size, old.kept, runs.tobytes(), b"")
    gone, added = gone_and_added(revision, new.size)
    trained = int((order.pass_of(pass_number).slots(gone) < slot).sum()) if not pass_number else len(gone)
    returned, is_whole = _drawn_and_gone(order, revisions, samples) if len(added) else ([], True)
    if returned:
        is_back = np.isin(samples.samples[added], np.concatenate(returned))
        revision = revision._replace(returned=added[is_back].tobytes())
    if has_begun:
        revisions = (*revisions, revision)
        first_slot = order.pass_with(pass_number, revisions, new.size).first_slot
        state = state._replace(drawn=state.drawn + first_slot, revisions=revisions)
    unit, done = "sample" if samples.has_parts else "row", state.drawn - pass_number * new.size
    counts = (
        f"{len(added)} {unit}{' is' if len(added) == 1 else 's are'} new, {len(gone)} "
        f"{'is' if len(gone) == 1 else 'are'} gone, and {trained} of those had been trained on, which leaves {done} "
        f"drawn and {new.size - done} to come in this pass"
    )
    return Revised(state, counts, trained > 0, not is_whole)


def with_exclusions(state: SourceState, excluded_rows: bytes, samples: SampleList) -> SourceState:
    """`state` without the samples of the rows that have these identities."""
    if not excluded_rows:
        return state
    excluded = np.flatnonzero(np.isin(samples.rows, np.frombuffer(excluded_rows, np.uint64)))
    return state._replace(excluded=excluded.tobytes(), excluded_rows=excluded_rows)


def _runs_that_stay(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The old starts, the new starts and the lengths of the runs of samples that both lists have."""
    # Most changes leave both ends as they are, and comparing those is far cheaper than sorting them.
    head = _equal_at_start(old, new)
    tail = _equal_at_start(old[head:][::-1], new[head:][::-1])
    middle = _matching_runs(old[head : len(old) - tail], new[head : len(new) - tail])
    runs = np.c_[[0, 0, head], middle + np.array([[head], [head], [0]]), [len(old) - tail, len(new) - tail, tail]]
    return runs[:, runs[2] > 0]


def _equal_at_start(one: np.ndarray, other: np.ndarray) -> int:
    count = min(len(one), len(other))
    return int(np.append(one[:count] != other[:count], True).argmax())


def _matching_runs(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    if not len(new):
        return np.empty((3, 0), np.int64)
    old_order, new_order = old.argsort(), new.argsort()
    # With both sides sorted, the search reads memory in order, which is several times as fast.
    matches = new_order.take(new[new_order].searchsorted(old[old_order]), mode="clip")
    moved_to = np.empty(len(old), np.int64)
    moved_to[old_order] = matches
    (stay,) = (new[moved_to] == old).nonzero()
    moved_to = moved_to[stay]
    (firsts,) = ((np.diff(stay, prepend=-2) != 1) | (np.diff(moved_to, prepend=-2) != 1)).nonzero()
    return np.stack([stay[firsts], moved_to[firsts], np.diff(firsts, append=len(stay))])


def _drawn_and_gone(
    order: SourceOrder, revisions: tuple[Revision, ...], samples: SampleList
) -> tuple[list[np.ndarray], bool]:
    """The identities of the samples that this pass drew and then lost, and whether all of them are known."""
    found, is_whole = [], True
    sizes = [*(revision.old_size for revision in revisions[1:]), order.state.size]
    for number, revision in enumerate(revisions):
        gone, _ = gone_and_added(revision, sizes[number])
        slots = order.pass_with(revision.pass_number, revisions[:number], revision.old_size).slots(gone)
        if len(drawn := gone[slots < revision.slot]):
            if (then := samples.earlier(revision.old_kept, revision.old_size)) is None:
                is_whole = False
            else:
                found.append(then[drawn])
    return found, is_whole
