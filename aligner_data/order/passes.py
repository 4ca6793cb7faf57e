"""The order of one pass over a source, also after its rows have changed. This arithmetic is a stored format.

After a change, the rest of the pass is the old order's unseen slots, less the samples that are gone, with the new ones
mixed in. It fills the last slots of the pass. Time and memory go by the change, never by the source.
"""

from typing import NamedTuple

import numpy as np

from aligner_data.order.permutation import hash_at, permute, ranges, slots_of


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
    """Which sample each slot of a pass holds, from `first_slot` on, where it goes on after its last change."""

    def __init__(self, key: int, size: int, shuffle: bool, revisions: tuple[Revision, ...] = ()) -> None:
        self._key, self._shuffle = key, shuffle
        self._taken_by: dict[bytes, Taken] = {}
        self._first_size, *sizes = (*(revision.old_size for revision in revisions), size)
        self.layers = [Layer(revision, own, shuffle) for revision, own in zip(revisions, sizes, strict=True)]
        # Each layer needs the slots that some samples had before it. One trip down and up again serves them all.
        samples, arrivals = np.empty(0, np.int64), []
        for layer in reversed(self.layers):
            arrivals.append(samples)
            samples = np.concatenate([layer.asked, layer.old_samples(samples)])
        slots = self._first_slots(samples)
        for number, layer in enumerate(self.layers):
            own, slots = np.split(slots, [len(layer.asked)])
            layer.arrange(own, hash_at(key, number))
            slots = layer.slots(arrivals.pop(), slots)
        self.first_slot = self.layers[-1].first_slot if revisions else 0

    def samples(self, slots: np.ndarray) -> np.ndarray:
        """The samples at these slots."""
        added = []
        for layer in reversed(self.layers):
            own, slots = layer.split_slots(slots)
            added.append(own)
        found = permute(self._key, self._first_size, slots) if self._shuffle else slots
        for layer, own in zip(self.layers, reversed(added), strict=True):
            own[own < 0] = layer.to_new(found)
            found = own
        return found

    def slots(self, samples: np.ndarray) -> np.ndarray:
        """The inverse of `samples`, with -1 for a sample that was drawn before the last change."""
        arrivals = []
        for layer in reversed(self.layers):
            arrivals.append(samples)
            samples = layer.old_samples(samples)
        found = self._first_slots(samples)
        for layer in self.layers:
            found = layer.slots(arrivals.pop(), found)
        return found

    def taken_by(self, samples: bytes) -> Taken:
        """The slots of these int64 samples. The last answers are kept, since every step asks for the excluded ones."""
        if samples not in self._taken_by:
            slots = self.slots(np.frombuffer(samples, np.int64))
            self._taken_by = dict([*self._taken_by.items()][-1:]) | {samples: Taken(np.sort(slots[slots >= 0]))}
        return self._taken_by[samples]

    def _first_slots(self, samples: np.ndarray) -> np.ndarray:
        return slots_of(self._key, self._first_size, samples) if self._shuffle and len(samples) else samples


class Layer:
    """What one revision does to the pass before it. A place is a slot, counted from `first_slot`."""

    def __init__(self, revision: Revision, size: int, shuffle: bool) -> None:
        self.revision, self._size, self._shuffle = revision, size, shuffle
        old, new, lengths = np.frombuffer(revision.runs, np.int64).reshape(3, -1)
        by_new = new.argsort()
        self.to_new, self._to_old = _Runs(old, new, lengths), _Runs(new[by_new], old[by_new], lengths[by_new])
        self.gone, self.new = self.to_new.left_out(revision.old_size), self._to_old.left_out(size)
        self._added = np.setdiff1d(self.new, np.frombuffer(revision.returned, np.int64), assume_unique=True)
        self._neighbours = self._to_old.last_before(self._added[:0] if shuffle else self._added)
        self.asked = np.concatenate([self.gone, self._neighbours[self._neighbours >= 0]])

    def arrange(self, old_slots: np.ndarray, key: int) -> None:
        """Give the added samples their places. `old_slots` are those of `asked` in the pass before."""
        gone, neighbours = np.split(old_slots - self.revision.slot, [len(self.gone)])
        self.drawn_and_gone, self._gone = self.gone[gone < 0], Taken(np.sort(gone[gone >= 0]))
        count = self.revision.old_size - self.revision.slot - len(self._gone.places) + len(self._added)
        self.first_slot = self._size - count
        if self._shuffle:
            self._places = permute(key, count, np.arange(len(self._added)))
        else:  # A new sample follows the last old one before it, or comes first if that was drawn.
            self._places = np.zeros(len(self._added), np.int64)
            self._places[self._neighbours >= 0] = np.where(neighbours < 0, 0, self._gone.free_before(neighbours) + 1)
            self._places[self._places.argsort(kind="stable")] += np.arange(len(self._added))
        by_place = self._places.argsort()
        self._taken, self._added_by_place = Taken(self._places[by_place]), self._added[by_place]

    def split_slots(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The added sample at each slot, or -1, and those other slots as the pass before numbers them."""
        places = slots - self.first_slot
        samples = _look_up(places, self._taken.places, self._added_by_place)
        return samples, self.revision.slot + self._gone.free_place(self._taken.free_before(places[samples < 0]))

    def old_samples(self, samples: np.ndarray) -> np.ndarray:
        """Those of these samples that the pass before has, as it numbers them."""
        old = self._to_old(samples)
        return old[old >= 0]

    def slots(self, samples: np.ndarray, old_slots: np.ndarray) -> np.ndarray:
        """The slot of each sample, or -1, given the slots that its `old_samples` had."""
        places, old_places = _look_up(samples, self._added, self._places), old_slots - self.revision.slot
        moved = self._taken.free_place(self._gone.free_before(old_places))
        places[self._to_old(samples) >= 0] = np.where(old_places < 0, -1, moved)
        return np.where(places < 0, -1, places + self.first_slot)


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
        return ranges(self._ends, np.append(self._starts[1:], size) - self._ends)


def _look_up(wanted: np.ndarray, ascending_keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    if not len(values):
        return np.full(len(wanted), -1)
    found = ascending_keys.searchsorted(wanted)
    return np.where(ascending_keys.take(found, mode="clip") == wanted, values.take(found, mode="clip"), -1)
