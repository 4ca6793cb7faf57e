"""Carrying a source's place over to its changed samples, by comparing the samples' identities."""

from typing import NamedTuple, Protocol

import numpy as np

from aligner_data.order.passes import Revision
from aligner_data.order.source import SourceState
from aligner_data.order.turn import Turn


class Identities(Protocol):
    """What the samples of one source are known by. `dataset.identities` explains each member."""

    unit: str

    @property
    def samples(self) -> np.ndarray: ...

    @property
    def rows(self) -> np.ndarray: ...

    def is_numbered_like(self, kept: str, size: int) -> bool: ...

    def earlier(self, kept: str, size: int) -> np.ndarray | None: ...


class Revised(NamedTuple):
    """A source's state over its new samples, and what the user should hear."""

    state: SourceState | None  # None if the old list is needed and missing
    counts: str = ""
    lost_trained_rows: bool = True  # or may have
    forgot_rows: bool = False  # an older list is missing, so rows that are back may come twice in the pass


def revise(turn: Turn, name: str, new: SourceState, samples: Identities) -> Revised:
    """The source as it stands at `turn`, with the size and the digest of `new`."""
    old, number = turn.mix.sources[name], turn.pass_number(name)
    slot, earlier = old.drawn - number * old.size, old.revisions_of(number)
    state = with_exclusions(new._replace(drawn=number * new.size), old.excluded_rows, samples)
    if samples.is_numbered_like(old.kept, old.size):
        runs = np.array([[0], [0], [min(old.size, new.size)]], np.int64)  # a list of numbers could be huge
    elif (before := samples.earlier(old.kept, old.size)) is not None:
        runs = _runs_that_stay(before, samples.samples)
    else:
        return Revised(None if slot or earlier else state)
    revision = Revision(number, slot, old.size, old.kept, runs.tobytes(), b"")
    revised = turn.order_of(name, state._replace(revisions=(*earlier, revision))).pass_of(number)
    *past, layer = revised.layers

    # A sample that this pass drew, and that an earlier change took away, is not new if it is back.
    returned, forgot_rows = np.zeros(len(layer.new), bool), False
    for each in past:
        if len(each.drawn_and_gone) and len(layer.new):
            if (then := samples.earlier(each.revision.old_kept, each.revision.old_size)) is None:
                forgot_rows = True
            else:
                returned |= np.isin(samples.samples[layer.new], then[each.drawn_and_gone])
    if slot or earlier:
        revisions = (*earlier, revision._replace(returned=layer.new[returned].tobytes()))
        state = state._replace(drawn=state.drawn + revised.first_slot + int(returned.sum()), revisions=revisions)

    trained, left = len(layer.gone if number else layer.drawn_and_gone), turn.order_of(name, state).left_in_pass(number)
    new_ones, gone = len(layer.new), len(layer.gone)
    counts = (
        f"{new_ones} {samples.unit}{' is' if new_ones == 1 else 's are'} new, {gone} {'is' if gone == 1 else 'are'} "
        f"gone, and {trained} of those had been trained on"
    )
    outcome = f"which leaves {state.live - left} drawn and {left} to come in this pass"
    return Revised(state, f"{counts if new_ones or gone else 'they only moved'}, {outcome}", trained > 0, forgot_rows)


def with_exclusions(state: SourceState, excluded_rows: bytes, samples: Identities) -> SourceState:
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
