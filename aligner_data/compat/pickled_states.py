"""The classes of a `DataState` that was pickled before format 3, and the way from them to today's."""

from collections.abc import Mapping
from dataclasses import fields
from fractions import Fraction
from typing import Any, NamedTuple

from aligner_data.compat.states import state_of
from aligner_data.order import blend, state
from aligner_data.order.course import Phase  # noqa: F401 (such pickles look for it beside `Change`)
from aligner_data.order.state import DataState


class Share(NamedTuple):
    """A source in a change's mix."""

    name: str
    size: int
    share: Fraction
    drawn: int
    kept: str


class Change:
    """A change's record, which arrives either as arguments or as a list of its first five fields."""

    def __init__(self, at: Any, draw: int, schedule: Any, mix: Any, what: Any, phases: Any = ()) -> None:
        self.stored = {
            **at._asdict(),
            "draw": draw,
            "schedule": schedule.batch_sizes,
            "last_batch": schedule.last_batch,
            "samples_per_epoch": schedule.samples_per_epoch,
            "mix": [source._asdict() for source in mix],
            "what": what,
            "phases": [(start, shares.items()) for start, shares in phases],
        }

    def __setstate__(self, values: list[Any]) -> None:
        Change.__init__(self, *values[:5])


def _set_old_state(self: DataState, values: list[Any]) -> None:
    names = ("step", "consumed_samples", "epoch", "seed", "validation_runs", "offset", "changes", "settings", "sources")
    stored: Mapping[str, Any] = dict(zip(names, values, strict=True))
    read = state_of({**stored, "changes": [change.stored for change in stored["changes"]]}, recompute=False)
    for each in fields(read):
        object.__setattr__(self, each.name, getattr(read, each.name))


# These modules still exist, so the finder in `pickles` is never asked for them.
vars(blend)["Share"], vars(state)["Change"] = Share, Change
DataState.__setstate__ = _set_old_state  # type: ignore[attr-defined]
