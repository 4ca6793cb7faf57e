"""The order of one pass over a source, also after its rows have changed. This arithmetic is a stored format.

After a change, the rest of the pass is the old order's unseen slots, less the samples that are gone, with the new ones
mixed in. It fills the last slots of the pass. Time and memory go by the change, never by the source.
"""

from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from aligner_data.order.permutation import hash_at, permute, slots_of


class Revision(NamedTuple):
    """One change of a source's samples within a pass. The arrays are int64 bytes, so that a state stays immutable."""

    pass_number: int
    slot: int  # the first that had not been drawn
    old_size: int
    old_kept: str
    runs: bytes  # of the samples that stay: each run's old start, rising, then each new start, then each length
    returned: bytes  # new samples that this pass drew before an earlier change took them away


class Taken:
    """Some of the places 0, 1, 2 and so on, and arithmetic on the others, which are free."""

    def __init__(self, ascending: np.ndarray) -> None:
        self.places, self._free_before = ascending, ascending - np.arange(len(ascending))

    def free_before(self, places: np.ndarray) -> np.ndarray:
        """How many free places lie before each of these."""
        return places - self.places.searchsorted(places)

    def free_place(self, numbers: np.ndarray) -> np.ndarray:
        """The free places with these numbers, counted from 0."""
        return numbers + self._free_before.searchsorted(numbers, "right")


class Pass:
    """Which sample each slot of a pass holds."""

    def __init__(self, key: int, size: int, shuffle: bool, revisions: tuple[Revision, ...] = ()) -> None:
        self._key, self._shuffle, self._first_size = key, shuffle, revisions[0].old_size if revisions else size
        self._layers: list[_Layer] = []
        sizes = [*(revision.old_size for revision in revisions[1:]), size]
        for number, revision in enumerate(revisions):
            name = (key, shuffle, sizes[number], revisions[: number + 1])
            layer = _LAYERS.get(name) or _Layer(
                self, revision, sizes[number], hash_at(key, number) if shuffle else None
            )
            _LAYERS[name] = layer
            self._layers.append(layer)

    @property
    def first_slot(self) -> int:
        """Where the pass goes on after its last change."""
        return self._layers[-1].first_slot if self._layers else 0

    def samples(self, slots: np.ndarray) -> np.ndarray:
        """The samples at slots from `first_slot` on."""
        added = []
        for layer in reversed(self._layers):
            own, slots = layer.split_slots(slots)
            added.append(own)
        found = permute(self._key, self._first_size, slots) if self._shuffle else slots
        for layer in self._layers:
            found = _merged(added.pop(), layer.to_new(found))
        return found

    def slots(self, samples: np.ndarray) -> np.ndarray:
        """The inverse of `samples`, with -1 for a sample that was drawn before the last change."""
        if not len(samples):
            return samples
        added = []
        for layer in reversed(self._layers):
            own, samples = layer.split_samples(samples)
            added.append(own)
        found = slots_of(self._key, self._first_size, samples) if self._shuffle else samples
        for layer in self._layers:
            found = _merged(added.pop(), layer.new_slots(found))
        return found


_FROM_BEFORE = -2  # stands for a value that the layer before must give


class _Layer:
    """What one revision does to the pass before it. A place is a slot, counted from `first_slot`."""

    def __init__(self, before: Pass, revision: Revision, size: int, key: int | None) -> None:
        self.to_new, self._to_old = _runs_of(revision)
        self._slot = revision.slot
        gone = before.slots(self.to_new.left_out(revision.old_size)) - self._slot
        self._gone = Taken(np.sort(gone[gone >= 0]))
        returned = np.frombuffer(revision.returned, np.int64)
        self._added = np.setdiff1d(self._to_old.left_out(size), returned, assume_unique=True)
        count = revision.old_size - self._slot - len(self._gone.places) + len(self._added)
        self.first_slot = size - count
        if key is None:
            self._places = self._after_their_neighbours(before)
        else:
            self._places = permute(key, count, np.arange(len(self._added)))
        by_place = self._places.argsort()
        self._taken, self._added_by_place = Taken(self._places[by_place]), self._added[by_place]

    def split_slots(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The added sample at each slot that has one, and the other slots as the pass before numbers them."""
        places = slots - self.first_slot
        samples = _look_up(places, self._taken.places, self._added_by_place, _FROM_BEFORE)
        return samples, self._slot + self._gone.free_place(self._taken.free_before(places[samples == _FROM_BEFORE]))

    def split_samples(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slot of each sample that is new, and the other samples as the pass before numbers them."""
        old = self._to_old(samples)
        places = _look_up(samples, self._added, self._places, -1 - self.first_slot)
        return np.where(old < 0, places + self.first_slot, _FROM_BEFORE), old[old >= 0]

    def new_slots(self, old_slots: np.ndarray) -> np.ndarray:
        places = self._taken.free_place(self._gone.free_before(old_slots - self._slot))
        return np.where(old_slots < self._slot, -1, places + self.first_slot)

    def _after_their_neighbours(self, before: Pass) -> np.ndarray:
        """Without shuffling, a new sample follows the last old one before it, or comes first if that was drawn."""
        neighbours, ahead = self._to_old.last_before(self._added), np.zeros(len(self._added), np.int64)
        slots = before.slots(neighbours[neighbours >= 0]) - self._slot
        ahead[neighbours >= 0] = np.where(slots < 0, 0, self._gone.free_before(slots) + 1)
        ahead[ahead.argsort(kind="stable")] += np.arange(len(ahead))
        return ahead


# Each exclusion and each further change builds the pass anew, and then finds the layers that are still in use.
_LAYERS: WeakValueDictionary[object, _Layer] = WeakValueDictionary()


class _Runs:
    """Maps runs of numbers, given by their rising `starts`, to those that begin at `targets`."""

    def __init__(self, starts: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> None:
        # An empty run comes first, so that every number has one before it.
        self._starts, self._ends = np.append(0, starts), np.append(0, starts + lengths)
        self._shifts = np.append(0, targets - starts)

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        """Each number's image, or -1 if it is in no run."""
        runs = self._starts.searchsorted(numbers, "right") - 1
        return np.where(numbers < self._ends[runs], numbers + self._shifts[runs], -1)

    def last_before(self, numbers: np.ndarray) -> np.ndarray:
        """For numbers in no run, the image of the nearest lower number that is in one, or -1."""
        return (self._ends + self._shifts - 1)[self._starts.searchsorted(numbers, "right") - 1]

    def left_out(self, size: int) -> np.ndarray:
        """The numbers below `size` that are in no run."""
        gaps = np.append(self._starts[1:], size) - self._ends
        return np.repeat(self._ends - (gaps.cumsum() - gaps), gaps) + np.arange(gaps.sum())


def _runs_of(revision: Revision) -> tuple[_Runs, _Runs]:
    """The maps from old samples to new ones, and back."""
    old, new, lengths = np.frombuffer(revision.runs, np.int64).reshape(3, -1)
    by_new = new.argsort()
    return _Runs(old, new, lengths), _Runs(new[by_new], old[by_new], lengths[by_new])


def gone_and_added(revision: Revision, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The old samples that a revision took away, and those that it brought, of the `size` that it left."""
    to_new, to_old = _runs_of(revision)
    return to_new.left_out(revision.old_size), to_old.left_out(size)


def _look_up(wanted: np.ndarray, ascending_keys: np.ndarray, values: np.ndarray, default: int) -> np.ndarray:
    if not len(values):
        return np.full(len(wanted), default)
    found = ascending_keys.searchsorted(wanted)
    return np.where(ascending_keys.take(found, mode="clip") == wanted, values.take(found, mode="clip"), default)


def _merged(own: np.ndarray, from_before: np.ndarray) -> np.ndarray:
    own[own == _FROM_BEFORE] = from_before
    return own
