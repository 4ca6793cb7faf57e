"""Keeps a sampler exact inside torchdata's `StatefulDataLoader`.

That loader saves how many batches it has taken, and on a resume skips as many. A sampler that was also told the
trainer's position would skip them twice. The loader leaves the skipping to an iterator that has a `state_dict`.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from itertools import chain, islice
from typing import Any

from aligner_data.errors import ResumeError


class ResumableIterator(Iterator[Any]):
    """One iteration of a sampler. It knows where it began and how far it has come; the sampler knows neither.

    `settings` gives all that decides the batches at a position, and `write` and `read` turn a position into JSON types
    and back. They are called only to save or load.
    """

    def __init__(
        self,
        batches_from: Callable[[Any], Iterator[Any]],
        start: Any,
        settings: Callable[[], dict[str, Any]],
        *,
        write: Callable[[Any], Any] = copy,
        read: Callable[[Any], Any] = copy,
    ) -> None:
        self._batches_from, self._start, self._settings = batches_from, start, settings
        self._write, self._read = write, read
        self._batches, self._taken = batches_from(start), 0

    def __next__(self) -> Any:
        batch = next(self._batches)
        self._taken += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Say where this iteration stands."""
        return {"start": self._write(self._start), "taken": self._taken, "settings": self._settings()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on with a saved iteration."""
        for name, value in self._settings().items():
            if saved["settings"].get(name) != value:
                raise ResumeError(
                    f"The StatefulDataLoader's state counts batches under {name}={saved['settings'].get(name)}, and "
                    f"the sampler has {name}={value}. Do not load that state: consumed_samples alone resumes the "
                    "sampler. If your trainer needs a state_dict, use a DataModule with aligner_data.Cursor."
                )
        start = self._read(saved["start"])
        rest = islice(self._batches_from(start), saved["taken"], None)
        upcoming = list(islice(rest, 1))
        # After an epoch's last batch, a trainer's count stands in the next epoch, which must not come out empty.
        if upcoming or start == self._start:
            self._batches, self._start, self._taken = chain(upcoming, rest), start, saved["taken"]
