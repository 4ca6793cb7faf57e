"""`Cursor`: a state in a box, for trainers that save an object with `state_dict` and `load_state_dict`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from aligner_data.batching.batch import Batch
from aligner_data.errors import ResumeError, show
from aligner_data.module import DataModule
from aligner_data.order.state import DataState

_KEY = "data_state"
_LOOP_KEY = "loop_epoch"


class Cursor:
    """Holds a trainer's `DataState`, and advances it as it hands out batches.

    Use it where a framework expects a loader with `state_dict` and `load_state_dict`, as torchtitan and
    `torch.distributed.checkpoint` do. A batch counts as consumed when it is handed out, never when a worker prefetches
    it, so save after you have trained on it. A cursor is the same on every rank, and it can be pickled.

    Args:
        data: The `DataModule` to read from.
        state: Where to start. The default is `data.initial_state()`.
        finish_epoch: For a trainer that counts epochs by its loops over the cursor, and saves that count inside the
            loop, as NeMo RL does. If it was saved at an epoch's last step, the first loop after loading is then empty.

    Raises:
        ConfigError: `state` is not a `DataState`.
        ResumeError: `state` belongs to another configuration.

    Example:
        >>> cursor = Cursor(data)
        >>> dcp.load({"model": model, "data": cursor}, checkpoint_id=folder)
        >>> while cursor.state.epoch < 3:
        ...     for batch in cursor:
        ...         train_on(batch)
        ...     dcp.save({"model": model, "data": cursor}, checkpoint_id=folder)
    """

    _finish_epoch = False
    _loop_epoch: int | None = None  # the epoch of the loop that is under way
    _loaded_loop_epoch: int | None = None  # that of the loop which the next one takes up

    def __init__(self, data: DataModule, state: DataState | None = None, *, finish_epoch: bool = False) -> None:
        self._data, self._finish_epoch = data, finish_epoch
        self.state = data.initial_state() if state is None else state

    @property
    def state(self) -> DataState:
        """The state after the last batch that was handed out.

        You can assign to it, also inside a loop over the cursor: `cursor.state = cursor.state.advance_validation()`,
        or `cursor.state = data.exclude(cursor.state, ids)`. A state of another configuration raises a `ResumeError`.
        """
        return self._state

    @state.setter
    def state(self, state: DataState) -> None:
        self._data.skip(state, 0)  # raises unless the state belongs to this data
        self._state = state

    def __iter__(self) -> Iterator[Batch]:
        """Hand out the rest of the current epoch.

        If `state` is assigned meanwhile, the loop goes on from there, or ends if that is in another epoch.

        Yields:
            This rank's `Batch` of each step. `state` has already counted it.
        """
        epoch = self._state.epoch if self._loaded_loop_epoch is None else self._loaded_loop_epoch
        self._loop_epoch, self._loaded_loop_epoch = epoch, None
        while self._state.epoch == epoch:
            for batch in self._data.train_dataloader(self._state):
                self._state = handed_out = self._state.advance(batch)
                yield batch
                if self._state is not handed_out and not _same_next_step(self._state, handed_out):
                    break  # what the loader has prefetched no longer comes next
        self._loop_epoch = None

    def __len__(self) -> int:
        """The steps of a whole epoch, `data.steps_per_epoch`, wherever the cursor stands."""
        return self._data.steps_per_epoch

    def __repr__(self) -> str:
        return f"Cursor({self._state!r})"

    def state_dict(self) -> dict[str, str]:
        """Give the state in a form whose shape never depends on the sources or on the run's history.

        Returns:
            A dict with one key, whose value is `state.to_dict()` as JSON text. `finish_epoch` adds a second.
        """
        saved = {_KEY: json.dumps(self._state.to_dict())}
        if self._finish_epoch:
            saved[_LOOP_KEY] = str(self._state.epoch if self._loop_epoch is None else self._loop_epoch)
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on from a saved state, after `data.restore` has checked it against the data.

        Args:
            saved: What `state_dict` or `DataState.to_dict` returned.

        Raises:
            ResumeError: `saved` is damaged, or the data has changed in a way that `on_change` does not accept.
                The cursor then stays where it was.
        """
        loop_epoch = None
        if isinstance(saved, Mapping) and _KEY in saved:
            loop_epoch = saved.get(_LOOP_KEY) if self._finish_epoch else None
            try:
                saved = json.loads(saved[_KEY])
            except (TypeError, ValueError) as error:
                raise ResumeError(
                    f"This data state is damaged: its {_KEY} is {show(saved[_KEY])}, which is not JSON text. Pass what "
                    "cursor.state_dict() returned, whole and unedited."
                ) from error
        self._state = self._data.restore(saved)
        is_at_its_end = loop_epoch == str(self._state.epoch - 1)
        self._loop_epoch = self._loaded_loop_epoch = self._state.epoch - 1 if is_at_its_end else None


def _same_next_step(one: DataState, other: DataState) -> bool:
    return replace(one, validation_runs=other.validation_runs) == other
