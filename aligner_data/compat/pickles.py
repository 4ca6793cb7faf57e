"""What pickles from before format 3 refer to. Importing this module lets `pickle` find it."""

import io
import pickle
import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from fractions import Fraction
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from aligner_data.compat.states import state_of
from aligner_data.config.schema import DataConfig
from aligner_data.order import blend, state
from aligner_data.order.course import Phase  # noqa: F401 (such pickles look for it beside `Change`)
from aligner_data.order.state import DataState
from aligner_data.topology import Topology

# For each stored module, the one that holds its classes today, and those of them that have another name.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "aligner_data.loaders.cursor": ("aligner_data.cursor", {}),
    "aligner_data.loaders.samplers": ("aligner_data.sampling.megatron", {}),
    "aligner_data.run": ("aligner_data.loaders.run", {}),
    "aligner_data.samplers": ("aligner_data.sampling", {}),
    "aligner_data.samplers.megatron": ("aligner_data.sampling.megatron", {}),
    "aligner_data.samplers.nemo_order": ("aligner_data.sampling.nemo_order", {}),
    "aligner_data.order.change": (__name__, {}),
    "aligner_data.order.pace": ("aligner_data.order.schedule", {"Pace": "StepSchedule"}),
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        home, renamed = _MOVED[module.__name__]
        names = {name: value for name, value in vars(import_module(home)).items() if isinstance(value, type)}
        vars(module).update(names, **{old: names[new] for old, new in renamed.items()})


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


class _Skipped:
    """Stands for any object of ours but the config and the topology."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _ConfigUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "aligner_data":
            return super().find_class(module, name)
        return {"DataConfig": DataConfig, "Topology": Topology}.get(name, _Skipped)


def arguments_of_run(pickled: bytes) -> tuple[DataConfig, Topology, Any]:
    """The config, the topology and the `collate_fn` of a pickled `DataModule`, from which it is opened again."""
    run = _ConfigUnpickler(io.BytesIO(pickled)).load()
    functions = [vars(each).get("_collate_fn") for each in run["pool"].collators]
    return replace(run["config"], rules_version=1), run["topology"], next(filter(None, functions), None)


sys.meta_path.append(_MovedModules())
# These modules still exist, so that finder is never asked for them.
vars(blend)["Share"], vars(state)["Change"] = Share, Change
DataState.__setstate__ = _set_old_state  # type: ignore[attr-defined]
