"""The module names that stored pickles refer to. Importing this module lets `pickle` find them."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

import aligner_data.compat.pickled_states  # noqa: F401

# For each stored module, the one that holds its classes today, and those of them that have another name.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "aligner_data.loaders.cursor": ("aligner_data.cursor", {}),
    "aligner_data.loaders.samplers": ("aligner_data.sampling.megatron", {}),
    "aligner_data.run": ("aligner_data.loaders.run", {}),
    "aligner_data.samplers": ("aligner_data.sampling", {}),
    "aligner_data.samplers.megatron": ("aligner_data.sampling.megatron", {}),
    "aligner_data.samplers.nemo_order": ("aligner_data.sampling.nemo_order", {}),
    "aligner_data.order.change": ("aligner_data.compat.pickled_states", {}),
    "aligner_data.order.pace": ("aligner_data.order.schedule", {"Pace": "StepSchedule"}),
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        home, renamed = _MOVED[module.__name__]
        names = {name: value for name, value in vars(import_module(home)).items() if isinstance(value, type)}
        vars(module).update(names, **{old: names[new] for old, new in renamed.items()})


sys.meta_path.append(_MovedModules())
