"""The units that a process has open. Each is mapped at its first use, and the oldest are let go beyond a limit."""

import weakref
from collections import deque
from contextlib import suppress

from aligner_data.cache.index import Index
from aligner_data.cache.unit import Unit
from aligner_data.errors import DataError

# For all sources together. Linux allows a process 65,530 maps by default.
MOST_OPEN_UNITS = 2**14

_opened: deque[tuple[weakref.ref["OpenUnits"], int]] = deque()


class OpenUnits(dict[int, Unit]):
    """One source's units by number. Looking up one that is open costs no call in Python."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def __missing__(self, number: int) -> Unit:
        self[number] = unit = self.borrow(number)
        _opened.append((weakref.ref(self), number))
        while len(_opened) > MOST_OPEN_UNITS:
            owner, oldest = _opened.popleft()
            if (units := owner()) is not None:
                units.pop(oldest, None)
        return unit

    def borrow(self, number: int) -> Unit:
        """A unit for one look, which is not kept open."""
        if (unit := self.get(number)) is not None:
            return unit
        if not 0 <= number < len(self._index):
            raise IndexError("The source has no such sample.")
        path = self._index.path_of(number)
        try:
            stored = self._index.read_unit(number)
        except OSError as error:
            raise DataError(f"The cache file {path} cannot be read: {error.strerror}. Check its folder.") from error
        if stored is None:
            with suppress(OSError):  # A start looks only at some units, but without the index it looks at all.
                self._index.path.unlink()
            raise DataError(f"The cache file {path} was removed or damaged while in use. Start again to rebuild it.")
        return Unit(stored)
